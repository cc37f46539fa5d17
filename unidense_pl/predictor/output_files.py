"""The files that `predict` writes. Each says which task made it, and labels also what their pixels were."""

import io
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from unidense_pl.errors import UserError
from unidense_pl.files import atomic_path, write_bytes
from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.labels.label import palette_table
from unidense_pl.labels.listing import list_images, other_files
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.gdal import WindowedPixels, gdal
from unidense_pl.labels.rasters.raster import Array, Pixels, Raster, Window, reading

SOFTWARE = "unidense-pl predict"
MARK = re.compile(rf"{SOFTWARE}(?: task=(\w+))?(?: pixels=(\w+))?")
BLOCK = 256  # the side of a GeoTIFF's own tiles
BIG_TIFF_VALUES = 1e9  # more floats than this near the 4 GiB that a plain TIFF holds

Write = Callable[[Window, Array], None]


class Mark(NamedTuple):
    task: str | None  # None in the files of releases up to 0.3
    pixels: str | None = None  # a checksum, since an editor may keep the mark

    def __str__(self) -> str:
        return f"{SOFTWARE} task={self.task}" + (f" pixels={self.pixels}" if self.pixels else "")


class Checksum:
    """Of pixels that come in windows, from left to right."""

    def __init__(self, height: int) -> None:
        self.rows = np.zeros(height, "<u4")

    def add(self, top: int, pixels: Array) -> None:
        for number, row in enumerate(np.ascontiguousarray(pixels), top):
            self.rows[number] = zlib.crc32(row.data, int(self.rows[number]))

    def __str__(self) -> str:
        return f"{zlib.crc32(self.rows.data):08x}"


def checksum(pixels: Pixels) -> str:
    total = Checksum(pixels.shape[0])
    for top in range(0, pixels.shape[0], BLOCK):
        for left in range(0, pixels.shape[1], 32 * BLOCK):
            total.add(top, pixels[slice(top, top + BLOCK), slice(left, left + 32 * BLOCK)])
    return str(total)


def images_without_predictions(images: Path, say: Callable[[str], None]) -> list[Path]:
    """One image, or those in a folder. It says what it leaves out."""
    sources, others = list_images(images)
    if others:
        say(other_files(others))
    if predictions := set(filter(read_mark, sources)):
        say(f"Left out {len(predictions)} files that predict wrote, such as {min(predictions)}.")
    return [source for source in sources if source not in predictions]


def read_mark(path: Path) -> Mark | None:
    """None for a file that `predict` did not write."""
    try:
        with reading(path):
            if path.suffix == ".tif":
                with tifffile.TiffFile(path) as tiff:
                    software = tiff.pages.first.software
            elif path.suffix == ".png":
                with Image.open(path) as image:
                    software = image.info.get("Software", "")
            else:
                return None
    except UserError:
        return None
    found = MARK.fullmatch(str(software))
    return Mark(*found.groups()) if found else None


def is_unchanged(path: Path, mark: Mark) -> bool:
    try:
        return checksum(open_raster(path).pixels) == mark.pixels
    except UserError:
        return False


def needs_geotiff(image: Raster) -> bool:
    return image.place is not None or image.is_large


def write_picture(path: Path, pixels: Array, task: str, palette: list[int] | None = None) -> None:
    """A PNG or a plain TIFF of [height, width, channels]."""
    mark = str(Mark(task, checksum(pixels)))
    channels = pixels.shape[2]
    pixels = pixels[..., 0] if channels == 1 else pixels
    stream = io.BytesIO()
    if path.suffix == ".tif":
        layout: dict[str, Any] = {"planarconfig": "contig"} if channels > 1 else {}
        tifffile.imwrite(stream, pixels, photometric="minisblack", software=mark, **layout)
    else:
        image = Image.fromarray(pixels)
        if palette:
            image.putpalette(palette)
        text = PngInfo()
        text.add_text("Software", mark)
        image.save(stream, "PNG", pnginfo=text, compress_level=3)
    write_bytes(path, stream.getvalue())


@contextmanager
def label_file(path: Path, image: Raster, encoding: Encoding, task: str, nodata: Callable[[], bool]) -> Iterator[Write]:
    """Takes windows of [rows, columns, channels]. At the end, `nodata` says whether any pixel had no data."""
    channels = len(encoding.codes[0]) if isinstance(encoding, ClassEncoding) else len(encoding.low)
    if not needs_geotiff(image):
        pixels = np.empty((*image.size, channels), encoding.dtype)
        yield pixels.__setitem__
        write_picture(path, pixels, task, encoding.palette)
        return
    colours = "RGB" if (channels, encoding.dtype) == (3, "uint8") else "MINISBLACK"
    options = {"compress": "deflate", "photometric": "PALETTE" if encoding.palette else colours}
    with _geotiff(path, image, channels, encoding.dtype, task, options) as (dataset, write):
        if encoding.palette:
            dataset.write_colormap(1, dict(enumerate(palette_table(encoding.palette).tolist())))
        yield write
        if nodata():
            dataset.nodata = encoding.nodata


@contextmanager
def probability_file(path: Path, image: Raster, encoding: ClassEncoding, task: str) -> Iterator[Write]:
    """Takes windows of [classes, rows, columns]. A GeoTIFF has a band for each class, and a plain TIFF a page."""
    classes = len(encoding.codes)
    if needs_geotiff(image):
        with _geotiff(path, image, classes, "float32", task, {"interleave": "band", "nodata": np.nan}) as (
            dataset,
            write,
        ):
            dataset.descriptions = encoding.titles
            yield lambda window, planes: write(window, planes.transpose(1, 2, 0))
        return
    height, width = image.size
    shape = classes, height, width
    options: dict[str, Any] = {"photometric": "minisblack", "bigtiff": math.prod(shape) > BIG_TIFF_VALUES}
    with atomic_path(path) as partial:
        room = tifffile.imwrite(
            partial, shape=shape, dtype="f4", software=str(Mark(task)), returnoffset=True, **options
        )
        assert room is not None
        start = room[0]
        with partial.open("rb+") as stream:

            def write_rows(window: Window, planes: Array) -> None:
                rows, columns = window
                for number, plane in enumerate(planes):
                    for row, values in enumerate(plane, number * height + rows.start):
                        stream.seek(start + values.itemsize * (row * width + columns.start))
                        stream.write(values.tobytes())

            yield write_rows


@contextmanager
def _geotiff(
    path: Path, image: Raster, channels: int, dtype: str, task: str, options: dict[str, Any]
) -> Iterator[tuple[Any, Write]]:
    height, width = image.size
    place = {} if image.place is None else {key: value for key, value in vars(image.place).items() if value is not None}
    blocks = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK} if min(image.size) > BLOCK else {}
    written = Checksum(height)
    with atomic_path(path) as partial, gdal() as rasterio:
        partial.write_bytes(b"")  # so that a folder that cannot be written to gives the usual error
        name = partial.absolute()
        profile = {"height": height, "width": width, "count": channels, "dtype": dtype, "bigtiff": "if_safer"}
        with rasterio.open(name, "w", driver="GTiff", **profile, **place, **blocks, **options) as dataset:

            def write(window: Window, pixels: Array) -> None:
                rows, columns = window
                written.add(rows.start, pixels)
                dataset.write(
                    pixels.transpose(2, 0, 1), window=((rows.start, rows.stop), (columns.start, columns.stop))
                )

            yield dataset, write
            dataset.update_tags(TIFFTAG_SOFTWARE=str(Mark(task, str(written))))
        # When the disk fills as GDAL empties its cache, it says so only in a log.
        with rasterio.open(name, driver="GTiff") as dataset:
            if checksum(WindowedPixels(str(path), [dataset])) != str(written):
                raise OSError("not all of it reached the disk")
