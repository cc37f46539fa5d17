"""A head that gives each pixel what the backbone would make of an enlarged image, and the base tasks' predictions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.models.backbone import Backbone, resize
from unidense_pl.models.heads import Head, conv_block
from unidense_pl.models.readout import Features, Readout
from unidense_pl.tasks.task import Task, Values

WIDTH = 64  # of its own features
TOKEN_PIXELS = 14  # it takes a backbone's maps on the grid whose cells are nearest to this size
FIRST_LOGIT = -2.0  # most classes are absent from most pixels
FINE_PENALTY = 0.02  # its few features have been trained to matter, and the many tokens have not


class SharpHead(Head):
    """A small U-Net over the image and the backbone's maps. Stage 1 teaches it, and then keeps it frozen.

    Args:
        backbone: The backbone whose maps it reads.
        steps: Steps of that teaching, on eight images each. By default 50 for each of stage 1's, up to 3,000.
        blueprint: Set when a checkpoint is loaded; leave it out.
    """

    def __init__(self, backbone: Backbone, steps: int | None = None, blueprint: dict[str, Any] | None = None) -> None:
        super().__init__()
        if steps is not None and steps < 1:
            raise UserError(f"model.head.steps is {steps}, and must be at least 1.")
        self.steps = steps
        self.coarse_width = tokens = sum(backbone.widths)
        self.down_to_half = conv_block(3, 16, kernel=4, stride=2)
        self.down_to_quarter = nn.Sequential(conv_block(16, 32, kernel=4, stride=2), conv_block(32, 32))
        self.down_to_eighth = conv_block(32, 64, kernel=4, stride=2)
        self.split_tokens = nn.Sequential(nn.Conv2d(tokens, 4 * 96, 1), nn.PixelShuffle(2))
        self.at_eighth = nn.Sequential(conv_block(96 + 64, 96), conv_block(96, 96))
        self.at_quarter = nn.Sequential(conv_block(96 + 32, 64, kernel=1), conv_block(64, 64))
        self.narrow = nn.Conv2d(64, 32, 1)
        self.at_half = conv_block(32 + 16, 32)
        self.from_tokens = nn.Conv2d(tokens, WIDTH, 1)
        self.from_quarter = nn.Conv2d(64, WIDTH, 1)
        self.from_half = nn.Conv2d(32, WIDTH, 1)
        self.expect_channels(blueprint["channels"] if blueprint else 1)

    def expect_channels(self, channels: int) -> None:
        """Make room for the base tasks' outputs, this many in all."""
        self.blueprint = {"channels": channels}
        self.base_tasks = nn.Conv2d(WIDTH, channels, 1)
        nn.init.constant_(self.base_tasks.get_parameter("bias"), FIRST_LOGIT)
        self.requires_grad_(False)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features:
        tokens = as_tokens(maps, images)
        own = self.run(self.half_size, tokens, images)
        # Where a base class is, a new one is not. A linear readout could not tell that from the logits.
        fine = torch.cat([own, self.base_tasks(own).sigmoid()], 1)
        return Features(resize(fine, images.shape[-2:]), tokens * self.coarse_width**-0.5)

    def half_size(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Its own features."""
        half = self.down_to_half((4 * images - 2).contiguous(memory_format=torch.channels_last))
        quarter = self.down_to_quarter(half)
        eighth = self.at_eighth(_beside(self.split_tokens(0.5 * tokens), self.down_to_eighth(quarter)))
        quarter = self.at_quarter(_beside(eighth, quarter))
        half = self.at_half(_beside(self.narrow(quarter), half))
        coarse = self.from_quarter(quarter) + resize(self.from_tokens(0.15 * tokens), quarter.shape[-2:])
        return self.from_half(half) + resize(coarse, half.shape[-2:])

    def readout(self, channels: int) -> Readout:
        fine_width = WIDTH + self.base_tasks.out_channels
        return Readout(channels, fine_width, kernel=1, coarse_width=self.coarse_width, fine_penalty=FINE_PENALTY)

    @torch.no_grad()
    def hand_over(self, tasks: Sequence[Task], readouts: Sequence[Readout]) -> None:
        """Start each base task's readout from what the head has learned of that task."""
        first = 0
        for task, readout in zip(tasks, readouts, strict=True):
            own = slice(first, first + task.channels)
            first = own.stop
            for parameter in readout.parameters():
                parameter.zero_()
            if isinstance(task, Values):
                nn.init.dirac_(readout.fine.weight[:, WIDTH:][:, own])
            else:
                readout.fine.weight[:, :WIDTH] = self.base_tasks.weight[own]
                readout.get_parameter("fine.bias").copy_(self.base_tasks.get_parameter("bias")[own])


def token_map(maps: Sequence[Tensor], images: Tensor) -> Tensor:
    """The deepest of those whose cells are nearest to a token's size."""
    return min(maps, key=lambda one: abs(math.log(images.shape[-1] / one.shape[-1] / TOKEN_PIXELS)))


def as_tokens(maps: Sequence[Tensor], images: Tensor) -> Tensor:
    """All of a backbone's maps as one."""
    grid = token_map(maps, images).shape[-2:]
    return torch.cat([resize(one, grid) for one in maps], 1)


def _beside(coarser: Tensor, finer: Tensor) -> Tensor:
    return torch.cat([resize(coarser, finer.shape[-2:]), finer], 1)
