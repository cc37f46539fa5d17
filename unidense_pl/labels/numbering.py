"""Whether the numbers in some masks name objects, rather than classes or measurements."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import measure

from unidense_pl.labels.rasters.raster import Array

LEAST_IDS = 6  # in some mask
ONE_PIECE = 0.85  # the least share of the ids that are in one piece
MOSTLY = 0.8  # of a mask's range of ids
FIXED_PLACE = 0.25  # an id has a place of its own if it strays by under this share of all ids' variance
GRADED = 0.5  # ids are steps of a scale if over this share of their outlines meet the next one
LEAST_COUNTS = 3  # different counts of objects, where a few classes with one missing would give two


class Numbering(NamedTuple):
    separate: bool = False  # there are many ids, each in one piece, in no place of its own and no step of a scale
    nearly_gapless: bool = False  # in each mask
    counting: bool = False  # each mask's go from 1 to another end, with no gap at all


def numbering_of(masks: Sequence[Array]) -> Numbering:
    """`masks` hold whole numbers, with 0 for the background and for what is unlabelled."""
    numbered = [(mask, own.astype(np.int64)) for mask in masks if len(own := np.unique(mask[mask > 0]))]
    counts = [len(own) for _, own in numbered]
    if max(counts, default=0) < LEAST_IDS:
        return Numbering()
    ranks = [np.where(mask > 0, np.searchsorted(own, mask) + 1, 0) for mask, own in numbered]
    if sum(map(_count_in_one_piece, ranks)) < ONE_PIECE * sum(counts) or _are_graded(ranks):
        return Numbering()
    numbers = [own for _, own in numbered]
    nearly_gapless = all(len(own) >= MOSTLY * (own[-1] - own[0] + 1) for own in numbers)
    counting = all(own[-1] == len(own) for own in numbers) and len(set(counts)) >= LEAST_COUNTS
    return Numbering(not _keep_their_places(ranks, numbers), nearly_gapless, counting)


def _count_in_one_piece(ids: Array) -> int:
    pieces = measure.label(ids)
    areas = np.bincount(pieces.ravel())
    owners = np.zeros(len(areas), int)
    owners[pieces] = ids
    alone = np.bincount(owners)[owners] == 1
    return int((alone & (areas > 1))[1:].sum())


def _are_graded(ranks: Sequence[Array]) -> bool:
    """As layers are, or a slope's depths."""
    to_the_next = 0
    outline = 0
    for ids in ranks:
        for one, other in ((ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1])):
            to_the_next += int(((abs(one - other) == 1) & (one > 0) & (other > 0)).sum())
            outline += int((one != other).sum())
    return to_the_next > GRADED * outline


def _keep_their_places(ranks: Sequence[Array], numbers: Sequence[Array]) -> bool:
    """As teeth or vertebrae do, whose numbers are classes."""
    places = defaultdict(list)
    for ids, own in zip(ranks, numbers, strict=True):
        for number, box in zip(own.tolist(), ndimage.find_objects(ids), strict=True):
            middle = [(span.start + span.stop) / 2 for span in box]
            places[number].append(np.divide(middle, ids.shape))
    repeated = [np.array(own) for own in places.values() if len(own) > 1]
    if not repeated:
        return False
    strays = np.mean([own.var(0, ddof=1).sum() for own in repeated])
    return bool(strays < FIXED_PLACE * np.concatenate(repeated).var(0).sum())
