"""Stable Diffusion's convolutions, computed in less time. Weights, their names and results stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.models import winograd
from unidense_pl.models.norm import group_norm

# Below these, preparing the kernels or the tiles costs more than it saves. In bf16 that grows with the channels.
LEAST_CHANNELS, LEAST_PIXELS = 64, 256


class Convolution(nn.Conv2d):
    """3 x 3, with stride 1 and padding 1."""

    def forward(self, x: Tensor, doubled: bool = False) -> Tensor:
        """If `doubled`, of `x` upsampled by two to the nearest pixel."""
        pixels, free = len(x) * x.shape[2] * x.shape[3] * 4**doubled, not torch.compiler.is_exporting()
        exact = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
        large = pixels >= (LEAST_PIXELS if exact else self.in_channels // 2)
        if large and exact and free and x.is_cpu:
            return winograd.convolve(x, self.weight, self.bias, doubled)
        if doubled and free and pixels >= 2 * self.in_channels:
            # The nine pixels under a kernel are only four, so add the weights that meet.
            # Not avg_pool2d, whose channels-last gradient on CUDA is wrong with padding in torch 2.11.
            padded = F.pad(self.weight.flip(2, 3), [1] * 4)
            rows = padded[:, :, 1:] + padded[:, :, :-1]
            kernel = (rows[..., 1:] + rows[..., :-1]).transpose(0, 1)
            return F.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)
        x = F.interpolate(x, scale_factor=2) if doubled else x
        if large or not free or not x.is_cpu:
            return super().forward(x)
        # For a few pixels, torch's own would spend its time on rearranging the kernels.
        patches = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5)
        return F.linear(patches.flatten(3), self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


class Upsampler(nn.Module):
    """To the nearest pixel, by two or to `size`, and then `conv`."""

    def __init__(self, upsampler: Any) -> None:
        super().__init__()
        self.conv = upsampler.conv

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        doubled = 2 * x.shape[2], 2 * x.shape[3]
        if isinstance(self.conv, Convolution) and tuple(size or doubled) == doubled:
            return self.conv(x, doubled=True)
        return self.conv(F.interpolate(x, tuple(size or doubled)))


class Residual(nn.Module):
    """diffusers' block without time or dropout. Its own undoes channels-last in training, and copies more."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.conv1, self.norm2, self.conv2 = block.norm1, block.conv1, block.norm2, block.conv2
        self.conv_shortcut = block.conv_shortcut

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        change = self.conv2(activate(self.norm2, self.conv1(activate(self.norm1, x))))
        return change.add_(x if self.conv_shortcut is None else self.conv_shortcut(x))


def activate(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    x = group_norm(norm, x)
    return F.silu(x, inplace=not x.requires_grad)


def speed_up(module: nn.Module) -> None:
    """Store kernels with channels last, which activations then follow, and take the faster ways where they apply."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
            plain = (layer.stride, layer.padding, layer.padding_mode) == ((1, 1), (1, 1), "zeros")
            if plain and min(layer.weight.shape[:2]) >= LEAST_CHANNELS:
                layer.__class__ = Convolution
