"""A head that gives, for each pixel, what the backbone would make of an enlarged image."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.models.backbone import Backbone, resize
from unidense_pl.models.heads import Head, conv_block
from unidense_pl.models.readout import Features, Readout
from unidense_pl.models.vit import ViTBackbone

WIDTH = 64  # of its features


class SharpHead(Head):
    """A small U-Net over the image and a ViT's tokens. Stage 1 distils it from unlabelled images, then keeps it frozen.

    Args:
        backbone: The ViT whose tokens it reads.
        steps: Steps of that distillation, on eight images each.
    """

    def __init__(self, backbone: Backbone, steps: int = 3000) -> None:
        super().__init__()
        if not isinstance(backbone, ViTBackbone):
            raise UserError(f"SharpHead needs a ViT, and {type(backbone).__name__} is none. Add --config small.yaml.")
        if any(gate.groups != gate.top_k for gate in backbone.gates):
            raise UserError("SharpHead learns from the pretrained function, which model.backbone.grouped false loses.")
        if steps < 1:
            raise UserError(f"model.head.steps is {steps}, and must be at least 1.")
        self.steps = steps
        tokens = sum(backbone.widths)
        self.down_to_half = conv_block(3, 16, kernel=4, stride=2)
        self.down_to_quarter = nn.Sequential(conv_block(16, 32, kernel=4, stride=2), conv_block(32, 32))
        self.down_to_eighth = conv_block(32, 64, kernel=4, stride=2)
        self.split_tokens = nn.Sequential(nn.Conv2d(tokens, 4 * 96, 1), nn.PixelShuffle(2))
        self.at_eighth = nn.Sequential(conv_block(96 + 64, 96), conv_block(96, 96))
        self.at_quarter = nn.Sequential(conv_block(96 + 32, 64, kernel=1), conv_block(64, 64), conv_block(64, 64))
        self.narrow = nn.Conv2d(64, 32, 1)
        self.at_half = conv_block(32 + 16, 32)
        self.from_tokens = nn.Conv2d(tokens, WIDTH, 1)
        self.from_quarter = nn.Conv2d(64, WIDTH, 1)
        self.from_half = nn.Conv2d(32, WIDTH, 1)
        self.requires_grad_(False)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features:
        features = self.run(self.half_size, torch.cat(list(maps), 1), images)
        return Features(resize(features, images.shape[-2:]))

    def half_size(self, tokens: Tensor, images: Tensor) -> Tensor:
        """The features, from all of the backbone's maps as one."""
        half = self.down_to_half((4 * images - 2).contiguous(memory_format=torch.channels_last))
        quarter = self.down_to_quarter(half)
        eighth = self.at_eighth(_beside(self.split_tokens(0.5 * tokens), self.down_to_eighth(quarter)))
        quarter = self.at_quarter(_beside(eighth, quarter))
        half = self.at_half(_beside(self.narrow(quarter), half))
        coarse = self.from_quarter(quarter) + resize(self.from_tokens(0.15 * tokens), quarter.shape[-2:])
        return self.from_half(half) + resize(coarse, half.shape[-2:])

    def readout(self, channels: int) -> Readout:
        return Readout(channels, WIDTH, kernel=1)


def _beside(coarser: Tensor, finer: Tensor) -> Tensor:
    return torch.cat([resize(coarser, finer.shape[-2:]), finer], 1)
