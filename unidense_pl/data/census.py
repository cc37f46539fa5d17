"""Which values in a set of masks were drawn, and which are the work of smoothing, JPEG or a slip of the pen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unidense_pl.data.images import Array

Code = tuple[float, ...]  # one number, or a colour's three
Counts = Counter[tuple[int, ...]]
SMALL_IDS = 128  # grey masks that stay below this, but for one marker, hold ids, which no editor has blended
STRAY_SHARE = 1e-3  # an id that is rarer than this, and comes in single pixels, is a slip
NOISE = 48  # how far JPEG and resampling push a value


@dataclass
class Census:
    counts: Counts = field(default_factory=Counter)
    joined: Counts = field(default_factory=Counter)  # pixels with two or more like neighbours: on a line or in an area
    solid: Counts = field(default_factory=Counter)  # pixels whose eight neighbours are all alike

    def drawn(self, lossy: bool) -> list[tuple[int, ...]]:
        """The classes of 8-bit masks."""
        codes = [code for code, _ in self.counts.most_common()]
        grey = len(codes[0]) == 1
        joined = [code for code in codes if self.joined[code] > 0.7 * self.counts[code]]
        if grey and not lossy and sum(code[0] >= SMALL_IDS for code in codes) <= 1:
            few = STRAY_SHARE * self.counts.total()
            meant = [code for code in codes if self.joined[code] > 0.2 * self.counts[code] or self.counts[code] > few]
            return meant if len(meant) > 1 else codes  # otherwise the specks are what was marked
        if not lossy and len(codes) - len(joined) <= 4 + len(joined):
            return joined

        # Smoothed edges: thin runs of one value are blends, unless no mixture of other classes gives that value.
        found: list[tuple[int, ...]] = []
        for code in joined:
            if self.solid[code] > 0.1 * self.counts[code] and not (lossy and found and _gap(code, found) < NOISE):
                found.append(code)
        thin = [code for code in codes if self.counts[code] >= 20 and code not in found][:1000]
        while found and thin:
            gaps = {code: _gap(code, found, mixtures=True) for code in thin}
            farthest = max(gaps.values())
            if farthest < (NOISE if grey else 2 * NOISE):
                break
            found.append(next(code for code in thin if gaps[code] > 0.8 * farthest))
        return found


def _gap(code: tuple[int, ...], others: list[tuple[int, ...]], mixtures: bool = False) -> float:
    """The distance to the nearest of `others`, or to the nearest mixture of two of them."""
    ends = np.subtract(others, code, dtype=float)
    if mixtures:
        along = ends[:, None] - ends
        share = -(ends * along).sum(-1) / (along**2).sum(-1).clip(min=1)
        ends = ends + share.clip(0, 1)[..., None] * along
    return float(np.abs(ends).max(-1).min())


def take_census(maps: list[Array], ignore: Sequence[Code]) -> Census:
    census = Census()
    for pixels in maps:
        values, inverse, totals = distinct(pixels)
        padded, (height, width) = np.pad(inverse, 1, constant_values=-1), inverse.shape
        alike = np.sum([padded[y : y + height, x : x + width] == inverse for y in range(3) for x in range(3)], 0)
        joined, solid = (np.bincount(inverse[alike >= least], minlength=len(values)) for least in (3, 9))
        for index in np.flatnonzero(known_pixels(values[None], ignore)[0]):
            code = tuple(map(int, values[index]))
            for tally, numbers in ((census.counts, totals), (census.joined, joined), (census.solid, solid)):
                tally[code] += int(numbers[index])
    return census


def known_pixels(pixels: Array, ignore: Sequence[Code]) -> Array:
    known: Any = np.isfinite(pixels).all(2)
    for code in ignore:
        known &= (pixels != np.array(code, pixels.dtype if pixels.dtype.kind == "f" else None)).any(2)
    return known


def distinct(pixels: Array) -> tuple[Array, Array, Array]:
    """The distinct ids or colours, each pixel's place among them, and their counts."""
    if pixels.shape[2] == 1:
        values, inverse, counts = np.unique(pixels[..., 0], return_inverse=True, return_counts=True)
        return values[:, None], inverse, counts
    packed, inverse, counts = np.unique(pixels @ np.array([65536, 256, 1]), return_inverse=True, return_counts=True)
    return packed[:, None] >> np.array([16, 8, 0]) & 255, inverse, counts
