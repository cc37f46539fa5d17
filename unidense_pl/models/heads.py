"""Heads: from a backbone's feature maps to the features that a task's readout reads."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.models.backbone import Backbone, resize
from unidense_pl.models.convolution import Upsampler, activate
from unidense_pl.models.diffusion import config_of, load_part, streamline
from unidense_pl.models.part import Part
from unidense_pl.models.quarters import at_corners
from unidense_pl.models.readout import Features, Readout


class Head(Part, ABC):
    @abstractmethod
    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features: ...

    @abstractmethod
    def readout(self, channels: int) -> Readout:
        """A new last layer for a task with this many output channels."""

    def quarters(self, maps: Sequence[Tensor], images: Tensor, corners: Tensor) -> Features:
        """The features of one quarter of each image."""
        raise UserError(f"only the paper's head can decode a quarter of an image, and this is a {type(self).__name__}.")


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """GroupNorm, so that an image's result does not depend on the rest of its batch."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride) // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.GELU())


class Aggregation(nn.Module):
    """Coarse to fine: upsample, concatenate the next map, convolve."""

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in widths)
        self.fuse = nn.ModuleList(conv_block(2 * width, width) for _ in widths[1:])

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x, *finer = (narrow(features) for narrow, features in zip(self.narrow, maps, strict=True))
        for fuse, features in zip(self.fuse, finer, strict=True):
            x = fuse(torch.cat([resize(x, features.shape[-2:]), features], 1))
        return x


class VAEDecoderHead(Head):
    """The paper's head: aggregation, a 1 x 1 convolution to a latent, and the frozen VAE decoder.

    Args:
        backbone: The backbone whose maps it reads.
        width: Channels of the aggregation.
        vae: A VAE's hub name or folder. By default, the one beside the backbone's UNet.
        blueprint: Set when a checkpoint is loaded; leave it out.
    """

    def __init__(
        self, backbone: Backbone, width: int = 256, vae: str | None = None, blueprint: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if vae is None and "vae" not in (backbone.blueprint or {}):
            raise UserError("this backbone has no VAE. Name one, as in `--model.head.vae stabilityai/sd-vae-ft-mse`.")
        if vae:
            model = load_part("AutoencoderKL", vae, None, blueprint)
        else:
            model = load_part("AutoencoderKL", backbone.source, "vae", blueprint)
        self.blueprint = config_of(model)
        self.stride = 2 ** (len(model.config.block_out_channels) - 1)
        self.latent_scale = model.config.scaling_factor

        self.aggregation = Aggregation(backbone.widths, width)
        self.to_latent = nn.Conv2d(width, model.config.latent_channels, 1)
        decoder = model.decoder
        streamline(decoder)
        self.fine_width = decoder.conv_out.in_channels
        self.decoder = nn.ModuleList(
            [
                nn.Sequential(model.post_quant_conv, decoder.conv_in, decoder.mid_block),
                *(layer for block in decoder.up_blocks for layer in _layers_of(block)),
                _Last(decoder.conv_norm_out),
            ]
        ).requires_grad_(False)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features:
        size = images.shape[-2:]
        return Features(resize(self._decode(self.decoder, self._latent(maps, size), size), size))

    def quarters(self, maps: Sequence[Tensor], images: Tensor, corners: Tensor) -> Features:
        """The layers on the latent's own grid are cheap and hold the attention, so they see the whole of it."""
        size = images.shape[-2:]
        upsampling = (index for index, layer in enumerate(self.decoder) if isinstance(layer, Upsampler))
        cut = next(upsampling, len(self.decoder))
        whole = self._through(self.decoder[:cut], self._latent(maps, size))
        cells = [math.ceil(side / 2) for side in whole.shape[-2:]]
        pixels = [round(side * part / of) for side, part, of in zip(size, cells, whole.shape[-2:], strict=True)]
        quarters = at_corners(whole, corners, cells).contiguous(memory_format=torch.channels_last)
        return Features(resize(self._decode(self.decoder[cut:], quarters, pixels), pixels))

    def _latent(self, maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        latent = self.to_latent(self.run(self.aggregation, maps)) / self.latent_scale
        return resize(latent, [max(1, round(side / self.stride)) for side in size])

    def _decode(self, layers: Iterable[nn.Module], x: Tensor, size: Sequence[int]) -> Tensor:
        """`size` is that of the largest maps on the way."""
        through = partial(self._through, layers)
        # The heap keeps the memory of small maps once they are freed, and weights' gradients would need it.
        return through(x) if self.to_latent.weight.requires_grad else self.piecewise(through, x, size)

    def _through(self, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
        for layer in layers:
            x = self.run(layer, x)
        return x

    def readout(self, channels: int) -> Readout:
        return Readout(channels, self.fine_width, kernel=3)


class _Last(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        (norm,) = self
        assert isinstance(norm, nn.GroupNorm)
        return activate(norm, x)


def _layers_of(block: Any) -> list[nn.Module]:
    """A decoder block layer by layer, so that recomputing holds one layer's activations at a time."""
    return [*(nn.Sequential(OrderedDict(resnet=resnet)) for resnet in block.resnets), *(block.upsamplers or ())]


class LightHead(Head):
    """No VAE decoder: the backbone's own features, and a path from the pixels that a small refiner corrects.

    The refiner starts at zero and the readout sees the backbone directly, so a linear solve works before any training.

    Args:
        backbone: The backbone whose maps it reads.
        width: Channels of the aggregation.
        fine_width: Channels at full resolution.
    """

    def __init__(self, backbone: Backbone, width: int = 64, fine_width: int = 16) -> None:
        super().__init__()
        self.fine_width = fine_width
        self.coarse_width = sum(backbone.widths)
        self.aggregation = Aggregation(backbone.widths, width)
        self.pixels = nn.Sequential(nn.Conv2d(3, fine_width, 3, padding=1, padding_mode="replicate"), nn.GELU())
        self.reduce = conv_block(fine_width, width // 2, kernel=4, stride=4)
        self.refine = conv_block(width + width // 2, width)
        self.expand = nn.Conv2d(width, 4 * fine_width, 1)
        for parameter in self.expand.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features:
        grid = maps[-1].shape[-2:]
        coarse = torch.cat([resize(features, grid) for features in maps], 1)
        # Adam moves every weight by about its rate, so unscaled, a wide input would make the first steps overshoot.
        return Features(self.run(self._fine, maps, images), coarse * self.coarse_width**-0.5)

    def _fine(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        pixels = self.pixels((4 * images - 2).contiguous(memory_format=torch.channels_last))
        quarter = self.reduce(pixels)
        quarter = self.refine(torch.cat([quarter, resize(self.aggregation(maps), quarter.shape[-2:])], 1))
        return pixels + resize(nn.functional.pixel_shuffle(self.expand(quarter), 2), pixels.shape[-2:])

    def readout(self, channels: int) -> Readout:
        return Readout(channels, self.fine_width, kernel=1, coarse_width=self.coarse_width)


class BareHead(Head):
    """No layers: the readout sees the backbone's maps on their own grid. For a backbone that no stage has trained."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.width = sum(backbone.widths)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Features:
        return Features(torch.cat(list(maps), 1))

    def readout(self, channels: int) -> Readout:
        return Readout(channels, self.width, kernel=1)
