"""Each object's place, size, shape and brightness.

The figures are those of scikit-image's `regionprops`, but for all objects at once, which is many times as fast.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.images import shown
from unidense_pl.labels.objects import Objects, at_edge
from unidense_pl.labels.rasters.raster import Array, Raster
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.measurements import Ruler


def object_columns(objects: Objects, encoding: ObjectEncoding, scene: Scene) -> dict[str, Sequence[object]]:
    ids = objects.ids
    count = len(objects.classes) - 1
    ruler = Ruler.of(scene.raster)
    rows, columns = ids.nonzero()
    owners = ids[rows, columns] - 1
    pixels = np.bincount(owners, minlength=count)

    def mean(values: Array) -> Array:
        return np.bincount(owners, values, minlength=count) / pixels

    x = mean(columns + 0.5)
    y = mean(rows + 0.5)
    right = (columns + 0.5 - x[owners]) * ruler.across
    down = (rows + 0.5 - y[owners]) * ruler.down
    length, width = _axes(mean(right**2), mean(down**2), mean(right * down))
    roundness = np.divide(width, length, out=np.ones(count), where=length > 0)
    map_x, map_y = _on_map(scene.raster, x, y)
    means = [mean(plane[rows, columns]).tolist() for plane in _planes(scene)]
    means += [[None] * count] * (scene.bands.count - len(means))
    return {
        "id": range(1, count + 1),
        "class": [encoding.object_classes[number - 1] for number in objects.classes[1:]],
        "x": x.tolist(),
        "y": y.tolist(),
        "map x": map_x,
        "map y": map_y,
        "unit": [ruler.unit] * count,
        "area": (pixels * ruler.area(1)).tolist(),
        "perimeter": (_perimeters(ids, count) * ruler.area(1) ** 0.5).tolist(),
        "length": length.tolist(),
        "width": width.tolist(),
        "eccentricity": np.sqrt(1 - roundness**2).tolist(),
        "at edge": np.isin(np.arange(1, count + 1), at_edge(ids)).astype(int).tolist(),
        **{f"mean of band {number}": own for number, own in enumerate(means, 1)},
    }


def _axes(across: Array, down: Array, joint: Array) -> tuple[Array, Array]:
    """Of the ellipse with these variances and this covariance."""
    middle = (across + down) / 2
    spread = np.hypot((across - down) / 2, joint)
    return 4 * np.sqrt(middle + spread), 4 * np.sqrt((middle - spread).clip(min=0))


def _perimeters(ids: Array, count: int) -> Array:
    """By Crofton's formula, from how often lines in four directions cross each outline."""
    padded = np.pad(ids, 1)
    straight = (padded[1:], padded[:-1]), (padded[:, 1:], padded[:, :-1])
    slanted = (padded[1:, 1:], padded[:-1, :-1]), (padded[1:, :-1], padded[:-1, 1:])
    crossings = np.zeros(count + 1)
    for pairs, spacing in ((straight, 1), (slanted, 0.5**0.5)):
        for one, other in pairs:
            differ = one != other
            crossings += spacing * np.bincount(np.concatenate([one[differ], other[differ]]), minlength=count + 1)
    return math.pi / 8 * crossings[1:]


def _on_map(raster: Raster, x: Array, y: Array) -> list[Sequence[object]]:
    """As decimals, which keep the digits that degrees need."""
    if raster.place is None or raster.place.transform is None:
        return [[None] * len(x)] * 2
    return [[Decimal(f"{value:.11g}") for value in axis] for axis in raster.place.transform @ (x, y)]


def _planes(scene: Scene) -> list[Array]:
    """The task's bands, in the file's own numbers."""
    planes = list(shown(scene.raster).transpose(2, 0, 1))
    if len(planes) == 1:
        planes *= 3
    if scene.raster.alpha:
        planes.append(scene.raster.array[..., -1])
    return planes[: scene.bands.count]
