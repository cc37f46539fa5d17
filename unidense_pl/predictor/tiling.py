"""Covering an image with overlapping tiles, and blending their outputs without seams in bounded memory."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from unidense_pl.labels.rasters.raster import Size, Window
from unidense_pl.models.backbone import resize

OVERLAP = 0.25  # at least, as a share of a tile's side
PART_VALUES = 2**23  # pixels times channels in one blended part
KEPT_VALUES = 2**27  # in the outputs of the tiles that are held at a time
STRIPE_STEP = 256  # stripes start at multiples of it, as a GeoTIFF's blocks do


def spans(length: int, tile: int, overlap: float = OVERLAP) -> list[range]:
    """Evenly spaced, from one end to the other. A tile that is longer than the image reaches past its end."""
    if length <= tile:
        return [range(tile)]
    count = math.ceil((length - tile) / (tile * (1 - overlap))) + 1
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    return [range(start, start + tile) for start in starts]


def window_of(rows: range, columns: range) -> Window:
    return slice(rows.start, rows.stop), slice(columns.start, columns.stop)


def covering_windows(size: Size, view: Size) -> list[Window]:
    """As few as cover an image of that size, row by row."""
    down, across = (spans(side, tile, 0) for side, tile in zip(size, view, strict=True))
    return [window_of(rows, columns) for rows in down for columns in across]


class Axis:
    """The tiles along one side of an image, and their shares of each pixel along that side of the result."""

    def __init__(self, length: int, tile: int, result: int) -> None:
        self.length = result
        self.sources = spans(length, tile)
        zoom = result / length
        self.targets = [range(math.floor(s.start * zoom), math.ceil(round(s.stop * zoom, 6))) for s in self.sources]
        ramps = [_ramp(len(target)) for target in self.targets]
        total = torch.zeros(self.targets[-1].stop)
        for target, ramp in zip(self.targets, ramps, strict=True):
            total[target.start : target.stop] += ramp
        self.shares = [ramp / total[t.start : t.stop] for t, ramp in zip(self.targets, ramps, strict=True)]

    def touching(self, part: range) -> list[tuple[int, slice, slice]]:
        """Each tile that reaches into `part`, with where they meet in the tile and in the part."""
        meetings = []
        for number, target in enumerate(self.targets):
            start = max(part.start, target.start)
            stop = min(part.stop, target.stop)
            if start < stop:
                in_tile = slice(start - target.start, stop - target.start)
                meetings.append((number, in_tile, slice(start - part.start, stop - part.start)))
        return meetings

    def parts(self, most: int) -> list[range]:
        return [range(start, min(start + most, self.length)) for start in range(0, self.length, most)]


def _ramp(length: int) -> Tensor:
    """Low towards a tile's edges, where it sees least of the surroundings."""
    middles = torch.arange(length) + 0.5
    inward = torch.minimum(middles, length - middles) / (OVERLAP * length)
    return inward.clamp(max=1).square()


def blend(
    down: Axis, across: Axis, output_of: Callable[[Window], Tensor], channels: int, cells: int
) -> Iterator[tuple[Window, Tensor]]:
    """The result in parts of [channels, rows, columns]: stripe by stripe from the left, each from the top.

    `output_of` gives a tile's [1, channels, height, width], in about `cells` cells. A stripe is as wide as memory
    allows, and only the tiles on its border are computed twice.
    """
    tiles_across = max(4, KEPT_VALUES // (3 * channels * cells))  # up to three rows of tiles are held
    width = math.ceil(tiles_across * (1 - OVERLAP) * len(across.targets[0]) / STRIPE_STEP) * STRIPE_STEP
    single = len(down.sources) == len(across.sources) == 1
    for columns in across.parts(width):
        beside = across.touching(columns)
        most_rows = min(PART_VALUES // (channels * len(columns)), len(down.targets[0]) // (1 if single else 2))
        outputs: dict[tuple[int, int], Tensor] = {}
        for rows in down.parts(max(1, most_rows)):
            above = down.touching(rows)
            outputs = {tile: output for tile, output in outputs.items() if tile[0] >= above[0][0]}
            total = None
            for (row, tile_rows, part_rows), (column, tile_columns, part_columns) in product(above, beside):
                if (row, column) not in outputs:
                    outputs[row, column] = output_of(window_of(down.sources[row], across.sources[column]))
                size = len(down.targets[row]), len(across.targets[column])
                maps = _enlarged_rows(outputs[row, column], size, tile_rows)[0, :, :, tile_columns]
                if single:
                    total = maps
                    continue
                if total is None:
                    total = maps.new_zeros(channels, len(rows), len(columns))
                shares = down.shares[row][tile_rows].outer(across.shares[column][tile_columns])
                total[:, part_rows, part_columns].addcmul_(maps, shares.to(maps.device))
            assert total is not None
            yield window_of(rows, columns), total


def _enlarged_rows(maps: Tensor, size: Size, rows: slice) -> Tensor:
    """Those rows of what a bilinear resize to `size` would give."""
    if rows == slice(0, size[0]):
        return resize(maps.contiguous(), size)
    last = maps.shape[2] - 1
    middles = torch.arange(rows.start, rows.stop, device=maps.device) + 0.5
    places = (middles * (maps.shape[2] / size[0]) - 0.5).clamp(0, last)
    upper = places.long()
    lower = (upper + 1).clamp(max=last)
    lines = torch.lerp(maps[:, :, upper], maps[:, :, lower], (places - upper)[:, None])
    return resize(lines.contiguous(), (len(places), size[1]))
