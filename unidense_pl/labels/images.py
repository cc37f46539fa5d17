"""An image's bands, holes and brightness, before any task has a say."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.label import palette_table
from unidense_pl.labels.mask_classes import HUGE
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.raster import Array, Picture, Raster

MAX_BANDS = 32
SAMPLE_PIXELS = 2**16
OUTLIERS = 1e-3  # this share of pixels at either end, such as hot ones, has no say in an image's range
TONES = 0.05, 0.5, 0.99  # the quantiles that stand for its shadows, middle and highlights


class Exposure(NamedTuple):
    name: str
    dtype: str  # "float32" for all floats
    bands: int  # without alpha, and 3 for grey
    translucent: float  # the share of pixels whose alpha says more than that there is data
    holed: bool
    sample: Array  # [pixels, bands], without holes
    lows: Array  # for each band
    highs: Array
    tones: Array

    @property
    def top(self) -> float:
        return float(self.highs.max())


def open_image(picture: Picture) -> Raster:
    raster = open_raster(picture)
    channels = raster.pixels.shape[2]
    if channels > MAX_BANDS:
        raise UserError(f"{raster.name} has {channels} bands or planes, and the limit is {MAX_BANDS}.")
    if raster.name != "an array" or channels != 4:
        return raster
    is_rgba = raster.pixels.dtype == np.uint8 or raster.array[..., 3].max() == opaque(raster)
    return replace(raster, alpha=bool(is_rgba))


def band_count(raster: Raster) -> int:
    """Without alpha. Grey counts as RGB."""
    count = raster.pixels.shape[2] - raster.alpha
    return 3 if count == 1 else count


def shown(raster: Raster) -> Array:
    """The bands as a viewer shows them, without alpha. Grey stays one band."""
    pixels = raster.array[..., :-1] if raster.alpha else raster.array
    if raster.palette is not None:
        return palette_table(raster.palette)[pixels[..., 0]]
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    if raster.bits < 8:
        pixels = pixels * np.uint8(255 // (2**raster.bits - 1))
    return 255 - pixels if raster.inverted else pixels


def gaps_in(plane: Array, nodata: float | None) -> Array | None:
    """Where single bands have no data. In 8 bits, the nodata value is also an ordinary one for a single band."""
    gaps = ~(abs(plane) < np.float32(HUGE)) if plane.dtype.kind == "f" else None
    if nodata is None or not abs(nodata) < HUGE or plane.dtype == np.uint8:
        return gaps
    return plane == nodata if gaps is None else gaps | (plane == nodata)


def opaque(raster: Raster) -> float:
    """The value of full opacity."""
    dtype = raster.pixels.dtype
    return {"uint16": 65535.0}.get(dtype.name, 255.0 if dtype.kind in "iu" else 1.0)


def can_have_holes(raster: Raster) -> bool:
    tagged = raster.nodata is not None or raster.mask is not None
    return tagged or raster.pixels.dtype.kind == "f" or (raster.alpha and raster.place is not None)


def holes_of(raster: Raster, alpha_is_band: bool = False) -> Array | None:
    """[height, width]: where an image has no data, unless it has data everywhere."""
    if not can_have_holes(raster):
        return None
    pixels = raster.array[..., :-1] if raster.alpha else raster.array
    holes = np.zeros(raster.size, bool)
    if raster.pixels.dtype.kind == "f":
        holes |= ~(abs(pixels) < np.float32(HUGE)).any(2)
    if raster.nodata is not None and abs(raster.nodata) < HUGE:
        holes |= (pixels == raster.nodata).all(2)
    if raster.mask is not None:
        holes |= raster.mask[slice(None), slice(None)][..., 0] == 0
    if raster.alpha and raster.place is not None and not alpha_is_band:
        holes |= raster.array[..., -1] == 0
    return holes if holes.any() else None


def translucent_share(raster: Raster) -> float:
    """On a map, full transparency only marks where there is no data."""
    if not raster.alpha:
        return 0.0
    alpha = raster.thinned.array[..., -1]
    partial = alpha != opaque(raster)
    return float((partial if raster.place is None else partial & (alpha != 0)).mean())


def exposure(raster: Raster) -> Exposure:
    thinned = raster.thinned
    holes = holes_of(thinned)
    pixels = shown(thinned)
    if raster.alpha and pixels.dtype != np.uint8:  # a fourth band that a writer took for alpha has its own range
        pixels = np.dstack([np.broadcast_to(pixels, (*thinned.size, band_count(raster))), thinned.array[..., -1]])
    rows = pixels.reshape(-1, pixels.shape[2]) if holes is None else pixels[~holes]
    every = math.ceil(len(rows) / SAMPLE_PIXELS) | 1  # odd, so as not to keep to a few columns
    rows = rows[::every] if len(rows) else np.zeros((1, pixels.shape[2]), pixels.dtype)
    sample = rows.astype(np.float64)
    if (gaps := gaps_in(rows, raster.nodata)) is not None and gaps.any():
        sample = np.where(gaps, np.ma.median(np.ma.array(sample, mask=gaps), 0).filled(0), sample)
    if sample.shape[1] == 1:
        sample = sample.repeat(3, 1)
    bands = band_count(raster)
    return Exposure(
        raster.name,
        "float32" if pixels.dtype.kind == "f" else pixels.dtype.name,
        bands,
        translucent_share(raster),
        holes is not None,
        sample[:, :bands],
        np.quantile(sample, OUTLIERS, 0, method="higher"),
        np.quantile(sample, 1 - OUTLIERS, 0, method="lower"),
        np.quantile(sample[:, :bands].mean(1), TONES),
    )
