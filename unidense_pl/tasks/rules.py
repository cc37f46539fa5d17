"""Rules by which a task's labels follow from the numbers in a stored file.

Each takes floats of [B, channels, H, W]. A rule is plain data, so that a benchmark can be recorded as JSON.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unidense_pl.hardware import numbers_beside

LEVELS = 65536  # of a 16-bit file


@dataclass(frozen=True)
class Rule:
    """The file holds the labels themselves."""

    def labels(self, stored: Tensor) -> Tensor:
        """What the network learns."""
        return stored

    def truth(self, stored: Tensor) -> Tensor:
        """What a prediction is scored against."""
        return self.labels(stored)

    def in_units(self, prediction: Tensor) -> Tensor:
        """A prediction of `labels`, as one of `truth`."""
        return prediction


@dataclass(frozen=True)
class BinaryMaps(Rule):
    """A map for each of these class ids."""

    ids: tuple[int, ...]

    def labels(self, stored: Tensor) -> Tensor:
        maps = stored.new_empty(len(stored), len(self.ids), *stored.shape[-2:])
        return torch.eq(stored, _per_channel(self.ids, stored), out=maps)


@dataclass(frozen=True)
class Range(Rule):
    """Each channel's range maps to [0, 1], evenly or by its logarithm. Scores are in the file's own unit."""

    lows: tuple[float, ...]
    highs: tuple[float, ...]
    logarithmic: bool = False

    def labels(self, stored: Tensor) -> Tensor:
        if self.logarithmic:
            stored = stored.maximum(_per_channel(self.lows, stored)).log()
        start, span = self._start_and_span(stored)
        return (stored - start) / torch.where(span == 0, 1, span)

    def truth(self, stored: Tensor) -> Tensor:
        return stored

    def in_units(self, prediction: Tensor) -> Tensor:
        start, span = self._start_and_span(prediction)
        values = prediction * span + start
        return values.exp() if self.logarithmic else values

    def _start_and_span(self, like: Tensor) -> tuple[Tensor, Tensor]:
        scale = math.log if self.logarithmic else float
        starts = [scale(low) for low in self.lows]
        spans = [scale(high) - start for high, start in zip(self.highs, starts, strict=True)]
        return _per_channel(starts, like), _per_channel(spans, like)


@dataclass(frozen=True)
class Bytes(Rule):
    """The first channels of an 8-bit file."""

    channels: int

    def labels(self, stored: Tensor) -> Tensor:
        return stored[:, : self.channels] / 255


@dataclass(frozen=True)
class Ramps(Rule):
    """A channel for each limit, which rises from 0 to 1 until a 16-bit file reaches that share of its range."""

    limits: tuple[float, ...]

    def labels(self, stored: Tensor) -> Tensor:
        return _ramps(stored / LEVELS, [0.0] * len(self.limits), self.limits)


@dataclass(frozen=True)
class LogRamps(Rule):
    """A channel for each two neighbouring knots, which rises from 0 to 1 as a 16-bit file's logarithm passes them."""

    knots: tuple[float, ...]

    def labels(self, stored: Tensor) -> Tensor:
        return _ramps(stored.log1p() / math.log(LEVELS), self.knots[:-1], self.knots[1:])


@dataclass(frozen=True)
class TextureEdges(Rule):
    """An image's Sobel magnitude at three blurs, which is 1 from `saturation` times its maximum on."""

    saturation: float

    def labels(self, stored: Tensor) -> Tensor:
        grey = stored.sum(1, keepdim=True)
        grey = grey - grey[..., :1, :1]  # a flat image then has no edges, instead of magnified rounding errors
        blurred = []
        for radius, sigma in ((1, 1), (5, 2), (9, 3)):
            gaussian = [math.exp(-(x**2) / (2 * sigma**2)) for x in range(-radius, radius + 1)]
            blurred.append(_filter(_filter(grey, gaussian, 2), gaussian, 3))
        scales = torch.cat(blurred, 1)
        across = _filter(_filter(scales, [-1, 0, 1], 3), [1, 2, 1], 2)
        down = _filter(_filter(scales, [-1, 0, 1], 2), [1, 2, 1], 3)
        magnitude = across.square_().addcmul_(down, down).sqrt_()
        strongest = magnitude.amax((2, 3), keepdim=True).clamp_min(1e-6)
        return magnitude.div_(self.saturation * strongest).clamp_(0, 1)


def _per_channel(numbers: Sequence[float], like: Tensor) -> Tensor:
    return numbers_beside(like, numbers)[:, None, None]


def _ramps(x: Tensor, lows: Sequence[float], highs: Sequence[float]) -> Tensor:
    low, high = _per_channel(lows, x), _per_channel(highs, x)
    return (x - low).div_(high - low).clamp_(0, 1)


def _filter(x: Tensor, taps: list[float], dim: int) -> Tensor:
    """Correlate along one axis, after padding each side with its outermost pixels in their own order."""
    pad = len(taps) // 2
    size = x.shape[dim]
    x = torch.cat([x.narrow(dim, 0, pad), x, x.narrow(dim, size - pad, pad)], dim)
    total = x.narrow(dim, 0, size) * taps[0]
    for start, tap in enumerate(taps[1:], 1):  # not a convolution, which autocast or TF32 would round
        total.add_(x.narrow(dim, start, size), alpha=tap)
    return total
