"""The scale that a task was learned at, and how much of a new image one pass should therefore cover."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.labels.rasters.raster import Raster, Size, is_large
from unidense_pl.predictor.interface import Zoom

FIT = "fit"
MOST_ZOOM = 16  # either way
SLACK = 1.15  # a side that is within this factor of a view is resized to it
ALIKE = 1.4  # an image whose sides are within this factor of the support images' is read as they were


@dataclass(frozen=True)
class Scale:
    image: Size  # a typical support image
    view: Size  # what one pass covers of it
    shorter: tuple[int, int]  # the least and the most of the support images' shorter sides
    longer: tuple[int, int]
    pixel_size: tuple[float, float] | None = None  # in metres, if all their files gave one
    tiled: bool = False  # whether all images had pixels of one size and were cut into views, or each was resized to one

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Scale":
        tuples: dict[str, Any] = {key: tuple(value) for key, value in record.items() if isinstance(value, list)}
        return cls(**record | tuples)

    @property
    def is_uniform(self) -> bool:
        return all(most <= SLACK * least for least, most in (self.shorter, self.longer))

    def is_like(self, size: Size) -> bool:
        ranges = zip(sorted(size), (self.shorter, self.longer), strict=True)
        return all(least / ALIKE <= side <= most * ALIKE for side, (least, most) in ranges)

    def zoom_by_pixel_size(self, pixel_size: tuple[float, float] | None) -> tuple[float, float] | None:
        if self.pixel_size is None or pixel_size is None:
            return None
        return self.pixel_size[0] / pixel_size[0], self.pixel_size[1] / pixel_size[1]

    def zoomed(self, size: Size, zoom: Sequence[float]) -> Size:
        """A view in the pixels of an image of that size, whose things are `zoom` times as large down and across."""
        wanted = (max(1, round(side * factor)) for side, factor in zip(self.view, zoom, strict=True))
        height, width = (
            own if 1 / SLACK <= own / side <= SLACK else side for own, side in zip(size, wanted, strict=True)
        )
        return height, width

    def fitted(self, size: Size) -> Size:
        """A view of an image that shows as much as a support image."""
        if not self.tiled:
            return size
        zoom = (math.prod(size) / math.prod(self.image)) ** 0.5
        return self.zoomed(size, (zoom, zoom))


def parse_zoom(scale: Zoom) -> Zoom:
    if scale is None or scale == FIT:
        return scale
    try:
        zoom = float(scale)
    except ValueError:
        zoom = math.nan
    if not 1 / MOST_ZOOM <= zoom <= MOST_ZOOM:
        raise UserError(f"--scale takes {FIT}, or a number from {1 / MOST_ZOOM} to {MOST_ZOOM}, not {scale!r}.")
    return zoom


def choose_view(
    scale: Scale | None, raster: Raster, asked: Zoom, resemblance: Callable[[Size], float]
) -> tuple[Size, str | None]:
    """The view, and what to say of it. `resemblance` says how much the image looks like the support in such views."""
    asked = parse_zoom(asked)
    if scale is None:
        if asked not in (None, FIT) or raster.is_large:
            raise UserError(f"this task has no record of its scale, so it cannot tile {raster.name}. Adapt again.")
        return raster.size, None
    view, remark = _choose(scale, raster, asked, resemblance)
    read_at_once = min(view[0], raster.size[0]), min(view[1], raster.size[1]), raster.pixels.shape[2]
    if is_large(read_at_once, raster.pixels.dtype):
        raise UserError(f"{raster.name} would be read in views that are too large to hold. Give a smaller --scale.")
    return view, remark


def _choose(scale: Scale, raster: Raster, asked: Zoom, resemblance: Callable[[Size], float]) -> tuple[Size, str | None]:
    size = raster.size
    fitted = scale.fitted(size)
    if isinstance(asked, float):
        return scale.zoomed(size, (asked, asked)), None
    if asked == FIT:
        return fitted, None
    if zoom := scale.zoom_by_pixel_size(raster.pixel_size):
        factor = math.prod(zoom) ** 0.5
        if not 1 / MOST_ZOOM <= factor <= MOST_ZOOM:
            raise UserError(
                f"by its file, {raster.name} has pixels {1 / factor:.3g} times the size of the support images'. "
                "Adapt on images like it; or if the file is wrong, say how to read it with --scale."
            )
        view = scale.zoomed(size, zoom)
        return view, None if view == size else f"{_reading(size, view)}, at --scale {factor:.2g} by its pixel size"
    native = scale.zoomed(size, (1, 1))
    if scale.is_like(size) or native == fitted:
        return (native if scale.tiled else fitted), None
    is_smaller = math.prod(size) < math.prod(scale.image)
    if is_smaller and not scale.tiled and not scale.is_uniform:
        return fitted, None  # as the support images were, whatever their size
    if raster.is_large or resemblance(native) > resemblance(fitted):
        return native, f"{_reading(size, native)}, at the support's own scale; --scale {FIT} would resize it instead"
    return fitted, "resized, since it looks like a support image with other pixels; --scale 1 would keep its pixels"


def _reading(size: Size, view: Size) -> str:
    if size[0] <= view[0] and size[1] <= view[1]:
        return "read as a part of a support image"
    return f"read in tiles of {view[1]} x {view[0]}"
