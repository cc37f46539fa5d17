"""Which values in a set of masks were drawn, and which are the work of smoothing, JPEG or a slip of the pen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unidense_pl.labels.rasters.raster import Array

Code = tuple[float, ...]  # one number, or a colour's three
Counts = Counter[tuple[int, ...]]
HUGE = 1e30  # beyond it, a value is the end of its type's range, which programs write for "no data"
SMALL_IDS = 128  # grey masks that stay below this, but for one marker, hold ids, which no editor has blended
STRAY_SHARE = 1e-3  # an id that is rarer than this, and comes in single pixels, is a slip
NOISE = 48  # how far JPEG and resampling push a value at an edge
ROUNDING = 8  # how far they push one inside an area
MOST_MIXED = 64  # among more classes, almost any value is a mixture of two
MOST_EXAMINED = 1000  # only the commonest values are compared with mixtures
LEAST_THIN_PIXELS = 20  # for a class that comes only in lines and dots


@dataclass
class Census:
    counts: Counts = field(default_factory=Counter)
    joined: Counts = field(default_factory=Counter)  # pixels with two or more like neighbours: on a line or in an area
    thick: Counts = field(default_factory=Counter)  # with four or more: on a line that is two pixels wide
    solid: Counts = field(default_factory=Counter)  # with all eight

    def drawn(self, lossy: bool, palette: Array | None) -> list[tuple[int, ...]]:
        """The classes of masks."""
        codes = [code for code, _ in self.counts.most_common()]
        grey = len(codes[0]) == 1
        blends = set() if lossy else self._blends(codes, palette)
        large_values = sum(code[0] >= SMALL_IDS for code in codes)
        holds_ids = grey and not lossy and large_values <= 1
        if palette is not None or holds_ids:
            return self._without_slips([code for code in codes if code not in blends])

        joined = [code for code in codes if self.joined[code] > 0.7 * self.counts[code]]
        found = [code for code in joined if code not in blends]
        scattered = len(codes) - len(joined)
        smoothed = scattered > 4 + len(joined)
        if lossy or smoothed:  # then only areas can be trusted
            least_gap = NOISE if lossy else ROUNDING
            found = []
            for code in filter(self._fills_areas, joined):
                if not found or _gap(code, found) >= least_gap:
                    found.append(code)
        if lossy and not found:
            found = codes[:1]

        # Lines and dots are classes too where no mixture of other classes gives their value.
        thin = [code for code in codes if self.counts[code] >= LEAST_THIN_PIXELS and code not in found][:MOST_EXAMINED]
        while thin and 0 < len(found) <= MOST_MIXED:
            gaps = {code: _gap(code, found, mixtures=True) for code in thin}
            farthest = max(gaps.values())
            if farthest < (NOISE if grey else 2 * NOISE):
                break
            commonest_far = next(code for code in thin if gaps[code] > 0.8 * farthest)
            found.append(commonest_far)
        return found

    def pixels_of(self, classes: list[tuple[int, ...]], lossy: bool) -> list[int]:
        if not lossy or not classes:
            return [self.counts[code] for code in classes]
        codes = np.array(list(self.counts), np.int16)
        counts = np.array(list(self.counts.values()))
        gaps = np.stack([abs(codes - code).max(1).astype(np.int16) for code in classes])
        # Each value counts for its nearest class, if noise could have moved it that far.
        nearest = gaps.argmin(0)
        near_enough = gaps.min(0) < NOISE
        totals = np.bincount(nearest, weights=counts * near_enough, minlength=len(classes))
        return totals.astype(int).tolist()

    def _without_slips(self, codes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        few = STRAY_SHARE * self.counts.total()
        meant = [code for code in codes if self.joined[code] > 0.2 * self.counts[code] or self.counts[code] > few]
        return meant if len(meant) > 1 else codes  # with only a background left, the specks are what was marked

    def _fills_areas(self, code: tuple[int, ...]) -> bool:
        return self.solid[code] > 0.1 * self.counts[code]

    def _blends(self, codes: list[tuple[int, ...]], palette: Array | None) -> set[tuple[int, ...]]:
        """Hairlines in a mixture of two areas' values. One such value alone may be an outline that was drawn."""
        looks = {code: code if palette is None else tuple(palette[code[0]].tolist()) for code in codes[:MOST_EXAMINED]}
        areas = [look for code, look in looks.items() if self._fills_areas(code)]
        if not 2 <= len(areas) <= MOST_MIXED:
            return set()
        some_look_alike = any(_gap(areas[n], areas[:n]) < 2 * ROUNDING for n in range(1, len(areas)))
        if some_look_alike:
            return set()
        hairlines = (code for code in looks if self.thick[code] < 0.5 * self.counts[code])
        blends = {code for code in hairlines if _gap(looks[code], areas, mixtures=True) < ROUNDING}
        return blends if len(blends) > 1 else set()


def _gap(code: tuple[int, ...], others: list[tuple[int, ...]], mixtures: bool = False) -> float:
    """The distance to the nearest of `others`, or to the nearest mixture of two of them."""
    ends = np.subtract(others, code, dtype=float)
    if mixtures:
        # On the line between each two of them, the point that is nearest to `code`.
        along = ends[:, None] - ends
        share = -(ends * along).sum(-1) / (along**2).sum(-1).clip(min=1)
        ends = ends + share.clip(0, 1)[..., None] * along
    return float(np.abs(ends).max(-1).min())


def take_census(maps: list[Array], ignore: Sequence[Code]) -> Census:
    census = Census()
    for pixels in maps:
        values, inverse, _ = distinct(pixels)
        padded = np.pad(inverse, 1, constant_values=-1)
        height, width = inverse.shape
        # How many of the 3 x 3 pixels around each have its value. It is one of them itself.
        alike = np.sum([padded[y : y + height, x : x + width] == inverse for y in range(3) for x in range(3)], 0)
        known = np.flatnonzero(known_pixels(values[None], ignore)[0])
        codes = list(map(tuple, values[known].astype(int).tolist()))
        tallies = (census.counts, 1), (census.joined, 3), (census.thick, 5), (census.solid, 9)
        for tally, least in tallies:
            counts = np.bincount(inverse[alike >= least], minlength=len(values))[known]
            tally.update(dict(zip(codes, counts.tolist(), strict=True)))
    return census


def known_pixels(pixels: Array, ignore: Sequence[Code]) -> Array:
    floats = pixels.dtype.kind == "f"
    known: Any = (abs(pixels) < np.float32(HUGE)).all(2) if floats else np.ones(pixels.shape[:2], bool)
    # For floats, a code is rounded as the file's values were. Integers may be too narrow to hold it.
    for code in ignore:
        with np.errstate(over="ignore"):
            known &= (pixels != np.array(code, pixels.dtype if floats else None)).any(2)
    return known


def distinct(pixels: Array) -> tuple[Array, Array, Array]:
    """The distinct ids or colours, each pixel's place among them, and their counts."""
    if pixels.shape[2] == 1:
        values, inverse, counts = np.unique(pixels[..., 0], return_inverse=True, return_counts=True)
        return values[:, None], inverse, counts
    # Each colour is packed into one number, a byte for each channel, which sorts much faster than rows do.
    packed, inverse, counts = np.unique(pixels @ np.array([65536, 256, 1]), return_inverse=True, return_counts=True)
    colours = (packed[:, None] >> np.array([16, 8, 0])) & 255
    return colours, inverse, counts
