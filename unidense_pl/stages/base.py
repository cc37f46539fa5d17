"""What UniDense's three stages share: their data, their network, and the checkpoint that each takes over."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from unidense_pl.adaptation.loop import precast
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.datamodule import TaskonomyDataModule
from unidense_pl.errors import UserError
from unidense_pl.models.network import UniDense
from unidense_pl.moe.router import Usage
from unidense_pl.reporting.scores import data_note
from unidense_pl.tasks.taskonomy import base_tasks, novel_tasks
from unidense_pl.training.ddp import RankedModule
from unidense_pl.training.step import TrainingModule


class Stage(RankedModule):
    follows: ClassVar[str | None] = None
    episodic: ClassVar[bool]
    network: UniDense

    def __init__(self, fold: int) -> None:
        super().__init__()
        self.fold = fold
        self.rendered = False  # whether an earlier stage was trained on rendered rooms
        self._frozen: list[UniDense] = []  # in a list, which keeps it out of checkpoints

    @property
    def data(self) -> TaskonomyDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def note(self) -> str:
        return data_note(self.data.rendered)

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
        """Take the network from the stage before, unless it has seen this fold's test tasks."""
        stage = self.starts_from(arguments)
        assert stage is not None
        checkpoint = Checkpoint.open(path, stage)
        header = checkpoint.header
        if seen := [task.name for task in novel_tasks(self.fold) if task.name in header["base_tasks"]]:
            raise UserError(
                f"{path} belongs to fold {header['fold']} and was trained on {' and '.join(seen)}, which fold "
                f"{self.fold} holds out for testing. Pass --fold {header['fold']}, or a checkpoint of fold {self.fold}."
            )
        self.network = checkpoint.network()
        self.rendered = header["rendered"]
        return checkpoint

    def tally_usage(self, task: str, usage: Sequence[Usage], images: int) -> None:
        self.tally(f"experts/{task}", torch.cat([layer.frequency for layer in usage]) * images, images)


class TrainingStage(Stage, TrainingModule):
    def steps_per_epoch(self) -> float:
        return self.data.steps_per_epoch(self.episodic)

    def header(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "fold": self.fold,
            "base_tasks": [task.name for task in base_tasks(self.fold)],
            "architecture": self.network.architecture(),
            "size": self.data.size,
            "rendered": self.rendered or self.data.rendered,
            "step": self.global_step,
            "steps": self.trainer.max_steps,
        }
