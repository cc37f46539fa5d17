"""What UniDense's three stages share: their data, their network, and the checkpoint that each takes over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.adaptation.practice import Shots
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.batches import Views
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import Episode
from unidense_pl.errors import UserError
from unidense_pl.models.compiler import check_compiler
from unidense_pl.models.network import UniDense
from unidense_pl.moe.router import Usage
from unidense_pl.progress import announce
from unidense_pl.reporting.figures import examples
from unidense_pl.tasks.benchmark import Benchmark, BenchmarkTask
from unidense_pl.tasks.task import Classes
from unidense_pl.training.ddp import RankedModule
from unidense_pl.training.step import TrainingModule


@dataclass(frozen=True)
class History:
    """What some weights were trained on."""

    tasks: Sequence[str] = ()
    data: Sequence[str] = ()
    rendered: bool = False
    source: str = ""  # their checkpoint
    fold: int = 0


class Stage(RankedModule):
    follows: ClassVar[str | None] = None
    episodic: ClassVar[bool]
    network: UniDense

    def __init__(self, fold: int, compile: bool = False) -> None:
        super().__init__()
        self.compiles = compile
        self.fold = fold
        self.benchmark: Benchmark | None = None
        self.history = History()  # what the earlier stages were trained on
        self._frozen: list[UniDense] = []  # in a list, which keeps it out of checkpoints

    @property
    def data(self) -> BenchmarkDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def note(self) -> str:
        return self.data.note

    def take_tasks(self, benchmark: Benchmark) -> None:
        """Learn the tasks and folds. `setup` does this with the data's, unless the caller has."""
        history = self.history
        if seen := [name for name in benchmark.held_out(self.fold) if name in history.tasks]:
            raise UserError(
                f"{history.source} belongs to fold {history.fold} and was trained on {' and '.join(seen)}, which fold "
                f"{self.fold} holds out for testing. Pass --fold {history.fold}, or a checkpoint of fold {self.fold}."
            )
        self.benchmark = benchmark

    def setup(self, stage: str) -> None:
        if self.benchmark is None:
            self.take_tasks(self.data.benchmark)
        if self.compiles:
            check_compiler(self.trainer.strategy.root_device)
            rank_zero_only(announce)("The first step compiles, which takes minutes.")
        super().setup(stage)

    def task_of(self, episode: Episode[Any]) -> BenchmarkTask:
        assert self.benchmark is not None
        return self.benchmark.task(episode.task).only(episode.class_name)

    def shots_of(self, episode: Episode[Views]) -> Shots:
        assert episode.support is not None
        task = self.task_of(episode)
        return Shots(task.kind, episode.support.images(), episode.support.labels(task), episode.number)

    def frozen(self) -> UniDense:
        """The network in the precision of the step, cast once for all episodes, if the stage never changes it."""
        if not self._frozen:
            self._frozen.append(precast(self.network))
        return self._frozen[0]

    def teardown(self, stage: str) -> None:
        self._frozen.clear()

    @classmethod
    def starts_from(cls, arguments: Mapping[str, Any]) -> str | None:
        """The stage whose checkpoint a module with these arguments takes."""
        return cls.follows

    def inherit(self, path: str, **arguments: Any) -> Checkpoint:
        """Take the network from the stage before."""
        stage = self.starts_from(arguments)
        assert stage is not None
        checkpoint = Checkpoint.open(path, stage)
        header = checkpoint.header
        self.network = checkpoint.network()
        self.history = History(header["base_tasks"], header["trained_on"], header["rendered"], path, header["fold"])
        return checkpoint

    def show(self, title: str, task: BenchmarkTask, images: Tensor, labels: Tensor, predictions: Tensor) -> None:
        self.examples[title] = examples(title, images, labels, predictions, isinstance(task.kind, Classes))

    def tally_usage(self, task: str, usage: Sequence[Usage], images: int) -> None:
        self.tally(f"experts/{task}", torch.cat([layer.frequency for layer in usage]) * images, images)


class TrainingStage(Stage, TrainingModule):
    def steps_per_epoch(self) -> float:
        return self.data.steps_per_epoch(self.episodic)

    def header(self) -> dict[str, Any]:
        tasks = [task.name for task in self.data.benchmark.base_tasks(self.fold)]
        return {
            "stage": self.stage,
            "fold": self.fold,
            "base_tasks": list(dict.fromkeys([*self.history.tasks, *tasks])),
            "trained_on": list(dict.fromkeys([*self.history.data, self.data.note])),
            "architecture": self.network.architecture(),
            "size": self.data.size,
            "rendered": self.history.rendered or self.data.rendered,
            "step": self.global_step,
            "steps": self.trainer.max_steps,
        }
