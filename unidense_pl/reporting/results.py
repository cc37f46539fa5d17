"""The finished tests under a folder of runs, sorted into sets that can be compared."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from unidense_pl.errors import UserError
from unidense_pl.reporting.scores import CONSTANT, SCORES, UNIDENSE, data_note
from unidense_pl.tasks.taskonomy import CLASSES, TASKS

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
        parts = [self.data, f"{self.split} split", f"{self.size} pixels", f"seed {self.seed}"]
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
        record, settings = self.record, self.record["settings"]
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
        """From the last validation of its stage 1, if that is under the same folder of runs."""

        def moved(checkpoint: str) -> Path:
            return self.folder.parents[3].joinpath(*Path(checkpoint).parent.parts[-3:])

        stage = moved(self.record["checkpoint"])
        if stage.name == "meta" and (stage / "config.yaml").is_file():
            stage = moved(yaml.safe_load((stage / "config.yaml").read_bytes())["checkpoint"])
        saved = sorted(stage.glob("figures/step-*/experts.json"))
        return _experts(saved[-1]) if saved and stage.name == "pretrain" else {}


def _experts(path: Path) -> Experts:
    return _read(path) if path.is_file() else {}


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete its folder, and run that test again.") from error


def run_names(runs: Path) -> list[str]:
    return sorted({path.parents[2].name for path in runs.glob("*/fold[1-5]/*/config.yaml")})


def read_results(runs: Path) -> dict[Protocol, list[Result]]:
    """The test split first. Where a run was tested in several ways, each label says what differs."""
    found, rivals = defaultdict(list), defaultdict(list)
    for path in sorted(runs.glob(f"*/fold[1-5]/test/*/{SCORES}")):
        record = _read(path)
        result = Result(path.parent, record, path.parents[3].name)
        if record["trained_on_rendered"] != (record["data"] == data_note(True)):
            result.label += f", trained on {data_note(record['trained_on_rendered'])}"
        found[result.protocol].append(result)
        rivals[result.protocol, result.name, record["fold"]].append(result)
    for results in rivals.values():
        settings = [result.record["settings"] for result in results]
        keys = [key for key in sorted(set().union(*settings)) if len({str(own.get(key)) for own in settings}) > 1]
        for result, own in zip(results, settings, strict=True):
            result.label += "".join(f", {key.split('.')[-1]} {str(own.get(key))[:12]}" for key in keys)
    return dict(sorted(found.items()))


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
