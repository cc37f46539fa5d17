"""How far predicted values may go beyond the range of the support's labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unidense_pl.labels.encodings import ValueEncoding
from unidense_pl.labels.mask_classes import Code
from unidense_pl.labels.rasters.raster import Array

PILED = 0.005  # with this share of the values exactly at an end, that is a bound, as where a sensor saturates
# Bounds that values often have: as shares, cosines, percentages, bytes and angles.
FLOORS = 0, -1, -90, -100, -180
CEILINGS = 0, 1, 90, 100, 180, 255, 360
APPROACH = 0.9  # the share of the way to a bound or to a marker for holes that values may go


def with_reach(encoding: ValueEncoding, values: Array, ignore: Sequence[Code]) -> ValueEncoding:
    """`values` are [pixels, channels]. Each end that is no bound moves out, by the range's own width at most."""
    low, high = np.array(encoding.low), np.array(encoding.high)
    markers = [value for code in ignore for value in code]
    tops = [] if encoding.dtype == "float32" else [np.iinfo(encoding.dtype).max]
    below = _room(-low, [-wall for wall in (*FLOORS, *markers)], high - low, values == low)
    above = _room(high, [*CEILINGS, *tops, *markers], high - low, values == high)
    if tops:
        below, above = np.floor(below), np.floor(above)
    if encoding.logarithmic:
        low, high, least, most = np.log([low, high, low - below, high + above])
        below, above = low - least, most - high
    span = np.where(high > low, high - low, 1)
    return replace(encoding, reach=[-float((below / span).min()), 1 + float((above / span).min())])


def _room(ends: Array, walls: Sequence[float], spans: Array, at_end: Array) -> Array:
    """For each channel, how far its end may rise."""
    distances = np.subtract.outer(walls, ends)
    nearest = np.where(distances >= 0, distances, np.inf).min(0)
    return np.where(at_end.mean(0) < PILED, np.minimum(APPROACH * nearest, spans), 0)
