"""From a readout's blocky maps to maps that follow the image: an edge-aware filter, then a small U-Net.

Images here are standardised, and have twice the height and width of the maps beside them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.models.backbone import resize

STRIDE = 4  # of the U-Net's deepest level; the maps' sides are multiples of it
REACH = 32  # no output depends on cells further away
BAND_CELLS = 2**19  # in one pass, which bounds the memory for large images
COLOUR_DEVIATION = 0.15
FILTER_RADIUS = 4  # in cells, of which the filter takes every second one
LOGIT_SCALE = 6.0  # from a regression on one-hot targets to logits, roughly


def follow_edges(maps: Tensor, image: Tensor) -> Tensor:
    """Two passes of a joint bilateral filter: each cell takes the mean of those near it that have its colour."""
    image = F.interpolate(image, maps.shape[-2:], mode="bilinear", antialias=True)
    height, width = maps.shape[-2:]

    def neighbours(x: Tensor) -> list[Tensor]:
        padded = F.pad(x, [FILTER_RADIUS] * 4, mode="replicate")
        offsets = range(0, 2 * FILTER_RADIUS + 1, 2)
        return [padded[..., top : top + height, left : left + width] for top in offsets for left in offsets]

    distances = torch.cat([(other - image).square().mean(1, keepdim=True) for other in neighbours(image)], 1)
    weights = (distances * (-0.5 / COLOUR_DEVIATION**2)).softmax(1).split(1, 1)
    for _ in range(2):
        others = neighbours(maps.contiguous())
        maps = torch.zeros_like(maps, memory_format=torch.contiguous_format)
        for weight, other in zip(weights, others, strict=True):
            maps.addcmul_(weight, other)
    return maps


def _layer(inputs: int, outputs: int, halve: bool = False) -> nn.Sequential:
    kernel = 4 if halve else 3
    stride = 2 if halve else 1
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, padding=1), nn.LeakyReLU(0.1, inplace=True))


class Refiner(nn.Module):
    """Adds a correction, at first zero, to `channels` maps. It has no norm layer, so bands join without a seam.

    Args:
        channels: Of the maps.
        logits: Whether they are scores for classes, rather than values in [0, 1].
        bands: Of the images.
    """

    mean: Tensor
    deviation: Tensor
    trust: Tensor  # how much of the correction is applied
    ties: Tensor  # [channels, channels], which averages the channels that it must treat alike

    def __init__(self, channels: int, logits: bool, bands: int = 3) -> None:
        super().__init__()
        self.scale = LOGIT_SCALE if logits else 1.0  # a factor on the maps
        self.step = 1.0 if logits else 0.25  # a factor on the correction
        self.guess = nn.Conv2d(channels, 16, 1)
        self.body = nn.ModuleDict(
            {
                "stem": _layer(2 * bands, 16, halve=True),
                "fine": _layer(16, 16),
                "middle": nn.Sequential(_layer(16, 32, halve=True), _layer(32, 32)),
                "deep": nn.Sequential(_layer(32, 48, halve=True), _layer(48, 48), nn.Conv2d(48, 32, 1)),
                "rising": nn.Sequential(_layer(32, 32), nn.Conv2d(32, 16, 1)),
                "last": _layer(16, 16),
            }
        )
        self.correction = nn.Conv2d(16, channels, 1)
        self.gain = nn.Parameter(torch.zeros(()))
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1 and not name.startswith("correction"):
                nn.init.kaiming_normal_(parameter, a=0.5)
            else:
                nn.init.zeros_(parameter)
        self.register_buffer("mean", torch.zeros(bands, 1, 1))
        self.register_buffer("deviation", torch.ones(()))
        self.register_buffer("trust", torch.ones(()))
        self.register_buffer("ties", torch.eye(channels))

    def standardise(self, image: Tensor) -> Tensor:
        return (image - self.mean) / self.deviation

    def forward(self, image: Tensor, maps: Tensor) -> Tensor:
        # Beside the image, it sees how each pixel differs from the mean of those around it.
        contrast = image - resize(F.avg_pool2d(image, 2 * STRIDE), image.shape[-2:])
        pixels = torch.cat([image, 3 * contrast], 1).contiguous(memory_format=torch.channels_last)
        guess_weight = self.guess.weight.flatten(1) @ self.ties
        guess = F.conv2d(3 * maps, guess_weight[..., None, None], self.guess.bias)

        fine = self.body["fine"](self.body["stem"](pixels) + guess)
        middle = self.body["middle"](fine)
        middle = self.body["rising"](middle + resize(self.body["deep"](middle), middle.shape[-2:]))
        last = self.body["last"](fine + resize(middle, fine.shape[-2:]))

        assert self.correction.bias is not None
        weight = self.ties @ self.correction.weight.flatten(1)
        bias = self.correction.bias @ self.ties
        correction = F.conv2d(last, weight[..., None, None], bias).float()
        learned_gain = (3 * self.gain).exp()
        gain = 1 + self.trust * (learned_gain - 1)
        return maps * (self.scale * gain) + correction * (self.step * self.trust)

    def whole(self, image: Tensor, maps: Tensor) -> Tensor:
        """For an image of any size, and maps as the readout gives them."""
        height = image.shape[-2] // 2
        width = image.shape[-1] // 2
        image = self.standardise(image)
        maps = resize(follow_edges(maps, image), (height, width))
        fitting = BAND_CELLS // width
        rows = max(REACH, fitting // STRIDE * STRIDE)  # of a band, as a multiple of the stride
        bands = []
        for top in range(0, height, rows):
            # A band is refined with a margin above and below, which is then cut off.
            start = max(0, top - REACH)
            end = top + rows + REACH
            refined = self(image[..., 2 * start : 2 * end, :], maps[..., start:end, :])
            margin = top - start
            bands.append(refined[..., margin : margin + rows, :])
        return torch.cat(bands, 2)
