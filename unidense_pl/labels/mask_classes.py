"""Which values in a set of masks were drawn, and which are the work of smoothing, JPEG or a slip of the pen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unidense_pl.labels.images import Array

Code = tuple[float, ...]  # one number, or a colour's three
Counts = Counter[tuple[int, ...]]
SMALL_IDS = 128  # grey masks that stay below this, but for one marker, hold ids, which no editor has blended
STRAY_SHARE = 1e-3  # an id that is rarer than this, and comes in single pixels, is a slip
NOISE, ROUNDING = 48, 8  # how far JPEG and resampling push a value at an edge, and inside an area
MOST_MIXED = 64  # among more classes, almost any value is a mixture of two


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
        if palette is not None or (grey and not lossy and sum(code[0] >= SMALL_IDS for code in codes) <= 1):
            few = STRAY_SHARE * self.counts.total()
            codes = [code for code in codes if code not in blends]
            meant = [code for code in codes if self.joined[code] > 0.2 * self.counts[code] or self.counts[code] > few]
            return meant if len(meant) > 1 else codes  # otherwise the specks are what was marked

        joined = [code for code in codes if self.joined[code] > 0.7 * self.counts[code]]
        found = [code for code in joined if code not in blends]
        if lossy or len(codes) - len(joined) > 4 + len(joined):  # smoothed, so only areas can be trusted
            found = []
            for code in filter(self._fills_areas, joined):
                if not found or _gap(code, found) >= (NOISE if lossy else ROUNDING):
                    found.append(code)
        if lossy and not found:
            found = codes[:1]

        # Lines and dots are classes too where no mixture of other classes gives their value.
        thin = [code for code in codes if self.counts[code] >= 20 and code not in found][:1000]
        while thin and 0 < len(found) <= MOST_MIXED:
            gaps = {code: _gap(code, found, mixtures=True) for code in thin}
            farthest = max(gaps.values())
            if farthest < (NOISE if grey else 2 * NOISE):
                break
            found.append(next(code for code in thin if gaps[code] > 0.8 * farthest))
        return found

    def pixels_of(self, classes: list[tuple[int, ...]], lossy: bool) -> list[int]:
        if not lossy or not classes:
            return [self.counts[code] for code in classes]
        codes = np.array(list(self.counts), np.int16)
        counts = np.array(list(self.counts.values()))
        gaps = np.stack([abs(codes - code).max(1).astype(np.int16) for code in classes])
        return np.bincount(gaps.argmin(0), counts * (gaps.min(0) < NOISE), len(classes)).astype(int).tolist()

    def _fills_areas(self, code: tuple[int, ...]) -> bool:
        return self.solid[code] > 0.1 * self.counts[code]

    def _blends(self, codes: list[tuple[int, ...]], palette: Array | None) -> set[tuple[int, ...]]:
        """Hairlines in a mixture of two areas' values. One such value alone may be an outline that was drawn."""
        looks = {code: code if palette is None else tuple(palette[code[0]].tolist()) for code in codes[:1000]}
        areas = [look for code, look in looks.items() if self._fills_areas(code)]
        if not 2 <= len(areas) <= MOST_MIXED or any(
            _gap(a, areas[:n]) < 2 * ROUNDING for n, a in enumerate(areas) if n
        ):
            return set()
        hairlines = (code for code in looks if self.thick[code] < 0.5 * self.counts[code])
        blends = {code for code in hairlines if _gap(looks[code], areas, mixtures=True) < ROUNDING}
        return blends if len(blends) > 1 else set()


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
        values, inverse, _ = distinct(pixels)
        padded = np.pad(inverse, 1, constant_values=-1)
        height, width = inverse.shape
        alike = np.sum([padded[y : y + height, x : x + width] == inverse for y in range(3) for x in range(3)], 0)
        tallies = (census.counts, 1), (census.joined, 3), (census.thick, 5), (census.solid, 9)
        known = np.flatnonzero(known_pixels(values[None], ignore)[0])
        codes = list(map(tuple, values[known].astype(int).tolist()))
        for tally, least in tallies:
            counts = np.bincount(inverse[alike >= least], minlength=len(values))[known]
            tally.update(dict(zip(codes, counts.tolist(), strict=True)))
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
