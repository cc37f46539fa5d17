"""What a prediction comes to in numbers: areas, counts and statistics, in physical units where the image has them."""

import math
from typing import NamedTuple

import numpy as np

from unidense_pl.labels.encodings import ClassEncoding, Encoding, ObjectEncoding
from unidense_pl.labels.objects import Objects
from unidense_pl.labels.rasters.raster import Array, Raster

Row = dict[str, object]
MERCATORS = 3857, 3395  # EPSG codes
EARTH_RADIUS = 6_378_137
UNITS = ("um", 1e-6, 1e-4), ("mm", 1e-3, 1e-2), ("m", 1.0, math.inf)  # each in metres, and for pixels up to what size


class Ruler(NamedTuple):
    unit: str  # of lengths; areas are in its square
    down: float
    across: float

    @classmethod
    def of(cls, raster: Raster) -> "Ruler":
        if raster.pixel_size is None:
            return cls("pixel", 1, 1)
        down, across = (side * _true_scale(raster) for side in raster.pixel_size)
        unit, metres = next((unit, metres) for unit, metres, most in UNITS if down < most)
        return cls(unit, down / metres, across / metres)

    def area(self, pixels: int) -> float:
        return pixels * self.down * self.across


def _true_scale(raster: Raster) -> float:
    """Mercator's metres are longer than the ground's, by more with the distance from the equator."""
    place = raster.place
    if place is None or not place.crs or not place.transform or place.crs.to_epsg() not in MERCATORS:
        return 1.0
    _, north = place.transform @ (raster.size[1] / 2, raster.size[0] / 2)
    return 1 / math.cosh(north / EARTH_RADIUS)


class Totals:
    """Over the parts of one image, without its pixels that have no data."""

    def __init__(self, encoding: Encoding, raster: Raster) -> None:
        self.encoding = encoding
        self.ruler = Ruler.of(raster)
        channels = encoding.task.channels
        self.pixels = 0
        self.class_pixels = np.zeros(channels, np.int64)
        self.sums = np.zeros((2, channels))  # of the values above the labels' lowest, and of their squares
        self.lowest = np.full(channels, np.inf)
        self.highest = np.full(channels, -np.inf)

    def add(self, decided: Array, holes: Array | None) -> None:
        values = decided.reshape(-1, decided.shape[2]) if holes is None else decided[~holes]
        self.pixels += len(values)
        if isinstance(self.encoding, ClassEncoding):
            self.class_pixels += np.bincount(values[:, 0], minlength=len(self.class_pixels))
        elif len(values):
            above = values - np.array(self.encoding.low)
            self.sums += above.sum(0), np.einsum("pc,pc->c", above, above)
            self.lowest = np.minimum(self.lowest, values.min(0))
            self.highest = np.maximum(self.highest, values.max(0))

    def row(self, objects: Objects | None) -> Row:
        if not isinstance(self.encoding, ClassEncoding):
            return self._statistics(np.array(self.encoding.low))
        row: Row = {"unit": self.ruler.unit}
        if objects is None:
            for name, pixels in zip(self.encoding.distinct_names, self.class_pixels.tolist(), strict=True):
                row |= self._cover(f" of {name}", pixels)
            return row
        assert isinstance(self.encoding, ObjectEncoding)
        areas = np.bincount(objects.ids.ravel())
        row |= {"objects": len(areas) - 1, **self._cover("", int(areas[1:].sum()))}
        for number, name in enumerate(self.encoding.object_classes if self.encoding.rim > 2 else (), 1):
            own = areas[objects.classes == number]
            row |= {f"objects of {name}": len(own), **self._cover(f" of {name}", int(own.sum()))}
        return row

    def _cover(self, of: str, pixels: int) -> Row:
        return {f"area{of}": self.ruler.area(pixels), f"share{of}": pixels / self.pixels if self.pixels else None}

    def _statistics(self, low: Array) -> Row:
        mean, mean_square = self.sums / max(1, self.pixels)
        deviation = (mean_square - mean**2).clip(min=0) ** 0.5
        figures = {"mean": low + mean, "deviation": deviation, "least": self.lowest, "most": self.highest}
        return {
            name if len(low) == 1 else f"{name} of channel {channel}": float(values[channel]) if self.pixels else None
            for channel in range(len(low))
            for name, values in figures.items()
        }
