"""A file's pixels, with what it says of their colours, holes and place. Pixels are [height, width, channels]."""

import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unidense_pl.errors import UserError

Array = NDArray[Any]
Size = tuple[int, int]  # height and width
Window = tuple[slice, slice]  # rows and columns

# The most that is decoded at once. Larger TIFF and JPEG 2000 files are read window by window.
MAX_PIXELS = 80_000_000
MAX_BYTES = 2**30
MAX_SCENE_PIXELS = 10**10
MAX_CHANNELS = 64
THINNED_PIXELS = 2**20


class Unreadable(UserError):
    """A file is damaged, or is not what its name says."""


class Pixels(Protocol):
    """An array, or a large file that reads only the window that it is asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: Window, /) -> Array: ...


@dataclass(frozen=True)
class Place:
    """Where an image lies on the ground, in rasterio's types."""

    crs: Any
    transform: Any  # None if control points or a camera model say it
    gcps: Any = None
    rpcs: Any = None

    def within(self, window: Window) -> "Place":
        if self.transform is None:
            return self
        rows, columns = window
        shift = self.transform.translation(columns.start or 0, rows.start or 0)
        return replace(self, transform=self.transform @ shift)


@dataclass(frozen=True, eq=False)
class Raster:
    name: str
    pixels: Pixels
    palette: list[int] | None = None  # if so, the pixels are its indices
    alpha: bool = False  # whether the last channel is tagged as opacity
    inverted: bool = False  # whether zero is shown as white
    bits: int = 8  # if its 8-bit numbers were stored in fewer
    paged: bool = False  # whether its channels are pages that might as well be a stack
    lossy: bool = False
    nodata: float | None = None
    mask: Pixels | None = None  # zero where there is no data
    place: Place | None = None
    pixel_size: tuple[float, float] | None = None  # in metres, down and across

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def is_large(self) -> bool:
        return is_large(self.pixels.shape, self.pixels.dtype)

    @property
    def array(self) -> Array:
        return self.pixels[slice(None), slice(None)]

    def crop(self, window: Window) -> "Raster":
        """That window, in memory."""
        mask = None if self.mask is None else self.mask[window]
        place = None if self.place is None else self.place.within(window)
        return replace(self, pixels=self.pixels[window], mask=mask, place=place)

    @cached_property
    def thinned(self) -> "Raster":
        """Every so many rows and columns, for statistics and previews."""
        every = slice(None, None, math.ceil((math.prod(self.size) / THINNED_PIXELS) ** 0.5))
        return self.crop((every, every))


class Piece(NamedTuple):
    """A window of an image that is too large to read whole."""

    whole: Any
    window: Window

    def __str__(self) -> str:
        rows, columns = self.window
        return f"{name_of(self.whole)} (from x = {columns.start}, y = {rows.start})"


Picture = str | Path | Image.Image | Array | Raster | Piece


def name_of(picture: object) -> str:
    if isinstance(picture, str | Path | Piece):
        return str(picture)
    return picture.name if isinstance(picture, Raster) else "an array"


def capped(size: Sequence[int], side: int) -> Size:
    """That size, or one of its shape with the area of `side` squared if that is smaller."""
    zoom = min(1, side / (size[0] * size[1]) ** 0.5)
    return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))


def is_large(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return shape[0] * shape[1] > MAX_PIXELS or math.prod(shape) * dtype.itemsize > MAX_BYTES


def has_channels_first(shape: Sequence[int]) -> bool:
    """An array does not name its axes, but it has fewer channels than rows and columns."""
    return len(shape) == 3 and shape[2] > 4 and shape[0] < min(shape[1:])


def too_large(name: object) -> UserError:
    return UserError(
        f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES // 2**30} GiB for a file that "
        "is read whole. Save it as a tiled TIFF."
    )


def is_a_stack(name: object) -> UserError:
    return UserError(
        f"{name} is a stack of several images. Save each as a file of its own; or if they are the channels of one "
        "image, save them as channels."
    )


def check_shape(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if len(shape) != 3 or not all(shape) or dtype.kind not in "biuf":
        raise UserError(f"{name} is {dtype} of shape {shape}, not numbers by height and width.")
    if shape[2] > MAX_CHANNELS:
        raise UserError(f"{name} has {shape[2]} channels or planes, and the limit is {MAX_CHANNELS}.")
    if shape[0] * shape[1] > MAX_SCENE_PIXELS:
        raise UserError(f"{name} is over the limit of {MAX_SCENE_PIXELS // 10**9} gigapixels. Cut it into parts.")


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise too_large(name) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, struct.error) as error:
        raise Unreadable(f"cannot read {name}: {str(error).rstrip('.')}. Replace or remove it.") from error


def upright(pixels: Array, orientation: int) -> Array:
    """By the tag of EXIF and TIFF, whose values 5 to 8 swap the axes."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def nearest(pixels: Array, size: Sequence[int]) -> Array:
    def centres(axis: int) -> Array:
        return ((np.arange(size[axis]) + 0.5) * pixels.shape[axis] / size[axis]).astype(int)

    return pixels[centres(0)[:, None], centres(1)]
