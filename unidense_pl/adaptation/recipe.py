"""The settings by which a task is learned from its support set."""

from dataclasses import dataclass

from unidense_pl.adaptation.trainable import Rest
from unidense_pl.errors import UserError


@dataclass(frozen=True)
class Recipe:
    """How a task is learned from its support set.

    Args:
        steps: Adam steps after the ridge start.
        batch_size: The most support images in a step.
        router_lr: Rate of the routers.
        readout_lr: Rate of the task's last convolution.
        rest_scale: The rest of the network is tuned at this share of `readout_lr`. The VAE never is.
        rest: What that means: all its weights, its biases, or LoRA on its backbone's linear layers and experts.
        shift: Each step moves each image by up to this share of its side, at most 0.5.
        mirror: Each step mirrors half of the images.
        quarters: Each step decodes and scores one random quarter of each image. For the paper's head.
    """

    steps: int = 30
    batch_size: int = 10
    router_lr: float = 1e-3
    readout_lr: float = 1e-4
    rest_scale: float = 0.0
    rest: Rest = "all"
    shift: float = 0.0
    mirror: bool = False
    quarters: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1 or min(self.steps, self.router_lr, self.readout_lr, self.rest_scale) < 0:
            raise UserError(f"steps and rates cannot be negative, and a batch needs an image: {self}")
        if not 0 <= self.shift <= 0.5:
            raise UserError(f"the recipe's shift is {self.shift}, and must be from 0 to 0.5.")

    def rates(self) -> dict[str, float]:
        """For each part of a `TaskModel`."""
        return {"routers": self.router_lr, "readout": self.readout_lr, "network": self.rest_scale * self.readout_lr}

    def side_by_side(self, shots: int, micro_batch: int | None) -> int:
        """How many tasks' steps one pass holds. Tasks that tune the network cannot share it."""
        if self.rest_scale or micro_batch is None:
            return 1
        return max(1, micro_batch // min(shots, self.batch_size))
