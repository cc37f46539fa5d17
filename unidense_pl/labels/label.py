"""A label file's numbers. How a viewer would show them, as through an inverting LUT, does not matter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.raster import Array, Picture, Place, Raster, Window, too_large

FAINTEST_PAINT = 48  # of 255; anything fainter is the fringe of a brush
NOTABLE_SHARE = 1e-3  # of a label's pixels
LUT_STEP = 40  # the most by which a colour changes from one entry of a viewer's LUT to the next


class Label(NamedTuple):
    name: str
    pixels: Array
    palette: list[int] | None = None  # if so, the pixels are its indices
    lossy: bool = False
    names: dict[int, str] | None = None  # of the ids, if they were drawn from a labelling tool's shapes
    keyed: bool = False  # whether transparent pixels among its colours were made black
    nodata: float | None = None  # as its file declares it
    place: Place | None = None
    paged: bool = False
    objects: Array | None = None  # [height, width]: an id for each object or drawn shape, or 0

    def within(self, window: Window) -> "Label":
        """A copy of that window."""
        objects = None if self.objects is None else self.objects[window].copy()
        return self._replace(pixels=self.pixels[window].copy(), objects=objects)


def palette_table(palette: Sequence[int] | None) -> Array:
    """[256, 3], with black for the colours that `palette` lacks."""
    length = 256 * 3
    values = list(palette or ())[:length]
    padding = [0] * (length - len(values))
    return np.array(values + padding, np.uint8).reshape(256, 3)


def read_label(picture: Picture) -> Label:
    raster = open_raster(picture)
    if raster.is_large:
        raise too_large(raster.name)
    pixels = raster.array
    if raster.alpha and pixels.dtype.kind == "u":
        colours = pixels[..., :-1]
        alpha = pixels[..., -1]
        if alpha.min() == np.iinfo(alpha.dtype).max:
            pixels = colours
        elif pixels.dtype == np.uint8:
            return _from_transparency(raster, np.broadcast_to(colours, (*raster.size, 3)), alpha)
    palette = None if _is_lut(raster.palette) else raster.palette
    if raster.mask is not None and not (known := raster.mask[slice(None), slice(None)]).all():
        if palette is not None or (pixels.dtype == np.uint8 and pixels.shape[2] == 3):
            raise UserError(f"{raster.name} has colours and a mask of missing data. Give what is missing a colour.")
        pixels = np.where(known, pixels.astype(np.float32), np.nan)
    return Label(
        raster.name, pixels, palette, raster.lossy, nodata=raster.nodata, place=raster.place, paged=raster.paged
    )


def _is_lut(palette: list[int] | None) -> bool:
    """A smooth ramp of colours is a way to show numbers. A palette of classes jumps."""
    if palette is None:
        return False
    colours = palette_table(palette).astype(int)
    steps = abs(np.diff(colours, axis=0)).max(1)
    return bool(steps.max() <= LUT_STEP and (steps > 0).mean() > 0.75)


def _from_transparency(raster: Raster, colours: Array, alpha: Array) -> Label:
    name = raster.name
    if not colours.any():  # the mask is in the alpha channel alone
        return Label(name, alpha[..., None])
    packed = colours @ np.array([65536, 256, 1], np.int32)  # each colour as one number
    # Each colour may have its own opacity, so a pixel is painted if it has over half of its colour's fullest.
    fullest = np.full(2**24, FAINTEST_PAINT, np.uint8)
    np.maximum.at(fullest, packed, alpha)
    painted = alpha > fullest[packed] // 2
    black_share = (painted & (packed == 0)).mean()
    if black_share > NOTABLE_SHARE and (~painted).mean() > NOTABLE_SHARE:
        raise UserError(f"{name} has black areas and transparent ones, which would merge. Give either a colour.")
    return Label(name, colours * painted[..., None], None, raster.lossy, keyed=True)
