"""Stable Diffusion's convolutions, computed in less time. Weights, their names and results stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.hardware import is_exporting
from unidense_pl.models.norm import group_norm
from unidense_pl.moe.experts import compute_dtype


class Convolution(nn.Conv2d):
    """3 x 3, with stride 1 and padding 1."""

    @classmethod
    def sharing(cls, layer: nn.Conv2d) -> "Convolution":
        """With the very parameters of `layer`."""
        twin = cls(layer.in_channels, layer.out_channels, 3, padding=1, device="meta")
        twin.weight = layer.weight
        twin.bias = layer.bias
        return twin

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or is_exporting() or _pixels(x) >= self.in_channels // 2:
            return super().forward(x)
        # For a few pixels, torch's own would spend its time on rearranging the kernels.
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5).flatten(3)
        kernels = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(patches, kernels, self.bias).permute(0, 3, 1, 2)

    def doubled(self, x: Tensor) -> Tensor:
        """The convolution of `x` upsampled by two to the nearest pixel."""
        # For a few pixels, preparing the kernel below costs more than it saves.
        if is_exporting() or _pixels(x) < self.in_channels / 2:
            return self(F.interpolate(x, scale_factor=2))
        # The nine pixels under a kernel are only four, so add the weights that meet.
        # Not avg_pool2d, whose channels-last gradient on CUDA is wrong with padding in torch 2.11.
        flipped = self.weight.to(compute_dtype(x.device)).flip(2, 3)
        padded = F.pad(flipped, [1] * 4)
        rows = padded[:, :, 1:] + padded[:, :, :-1]
        kernel = (rows[..., 1:] + rows[..., :-1]).transpose(0, 1)
        return F.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)


def _pixels(x: Tensor) -> int:
    return len(x) * x.shape[2] * x.shape[3]


class Upsampler(nn.Module):
    """To the nearest pixel, by two or to `size`, and then `conv`."""

    def __init__(self, upsampler: Any) -> None:
        super().__init__()
        self.conv = Convolution.sharing(upsampler.conv)

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        if size is None or tuple(size) == (2 * x.shape[2], 2 * x.shape[3]):
            return self.conv.doubled(x)
        return self.conv(F.interpolate(x, tuple(size)))


class Residual(nn.Module):
    """diffusers' block without time or dropout. Its own undoes channels-last in training, and copies more."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1 = block.norm1
        self.conv1 = Convolution.sharing(block.conv1)
        self.norm2 = block.norm2
        self.conv2 = Convolution.sharing(block.conv2)
        self.conv_shortcut = block.conv_shortcut

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        hidden = self.conv1(activate(self.norm1, x))
        change = self.conv2(activate(self.norm2, hidden))
        return change.add_(x if self.conv_shortcut is None else self.conv_shortcut(x))


def activate(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    x = group_norm(norm, x)
    return F.silu(x, inplace=not x.requires_grad)


def store_channels_last(module: nn.Module) -> None:
    """Store kernels with channels last, which is faster, and which activations then follow."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
