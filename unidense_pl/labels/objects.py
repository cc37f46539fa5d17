"""Objects, as zones that a network can tell apart: the background, each class's cores, and the rims around the cores.

Objects that touch have two rims between their cores, so they can be parted again. Ids are [height, width], with 0 for
no object.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import measure, segmentation

from unidense_pl.labels.mask_classes import distinct
from unidense_pl.labels.rasters.raster import Array

CORE_DEPTHS = 0.35, 0.15  # a core starts at the first of these shares of its object's depth that leaves it in one piece
SPECK = 0.1  # a predicted core or object is dropped if it has under this share of the typical one's area
LEAST_IDS = 6  # in some mask, before ids are taken for objects
ONE_PIECE = 0.85  # the share of the ids that must be in one piece then
GAPLESS = 0.8  # and the share of a mask's range of ids that it must use
FIXED_PLACE = 0.25  # an id has a place of its own if it strays by under this share of all ids' variance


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


def objects_of(zones: Array, rim: int) -> Objects:
    """Each core grows through the rim until it meets another. A rim with no core is an object too."""
    foreground = zones > 0
    cores = _without_specks(measure.label(foreground & (zones != rim), connectivity=1))
    ids = segmentation.watershed(np.zeros(zones.shape, np.uint8), cores, mask=foreground)
    coreless = measure.label(foreground & (ids == 0))
    ids = _without_specks(np.where(coreless > 0, coreless + cores.max(), ids))
    return Objects(ids, classes_of(ids, zones, rim))


def _without_specks(ids: Array) -> Array:
    areas = np.bincount(ids.ravel())
    areas[0] = 0
    if not areas.any():
        return ids.astype(np.int32)
    kept = areas >= SPECK * np.median(areas[areas > 0])
    return (kept * kept.cumsum()).astype(np.int32)[ids]


def classes_of(ids: Array, zones: Array, rim: int) -> Array:
    """For each id, the commonest class in its core. An object with no core has the first class."""
    in_core = (ids > 0) & (zones != rim)
    votes = np.zeros((ids.max() + 1, rim), np.int64)
    np.add.at(votes, (ids[in_core], zones[in_core]), 1)
    classes = votes[:, 1:].argmax(1) + 1
    classes[0] = 0
    return classes


class Evidence(NamedTuple):
    """Whether some masks' numbers name objects rather than classes or measurements."""

    separate: bool  # there are many, each in one piece and in no place of its own
    counted: bool  # each mask's run on without gaps
    uneven: bool  # the masks have different numbers of them


def evidence_of_objects(masks: Sequence[Array]) -> Evidence:
    """`masks` hold whole numbers, with 0 for the background and for what is unlabelled."""
    numbers = [np.unique(mask[mask > 0]).astype(np.int64) for mask in masks]
    counts = list(map(len, numbers))
    if max(counts) < LEAST_IDS:
        return Evidence(False, False, False)
    whole = 0
    places = defaultdict(list)
    for mask, own in zip(masks, numbers, strict=True):
        ids = np.where(mask > 0, np.searchsorted(own, mask) + 1, 0)
        pieces = measure.label(ids)
        areas = np.bincount(pieces.ravel())
        owners = np.zeros(len(areas), int)
        owners[pieces] = ids
        whole += int(((np.bincount(owners)[owners] == 1) & (areas > 1))[1:].sum())
        if len(own) and len(areas) < 3 * len(own):
            for number, box in zip(own.tolist(), ndimage.find_objects(ids), strict=True):
                places[number].append([(s.start + s.stop) / 2 / side for s, side in zip(box, mask.shape, strict=True)])
    separate = whole >= ONE_PIECE * sum(counts) and not _keep_their_places(list(places.values()))
    counted = all(len(own) >= GAPLESS * (own[-1] - own[0] + 1) for own in numbers if len(own))
    return Evidence(separate, counted, len(set(counts)) > 1)


def _keep_their_places(places: list[list[list[float]]]) -> bool:
    """As teeth or vertebrae do, whose numbers are classes."""
    repeated = [np.array(own) for own in places if len(own) > 1]
    if not repeated:
        return False
    strays = np.mean([own.var(0, ddof=1).sum() for own in repeated])
    return bool(strays < FIXED_PLACE * np.concatenate(repeated).var(0).sum())
