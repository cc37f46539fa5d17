"""Objects, as zones that a network can tell apart: the background, each class's cores, and the rims around the cores.

Objects that touch have two rims between their cores, so they can be parted again. Ids are [height, width], with 0 for
no object.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import measure, segmentation

from unidense_pl.labels.mask_classes import distinct
from unidense_pl.labels.rasters.raster import Array

CORE_DEPTHS = 0.35, 0.15  # a core starts at the first of these shares of its object's depth that leaves it in one piece
SPECK = 0.1  # a predicted core or object is dropped under this share of the median area, unless labels are so small


class Objects(NamedTuple):
    ids: Array  # from 1, with no gaps
    classes: Array  # for each id, its class's number from 1; and first a 0


def objects_in_mask(pixels: Array, known: Array) -> Array:
    """Each id or colour but black is an object. Where a few of them fill many areas, each area is one."""
    codes, numbers, _ = distinct(np.where(known[..., None], pixels, 0))
    count = codes.any(1).sum()
    ids = np.where(known & pixels.any(2), numbers + 1, 0)
    pieces = measure.label(ids)
    return pieces if count == 1 or pieces.max() > 2 * count else ids


def zones_of(ids: Array, classes: Array, rim: int) -> Array:
    """`classes` has each pixel's class number, which a core keeps."""
    zones = np.where(ids > 0, rim, classes).astype(np.float32)
    for number, box in enumerate(ndimage.find_objects(ids), 1):
        if box is not None:
            around = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
            core = _core(ids[around] == number)
            zones[around][core] = classes[around][core]
    return zones


def _core(inside: Array) -> Array:
    """An object's cut by the image's edge has no rim."""
    depth = ndimage.distance_transform_edt(inside)
    for share in CORE_DEPTHS:
        core = depth > max(1, share * depth.max())
        if measure.label(core).max() == 1:
            break
    return core if core.any() else inside


def objects_of(zones: Array, rim: int, speck: float = SPECK) -> Objects:
    """Each core grows through the rim until it meets another. A rim with no core is an object too."""
    foreground = zones > 0
    cores = _without_specks(measure.label(foreground & (zones != rim), connectivity=1), speck)
    ids = segmentation.watershed(np.zeros(zones.shape, np.uint8), cores, mask=foreground)
    coreless = measure.label(foreground & (ids == 0), connectivity=1)
    ids = _without_specks(np.where(coreless > 0, coreless + cores.max(), ids), speck)
    return Objects(ids, classes_of(ids, zones, rim))


def _without_specks(ids: Array, speck: float) -> Array:
    areas = np.bincount(ids.ravel())
    areas[0] = 0
    if not areas.any():
        return ids.astype(np.int32)
    kept = (areas > 0) & (areas >= speck * np.median(areas[areas > 0]))
    return (kept * kept.cumsum()).astype(np.int32)[ids]


def classes_of(ids: Array, zones: Array, rim: int) -> Array:
    """For each id, the commonest class in its core. An object with no core has the first class."""
    in_core = (ids > 0) & (zones != rim)
    votes = np.zeros((ids.max() + 1, rim), np.int64)
    np.add.at(votes, (ids[in_core], zones[in_core]), 1)
    classes = votes[:, 1:].argmax(1) + 1
    classes[0] = 0
    return classes


def at_edge(ids: Array) -> Array:
    """The ids that touch the image's edge."""
    return np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))
