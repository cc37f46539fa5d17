"""A benchmark: tasks, and folds that hold some of them out. It is plain data, which `prepare` records."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.tasks.rules import BinaryMaps, Rule
from unidense_pl.tasks.task import Masks, Strengths, Task

IMAGE = "rgb"  # the file of a view that holds its image
MEAN_IOU = "miou"  # the one metric for which higher is better
MASK_THRESHOLD = 0.2  # the probability from which a pixel counts as a class that is learned against the rest

Resampling = Literal["nearest", "bilinear", "depth"]  # depth is bilinear, with its holes kept out of the blend


@dataclass(frozen=True)
class Holes:
    """A pixel has no label where `file` holds `least` or more."""

    file: str
    least: float


@dataclass(frozen=True)
class BenchmarkTask:
    """A task whose labels follow by `rule` from one of each view's files."""

    name: str
    short: str  # for the headings of tables
    kind: Task
    file: str
    rule: Rule
    metrics: tuple[str, ...]  # tables show the first
    holes: Holes | None = None
    classes: Mapping[str, int] = field(default_factory=dict, hash=False)  # each one's name, and its id in the file
    image_set: int = 0  # tasks with the same number are labelled on the same views
    first_bit: int = 0  # the shards' index marks the views that show a class with the bit `first_bit + id`

    @property
    def files(self) -> set[str]:
        return {IMAGE, self.file, *([self.holes.file] if self.holes else [])}

    @property
    def separate_classes(self) -> Mapping[str, int]:
        """Those that few-shot learning takes one at a time, each against the rest."""
        return self.classes if isinstance(self.kind, Masks) else {}

    def labels(self, files: Mapping[str, Tensor]) -> Tensor:
        """What the network learns, with NaN for holes, from the files' numbers as [B, channels, H, W]."""
        return self._with_holes(self.rule.labels(files[self.file].float()), files)

    def truth(self, files: Mapping[str, Tensor]) -> Tensor:
        """The same in the unit of the scores."""
        return self._with_holes(self.rule.truth(files[self.file].float()), files)

    def only(self, name: str | None) -> "BenchmarkTask":
        """One class against the rest; the whole task for None."""
        if name is None:
            return self
        number = self.classes[name]
        return replace(self, kind=replace(self.kind, channels=1), rule=BinaryMaps((number,)), classes={name: number})

    def error(self, score: float) -> float:
        """Its first metric, such that lower is better."""
        return 1 - score if self.metrics[0] == MEAN_IOU else score

    def _with_holes(self, labels: Tensor, files: Mapping[str, Tensor]) -> Tensor:
        if files[self.file].is_floating_point():
            labels.masked_fill_(files[self.file].isnan().any(1, keepdim=True), math.nan)
        if self.holes is not None:
            labels.masked_fill_(files[self.holes.file].float() >= self.holes.least, math.nan)
        return labels


@dataclass(frozen=True)
class Benchmark:
    name: str
    tasks: tuple[BenchmarkTask, ...]
    folds: tuple[tuple[str, ...], ...]  # the tasks that each holds out; with none, there is one run on all tasks
    resampling: Mapping[str, Resampling] = field(hash=False)  # how each file is resized, if not bilinearly
    test_buildings: tuple[str, ...] = ()  # if any, only their views of the test split are scored

    def task(self, name: str) -> BenchmarkTask:
        return next(task for task in self.tasks if task.name == name)

    def held_out(self, fold: int) -> tuple[str, ...]:
        """Folds count from 1."""
        folds = self.folds or ((),)
        if not 1 <= fold <= len(folds):
            choices = f"from 1 to {len(folds)}" if len(folds) > 1 else "1"
            raise UserError(f"--fold is {fold}, and for {self.name} it must be {choices}.")
        return folds[fold - 1]

    def base_tasks(self, fold: int) -> list[BenchmarkTask]:
        """Those that stages 1 and 2 train on."""
        return [task for task in self.tasks if task.name not in self.held_out(fold)]

    def test_tasks(self, fold: int) -> list[BenchmarkTask]:
        """Those that stage 3 scores: the held-out ones, or all if there are no folds."""
        return [self.task(name) for name in self.held_out(fold)] or list(self.tasks)

    def folds_of_tests(self) -> dict[str, int]:
        """Every task that some fold scores, with that fold."""
        folds = range(1, max(1, len(self.folds)) + 1)
        return {task.name: fold for fold in folds for task in self.test_tasks(fold)}

    def resampling_of(self, file: str) -> Resampling:
        return self.resampling.get(file, "bilinear")

    def class_names(self) -> list[str]:
        """Of the classes that episodes take one at a time."""
        return list(dict.fromkeys(name for task in self.tasks for name in task.separate_classes))

    def data_note(self, rendered: bool) -> str:
        return f"rendered rooms, not {self.name}" if rendered else self.name

    def record(self) -> dict[str, Any]:
        record = asdict(self)
        for task, entry in zip(self.tasks, record["tasks"], strict=True):
            entry["kind"]["type"] = type(task.kind).__name__
            entry["rule"]["type"] = type(task.rule).__name__
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Benchmark":
        tasks = tuple(map(_task_from, record["tasks"]))
        folds = tuple(map(tuple, record["folds"]))
        return cls(record["name"], tasks, folds, record["resampling"], tuple(record["test_buildings"]))


def _task_from(entry: Mapping[str, Any]) -> BenchmarkTask:
    fields = _with_tuples(entry)
    fields["kind"] = _instance(entry["kind"], [*Task.__subclasses__(), Strengths])
    fields["rule"] = _instance(entry["rule"], [Rule, *Rule.__subclasses__()])
    fields["holes"] = Holes(**entry["holes"]) if entry["holes"] else None
    return BenchmarkTask(**fields)


def _instance(entry: Mapping[str, Any], choices: Iterable[type]) -> Any:
    fields = _with_tuples(entry)
    by_name = {choice.__name__: choice for choice in choices}
    return by_name[fields.pop("type")](**fields)


def _with_tuples(entry: Mapping[str, Any]) -> dict[str, Any]:
    """JSON turns tuples into lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
