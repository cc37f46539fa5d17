"""One guarded optimizer step, with as many backward passes as it needs, and its rates."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from unidense_pl.checkpoints import HEADER
from unidense_pl.data.seeds import seeded
from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision
from unidense_pl.training.ddp import RankedModule


class TrainingModule(RankedModule):
    """Trains for a number of steps on an endless stream."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        # The Trainer clips only under automatic optimisation, so its two settings for that are handed over to here.
        self.gradient_clip_val: float | None = None
        self.gradient_clip_algorithm = "norm"
        self.step_report: dict[str, float] = {}
        self.validation: dict[str, float] = {}
        self.seconds_before_steps = 0.0  # of any training in `on_fit_start`

    def steps_per_epoch(self) -> float:
        raise NotImplementedError

    def samples_per_step(self) -> int:
        """Images or episodes, over all ranks."""
        return self.trainer.datamodule.batch_size  # type: ignore[attr-defined]

    def header(self) -> dict[str, Any]:
        """What its checkpoints say of themselves."""
        raise NotImplementedError

    def count_experts(self) -> None:
        """Set `frequencies` as a validation would, if that is cheap. All ranks call it before the first step."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(HEADER, self.header())  # Lightning calls no callback when it saves the weights alone

    def setup(self, stage: str) -> None:
        self.train()  # pretrained parts arrive in eval mode, and `fit` would leave them so
        if self.trainer.max_steps < 0:
            steps = (self.trainer.max_epochs or 1) * self.steps_per_epoch()
            self.trainer.fit_loop.epoch_loop.max_steps = max(1, math.ceil(round(steps, 6)))

    def on_train_start(self) -> None:
        # A resumed state may still be mapped from its file, and laid out otherwise than a fused optimizer expects.
        for parameter, state in self.trainer.optimizers[0].state.items():
            for name, tensor in state.items():
                state[name] = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor.clone()

    def seed_step(self, seed: int) -> None:
        """Noise and dropout then follow from the step, so a resumed run draws the same."""
        torch.manual_seed(seeded(seed, "noise", self.global_step, self.global_rank).integers(2**63))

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

    def finish_step(self, loss: Tensor, rate_scale: float = 1.0, report: Mapping[str, Tensor] | None = None) -> None:
        """Apply the gradients, unless they or the global `loss` are not finite."""
        optimizer: Any = self.optimizers()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
        values: Mapping[str, Tensor] = {"loss": loss, "gradient_norm": norm, **(report or {})}
        numbers = torch.stack([value.detach() for value in values.values()]).tolist()  # one wait for the device
        self.step_report = dict(zip(values, numbers, strict=True))
        if not math.isfinite(self.step_report["loss"] + self.step_report["gradient_norm"]):
            raise UserError(
                f"the loss or its gradient is not finite at step {self.global_step + 1}, so training stopped before "
                "that step. The saved checkpoints are sound. Start a run with a lower --model.lr under a new --name."
            )
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("peak_lr", group["lr"]) * rate_scale
        self.step_report["lr"] = optimizer.param_groups[0]["lr"]
        self._log_all("train", self.step_report)
        self._clip(norm)
        optimizer.step()
        # Under DDP the gradients are views of its buckets, and new ones would need as much memory again.
        optimizer.zero_grad(set_to_none=not isinstance(self.trainer.strategy, ParallelStrategy))

    def _clip(self, norm: Tensor) -> None:
        if not self.gradient_clip_val:
            return
        if self.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), self.gradient_clip_val)
        else:
            torch.nn.utils.clip_grads_with_norm_(self.parameters(), self.gradient_clip_val, norm)

    def _log_all(self, prefix: str, values: Mapping[str, float]) -> None:
        """For callbacks. The dashboard passes them to loggers, since Lightning's own count restarts on a resume."""
        self.log_dict({f"{prefix}/{name}": value for name, value in values.items()}, logger=False, batch_size=1)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over ranks."""
        return self.trainer.strategy.reduce(tensor.detach().clone(), reduce_op="sum")

    def on_validation_model_zero_grad(self) -> None:
        """`finish_step` has done that."""

    def on_validation_epoch_end(self) -> None:
        means = self.means()
        self.keep_frequencies(means)
        losses = {name: float(value) for name, value in means.items() if name.startswith("loss/")}
        self.validation = {"loss": sum(losses.values()) / len(losses), **losses}
        self._log_all("val", self.validation)
        self.shown = self.gather_examples()

    def adamw(self, lr: float, own_rates: Mapping[str, float | None], weight_decay: float) -> torch.optim.Optimizer:
        """A parameter takes the first of `own_rates` that is given and that its name starts with."""
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                rate = next((r for part, r in own_rates.items() if name.startswith(part) and r is not None), lr)
                decays = parameter.ndim > 1 and name.endswith(".weight")  # not biases, norms, positions or routers
                groups.setdefault((rate, weight_decay if decays else 0.0), []).append(parameter)
        return torch.optim.AdamW(
            [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
            fused=True,
        )

    def rate_scale(self, warmup: float) -> float:
        """It rises over that share of the steps, and then falls along a cosine."""
        step = self.global_step
        steps = self.trainer.max_steps
        rising = round(warmup * steps)
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def touch(*parts: nn.Module) -> Tensor:
    """Zero. DDP sums over ranks in the last backward pass, and expects that pass to reach every parameter."""
    return 0 * torch.stack([p.sum() for part in parts for p in part.parameters() if p.requires_grad]).sum()
