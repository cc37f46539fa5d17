"""A task's own last layer, and the features that it reads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unidense_pl.models.backbone import resize


class Features(NamedTuple):
    fine: Tensor  # at the output's resolution
    coarse: Tensor | None = None  # on the backbone's grid

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        return Features(change(self.fine), None if self.coarse is None else change(self.coarse))

    def chunk(self, count: int) -> list["Features"]:
        """Equal runs of the images."""
        if count == 1:  # a chunk's backward pass would copy the gradient
            return [self]
        coarse = [None] * count if self.coarse is None else self.coarse.chunk(count)
        return list(map(Features, self.fine.chunk(count), coarse))


class Readout(nn.Module):
    """Linear in its features: a convolution of the fine ones plus an upsampled 1 x 1 convolution of the coarse.

    In a ridge solve, the fine ones get the share `fine_penalty` of the penalty.
    """

    def __init__(
        self, channels: int, fine_width: int, kernel: int, coarse_width: int = 0, fine_penalty: float = 1.0
    ) -> None:
        super().__init__()
        self.fine_penalty = fine_penalty
        self.kernel = kernel
        self.fine = nn.Conv2d(fine_width, channels, kernel, padding=kernel // 2)
        self.coarse = nn.Conv2d(coarse_width, channels, 1, bias=False) if coarse_width else None

    def forward(self, features: Features) -> Tensor:
        # bf16 is too coarse for an output: it has only 129 values from 0.5 to 1.
        with torch.autocast(features.fine.device.type, enabled=False):
            output = self.fine(features.fine.float())
            if self.coarse is None or features.coarse is None:
                return output
            return output + resize(self.coarse(features.coarse.float()), output.shape[-2:])

    def penalty_shares(self) -> Tensor:
        """For each input, in the order of `assign`."""
        fine = self.fine.weight[0].flatten()
        coarse_width = 0 if self.coarse is None else self.coarse.in_channels
        return torch.cat([torch.full_like(fine, self.fine_penalty), fine.new_ones(coarse_width)])

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """`weight` is [channels, inputs], with the fine inputs first, in the order of `F.unfold`."""
        fine_inputs = self.fine.weight[0].numel()
        state = {"fine.weight": weight[:, :fine_inputs].reshape_as(self.fine.weight), "fine.bias": bias}
        if self.coarse is not None:
            state["coarse.weight"] = weight[:, fine_inputs:, None, None]
        self.load_state_dict(state)
