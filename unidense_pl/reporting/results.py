"""The finished tests under a folder of runs, sorted into sets that can be compared."""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from unidense_pl.checkpoints import FINAL, read_header
from unidense_pl.reporting.expert_figure import Experts
from unidense_pl.reporting.scores import CONSTANT, SCORES, UNIDENSE, read_json, read_scores
from unidense_pl.tasks.benchmark import Benchmark

FOLDS = "*/**/fold[1-9]*"
CHECKPOINT = "checkpoint sha256"
RATES = ("router_lr", "readout_lr", "rest_scale")
FOR_EACH_FOLD = {
    CHECKPOINT,
    "precision",
    "version",
    "data.fold",
    "model.fold",
    *(f"model.recipe.{rate}" for rate in RATES),
}

Table = dict[str, dict[str, list[float]]]  # for each method and task, its first metric in each support draw


class Protocol(NamedTuple):
    """What two tests must share to be scored on the same images."""

    split: str
    data: str
    shots: int
    size: int
    classes: tuple[str, ...]
    max_queries: int
    seed: int
    checksums: tuple[int, ...]
    benchmark: Benchmark

    def __str__(self) -> str:
        parts = [
            f"{self.data} (shards {zlib.crc32(str(self.checksums).encode()):08x})",
            f"{self.split} split",
            f"{self.size} pixels",
            f"seed {self.seed}",
        ]
        parts += [f"{self.shots} shots"] if self.shots else []
        parts += [f"classes: {', '.join(self.classes)}"] if self.classes else []
        parts += [f"at most {self.max_queries} queries"] if self.max_queries else []
        return "; ".join(parts)


@dataclass
class Result:
    runs: Path
    folder: Path  # RUNS/NAME/foldN/test/ID, where the name may have slashes
    record: dict[str, Any]
    label: str

    @property
    def name(self) -> str:
        return self.folder.parents[2].relative_to(self.runs).as_posix()

    @cached_property
    def benchmark(self) -> Benchmark:
        return Benchmark.from_record(self.record["benchmark"])

    @property
    def protocol(self) -> Protocol:
        record = self.record
        settings = self.record["settings"]
        every_class = set(self.benchmark.class_names())
        classes = set(settings["data.classes"] or every_class)
        return Protocol(
            record["split"],
            record["data"],
            record["shots"],
            record["size"],
            () if classes == every_class else tuple(sorted(classes)),
            settings["data.max_queries"] or 0,
            record["seed"],
            tuple(settings["data checksums"]),
            self.benchmark,
        )

    def new_experts(self) -> Experts:
        return _experts(self.folder / "experts.json")

    def base_experts(self) -> Experts:
        """From the last validation of its stage 1, if its checkpoints are under the same folder of runs."""
        paths = self.runs.glob(f"*/**/{self.folder.parents[1].name}/*/{FINAL}")
        headers = {path.parent: read_header(path) for path in paths}
        folders = {header["sha256"]: folder for folder, header in headers.items()}
        folder = folders.get(self.record["settings"][CHECKPOINT])
        if folder and headers[folder]["stage"] == "meta":
            folder = folders.get(headers[folder]["settings"][CHECKPOINT])
        return _experts(folder / f"figures/step-{headers[folder]['step']:07d}/experts.json") if folder else {}


def _experts(path: Path) -> Experts:
    return read_json(path) if path.is_file() else {}


def run_names(runs: Path) -> list[str]:
    folds = (fold for fold in runs.glob(FOLDS) if any(fold.rglob("config.yaml")))
    return sorted({fold.parent.relative_to(runs).as_posix() for fold in folds})


def _differing(results: list[Result]) -> set[str]:
    settings = [result.record["settings"] for result in results]
    return {key for key in set().union(*settings) if len({str(own.get(key)) for own in settings}) > 1}


def read_results(runs: Path) -> dict[Protocol, list[Result]]:
    """The fullest test table first. Where a run was tested in several ways, each label says what differs."""
    found = defaultdict(list)
    rivals = defaultdict(list)
    for path in sorted(runs.glob(f"{FOLDS}/test/*/{SCORES}")):
        record = read_scores(path.parent)
        result = Result(runs, path.parent, record, path.parents[3].relative_to(runs).as_posix())
        if record["trained_on"] != record["data"]:
            result.label += f", trained on {record['trained_on']}"
        found[result.protocol].append(result)
        rivals[result.protocol, result.name].append(result)
    for results in rivals.values():
        keys = _differing(results) - FOR_EACH_FOLD
        for fold in {result.record["fold"] for result in results}:
            keys |= _differing([result for result in results if result.record["fold"] == fold])
        for result, key in product(results, sorted(keys)):
            settings = result.record["settings"]
            if key in settings:
                result.label += f", {key.split('.')[-1]} {str(settings[key])[:12]}"
    order = sorted(found, key=lambda protocol: (protocol.split != "test", -len(found[protocol]), protocol[:-1]))
    return {protocol: found[protocol] for protocol in order}


def table_of(results: list[Result]) -> Table:
    table: Table = defaultdict(dict)
    for result in results:
        for row in result.record["summary"]:
            label = {UNIDENSE: result.label, CONSTANT: CONSTANT}.get(row["method"], f"{result.label}, {row['method']}")
            if row["metric"] == result.benchmark.task(row["task"]).metrics[0]:
                table[label][row["task"]] = max(row["draws"], table[label].get(row["task"], []), key=len)
    return dict(sorted(table.items(), key=lambda item: item[0] == CONSTANT))
