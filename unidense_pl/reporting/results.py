"""The finished tests under a folder of runs, sorted into sets that can be compared."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from unidense_pl.checkpoints import FINAL, HEADER, read_checkpoint
from unidense_pl.errors import UserError
from unidense_pl.reporting.scores import CONSTANT, SCORES, UNIDENSE, data_note
from unidense_pl.tasks.taskonomy import CLASSES, TASKS

CHECKPOINT = "checkpoint sha256"
RATES = ("router_lr", "readout_lr", "rest_scale")
FOR_EACH_FOLD = {CHECKPOINT, "data.fold", "model.fold", *(f"model.recipe.{rate}" for rate in RATES)}

Experts = dict[str, list[list[float]]]  # for each task and layer, the share of tokens that chose each expert
Table = dict[str, dict[str, list[float]]]  # for each method and task, the benchmark's score in each support draw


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

    def __str__(self) -> str:
        parts = [
            f"{self.data} (shards {zlib.crc32(str(self.checksums).encode()):08x})",
            f"{self.split} split",
            f"{self.size} pixels",
            f"seed {self.seed}",
        ]
        parts += [f"{self.shots} shots"] if self.shots else []
        parts += [f"classes: {', '.join(self.classes)}"] if self.classes else []
        return "; ".join([*parts, *([f"at most {self.max_queries} queries"] if self.max_queries else [])])


@dataclass
class Result:
    folder: Path  # RUNS/NAME/foldN/test/ID
    record: dict[str, Any]
    label: str

    @property
    def name(self) -> str:
        return self.folder.parents[2].name

    @property
    def protocol(self) -> Protocol:
        record = self.record
        settings = self.record["settings"]
        classes = set(settings["data.classes"] or CLASSES)
        return Protocol(
            record["split"],
            record["data"],
            record["shots"],
            record["size"],
            () if classes == set(CLASSES) else tuple(sorted(classes)),
            settings["data.max_queries"] or 0,
            record["seed"],
            tuple(settings["data checksums"]),
        )

    def new_experts(self) -> Experts:
        return _experts(self.folder / "experts.json")

    def base_experts(self) -> Experts:
        """From the last validation of its stage 1, if its checkpoints are under the same folder of runs."""
        paths = self.folder.parents[3].glob(f"*/{self.folder.parents[1].name}/*/{FINAL}")
        headers = {path.parent: read_checkpoint(path)[HEADER] for path in paths}
        folders = {header["sha256"]: folder for folder, header in headers.items()}
        folder = folders.get(self.record["settings"][CHECKPOINT])
        if folder and headers[folder]["stage"] == "meta":
            folder = folders.get(headers[folder]["settings"][CHECKPOINT])
        return _experts(folder / f"figures/step-{headers[folder]['step']:07d}/experts.json") if folder else {}


def _experts(path: Path) -> Experts:
    return _read(path) if path.is_file() else {}


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete its folder, and run that test again.") from error


def run_names(runs: Path) -> list[str]:
    return sorted({path.relative_to(runs).parts[0] for path in runs.glob("*/fold[1-5]/**/config.yaml")})


def _differing(results: list[Result]) -> set[str]:
    settings = [result.record["settings"] for result in results]
    return {key for key in set().union(*settings) if len({str(own.get(key)) for own in settings}) > 1}


def read_results(runs: Path) -> dict[Protocol, list[Result]]:
    """The fullest test table first. Where a run was tested in several ways, each label says what differs."""
    found = defaultdict(list)
    rivals = defaultdict(list)
    for path in sorted(runs.glob(f"*/fold[1-5]/test/*/{SCORES}")):
        record = _read(path)
        result = Result(path.parent, record, path.parents[3].name)
        if record["trained_on_rendered"] != (record["data"] == data_note(True)):
            result.label += f", trained on {data_note(record['trained_on_rendered'])}"
        found[result.protocol].append(result)
        rivals[result.protocol, result.name].append(result)
    for results in rivals.values():
        keys = _differing(results) - FOR_EACH_FOLD
        for fold in {result.record["fold"] for result in results}:
            keys |= _differing([result for result in results if result.record["fold"] == fold])
        for result, key in product(results, sorted(keys)):
            if key in (settings := result.record["settings"]):
                result.label += f", {key.split('.')[-1]} {str(settings[key])[:12]}"
    return dict(sorted(found.items(), key=lambda item: (item[0].split, -len(item[1]), item[0])))


def metric_of(task: str) -> str:
    return next(iter(TASKS[task].metrics))


def table_of(results: list[Result]) -> Table:
    table: Table = defaultdict(dict)
    for result in results:
        for row in result.record["summary"]:
            label = {UNIDENSE: result.label, CONSTANT: CONSTANT}.get(row["method"], f"{result.label}, {row['method']}")
            if row["metric"] == metric_of(row["task"]):
                table[label][row["task"]] = max(row["draws"], table[label].get(row["task"], []), key=len)
    return dict(sorted(table.items(), key=lambda item: item[0] == CONSTANT))
