"""What the stages share: their data, their reports, and for the two that train, one guarded optimizer step."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.module import TaskonomyDataModule
from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision
from unidense_pl.models.network import UniDense
from unidense_pl.moe.router import Usage
from unidense_pl.reporting.figures import Example
from unidense_pl.tasks.taskonomy import base_tasks, novel_tasks

Item = TypeVar("Item")


class Stage(LightningModule):
    stage: ClassVar[str]
    follows: ClassVar[str | None] = None
    episodic: ClassVar[bool]
    network: UniDense

    def __init__(self, fold: int) -> None:
        super().__init__()
        self.fold = fold
        self.rendered = False  # whether an earlier stage was trained on rendered rooms
        self.examples: dict[str, list[Example]] = {}
        self._frozen: list[UniDense] = []  # in a list, which keeps it out of checkpoints
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = defaultdict(int)

    @property
    def data(self) -> TaskonomyDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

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
        self.network, self.rendered = checkpoint.network(), header["rendered"]
        return checkpoint

    def gather(self, item: Item) -> list[Item]:
        """Every rank's `item`, in the order of ranks."""
        if self.trainer.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.trainer.world_size
        dist.all_gather_object(items, item)
        return items

    def tally(self, name: str, total: Tensor, count: int) -> None:
        """Add to a mean that `means` takes over all ranks at the end, so they need not have equal shares."""
        self._sums[name] = self._sums.get(name, 0) + total.detach().double()
        self._counts[name] += count

    def tally_usage(self, task: str, usage: Sequence[Usage], images: int) -> None:
        self.tally(f"experts/{task}", torch.cat([layer.frequency for layer in usage]) * images, images)

    def means(self) -> dict[str, Tensor]:
        """What was tallied since the last call."""
        ranks = self.gather({name: (total.cpu(), self._counts[name]) for name, total in self._sums.items()})
        self._sums, self._counts = {}, defaultdict(int)
        merged = defaultdict(list)
        for tallies in ranks:
            for name, entry in tallies.items():
                merged[name].append(entry)
        return {
            name: torch.stack([t for t, _ in entries]).sum(0) / sum(n for _, n in entries)
            for name, entries in sorted(merged.items())
        }

    def gather_examples(self) -> list[Example]:
        merged = {title: shown for rank in self.gather(self.examples)[::-1] for title, shown in rank.items()}
        self.examples = {}
        return [example for title in sorted(merged) for example in merged[title]]


class TrainingStage(Stage):
    """Trains for a number of steps on an endless stream, with as many backward passes in a step as it needs."""

    def __init__(self, fold: int) -> None:
        super().__init__(fold)
        self.automatic_optimization = False
        self.step_report: dict[str, float] = {}
        self.validation: dict[str, float] = {}
        self.frequencies: dict[str, Tensor] = {}
        self.shown: list[Example] = []

    def setup(self, stage: str) -> None:
        self.train()  # pretrained parts arrive in eval mode, and `fit` would leave them so
        if self.trainer.max_steps < 0:
            steps = (self.trainer.max_epochs or 1) * self.data.steps_per_epoch(self.episodic)
            self.trainer.fit_loop.epoch_loop.max_steps = max(1, math.ceil(round(steps, 6)))

    def on_train_start(self) -> None:
        # A fused optimizer takes its state to be laid out like the weights, and a checkpoint may hold it otherwise.
        for parameter, state in self.trainer.optimizers[0].state.items():
            for name, tensor in state.items():
                if tensor.ndim and tensor.stride() != parameter.stride():
                    state[name] = torch.empty_like(parameter).copy_(tensor)

    def accumulate(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of this rank's part of the global loss. The last call of a step sums over ranks."""
        strategy = self.trainer.strategy
        with full_precision(self.device):
            if isinstance(strategy, ParallelStrategy) and not last:
                context: Any = strategy.block_backward_sync()
            else:
                context = nullcontext()
            with context:
                self.manual_backward(loss * self.trainer.world_size)  # DDP takes the mean

    def finish_step(self, loss: Tensor, rate_scale: float = 1.0, **report: Tensor) -> None:
        """Apply the gradients, unless they or the global `loss` are not finite."""
        optimizer: Any = self.optimizers()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
        values: Mapping[str, Tensor] = {"loss": loss, "gradient_norm": norm, **report}
        self.step_report = dict(zip(values, torch.stack([v.detach() for v in values.values()]).tolist(), strict=True))
        if not math.isfinite(self.step_report["loss"] + self.step_report["gradient_norm"]):
            raise UserError(
                f"the loss or its gradient is not finite at step {self.global_step + 1}, so training stopped before "
                "that step. The saved checkpoints are sound. Start a run with a lower --model.lr under a new --name."
            )
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("peak_lr", group["lr"]) * rate_scale
        self.step_report["lr"] = optimizer.param_groups[0]["lr"]
        optimizer.step()
        # Under DDP the gradients are views of its buckets, and new ones would need as much memory again.
        optimizer.zero_grad(set_to_none=not isinstance(self.trainer.strategy, ParallelStrategy))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over ranks."""
        return self.trainer.strategy.reduce(tensor.detach().clone(), reduce_op="sum")

    def on_validation_model_zero_grad(self) -> None:
        """`finish_step` has done that."""

    def on_validation_epoch_end(self) -> None:
        means = self.means()
        self.frequencies = {n.removeprefix("experts/"): v for n, v in means.items() if n.startswith("experts/")}
        losses = {name: float(value) for name, value in means.items() if name.startswith("loss/")}
        self.validation = {"loss": sum(losses.values()) / len(losses), **losses}
        self.shown = self.gather_examples()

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
