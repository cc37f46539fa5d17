"""Which bands a task reads, and which numbers are black and white in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.images import Exposure

BAND_ALPHA = 0.01  # an alpha channel that varies in more of the pixels than this is learned from
MARGIN = 0.25  # a stretched range is this much wider on each side than the support images need
# Images keep their type's own range, and so their colours, if they fill these shares of it: together, and in each band.
FILLED = 1 / 4
FILLED_BY_EACH = 1 / 8
MOST_CLIPPED = 0.2  # the share of an image's pixels that may lie outside the task's range
DARKER = 3.5  # an image that is this many times darker throughout probably has fewer bits
DEPTHS = 8, 10, 12, 14, 16  # the bits that cameras put into 16-bit files


@dataclass(frozen=True)
class Bands:
    dtype: str  # of the support images
    white: float  # the top of their bit depth, or 1 for floats up to 1
    low: list[float]  # for each band, the value that becomes 0
    high: list[float]
    alpha: bool = False  # whether the last band is tagged as opacity, so that an image without it is opaque
    dimmest: list[float] | None = None  # the least of the support images' tones
    usual: list[float] | None = None  # their median
    partial: bool = False  # whether it learned from only the first bands of images that had more

    @classmethod
    def plain(cls, dtype: str = "uint8", white: float = 255, partial: bool = False) -> "Bands":
        """RGB from 0 to `white`."""
        return cls(dtype, white, [0.0] * 3, [white] * 3, partial=partial)

    @classmethod
    def of(cls, exposures: Sequence[Exposure]) -> "Bands":
        widest = max(exposures, key=lambda seen: seen.bands)
        alpha = bool(np.mean([seen.translucent for seen in exposures]) > BAND_ALPHA)
        count = max(seen.bands + (alpha and seen.translucent > 0) for seen in exposures)
        for seen in exposures:
            if seen.bands != widest.bands and not (alpha and seen.bands + 1 == count):
                raise UserError(
                    f"{widest.name} has {widest.bands} bands and {seen.name} has {seen.bands}, where grey counts as "
                    "RGB. Give all images the same bands."
                )
        deepest = max(exposures, key=lambda seen: (seen.dtype != "uint8", seen.top))
        own = [seen for seen in exposures if seen.dtype == deepest.dtype]
        tones = np.array([seen.tones for seen in own])
        white, low, high = _levels(own, count, stretch=len(own) == len(exposures))
        return cls(deepest.dtype, white, low, high, alpha, tones.min(0).tolist(), np.median(tones, 0).tolist())

    @property
    def count(self) -> int:
        return len(self.low)

    def describe(self) -> str:
        """Empty for ordinary 8-bit images."""
        if (self.dtype, self.count) == ("uint8", 3):
            return ""
        bands = "" if self.count == 3 else f"{self.count} bands{', the last of them alpha,' if self.alpha else ''} of "
        return f" Images: {bands}{self.dtype}, read from {min(self.low):.6g} to {max(self.high):.6g}."

    def factor(self, seen: Exposure) -> float:
        """From the numbers of an image of any type to those of the support images."""
        if seen.dtype == self.dtype:
            return 1.0
        if seen.dtype == "uint8" or white_of(seen.dtype, seen.top) == 1:
            return self.white / white_of(seen.dtype, seen.top)
        if self.dtype != "uint8" and self.misfit(seen, 1.0) is None:  # the same numbers in another type
            return 1.0
        whites = [2**bits - 1 for bits in DEPTHS if seen.top < 2**bits] or [white_of(seen.dtype, seen.top)]
        factors = [self.white / white for white in whites]
        if self.usual is None:
            return factors[0]
        # Of the depths that can hold it, the one at which it is about as bright as the support images.
        usual = np.array(self.usual)
        telling = (usual > 0) & (seen.tones > 0)
        return min(factors, key=lambda factor: abs(np.log(factor * seen.tones[telling] / usual[telling]).sum()))

    def misfit(self, seen: Exposure, factor: float) -> str | None:
        """Why an image cannot be read with this factor, if it cannot."""
        bands = min(seen.bands, self.count)
        sample = seen.sample[:, :bands] * factor
        low = np.array(self.low[:bands])
        high = np.array(self.high[:bands])
        if not np.ptp(sample):  # blank, in any depth
            return None
        if (sample > high).mean() > MOST_CLIPPED:
            return f"is brighter than this task's white, {high.max():.6g}"
        below = (sample < low - 0.1 * (high - low)) & (sample != 0)  # zeros may be a border
        if below.mean() > MOST_CLIPPED:
            return f"is darker than this task's black, {low.min():.6g}"
        if self.dimmest is None or self.dimmest[0] < 0 or self.dimmest[1] <= 0:  # no brightness to compare with
            return None
        # An empty field of view is dark too, but its shadows are no darker than those of a full one.
        if (DARKER * factor * seen.tones <= self.dimmest).all():
            return f"is far darker than any support image, reaching {seen.top * factor:.6g} of {high.max():.6g}"
        return None


def white_of(dtype: str, top: float) -> float:
    """Cameras put 10 to 14 bits into 16-bit files, which would otherwise look black."""
    if dtype == "float32" and top <= 1:
        return 1.0
    return float(2 ** max(8, math.ceil(max(top, 0)).bit_length()) - 1)


def _levels(exposures: Sequence[Exposure], count: int, stretch: bool) -> tuple[float, list[float], list[float]]:
    """White, and each band's low and high."""
    dtype = exposures[0].dtype
    if dtype == "uint8":
        return 255.0, [0.0] * count, [255.0] * count
    complete = [seen for seen in exposures if len(seen.lows) >= count] or exposures
    lows = np.resize(np.min([seen.lows[:count] for seen in complete], 0), count)
    highs = np.resize(np.max([seen.highs[:count] for seen in complete], 0), count)
    white = white_of(dtype, highs.max())
    spans = highs - lows
    filled = highs.max() - lows.min() >= FILLED * white and spans.min() >= FILLED_BY_EACH * white
    if lows.min() >= 0 and (filled or not stretch):
        return white, [0.0] * count, [white] * count
    # A band that is flat but for a few pixels gets a range in which those still stand out.
    spans = np.where(spans > 0, spans, white / 255)
    stretched_lows = np.where(lows >= 0, (lows - MARGIN * spans).clip(min=0), lows - MARGIN * spans)
    return white, stretched_lows.tolist(), (highs + MARGIN * spans).tolist()
