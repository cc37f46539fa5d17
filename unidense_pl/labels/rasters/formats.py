"""Opening an image of any format, with the library that reads that format whole and right."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from unidense_pl.errors import UserError
from unidense_pl.labels.rasters import gdal
from unidense_pl.labels.rasters.raster import (
    MAX_PIXELS,
    Array,
    Picture,
    Piece,
    Raster,
    check_shape,
    has_channels_first,
    is_a_stack,
    is_large,
    name_of,
    reading,
    too_large,
    upright,
)
from unidense_pl.labels.rasters.tiff import read_tiff

KEPT_MODES = {"L", "LA", "P", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}  # Pillow's
CONVERTED_MODES = {"1": "L", "PA": "RGBA", "La": "LA", "RGBa": "RGBA"}  # all others become RGB
SEQUENCES = {"GIF", "PNG", "TIFF", "WEBP"}  # the other formats' further frames are thumbnails or depth
EXR_ORDER = "R", "G", "B", "X", "Y", "Z", "U", "V"  # the file itself sorts its channels by the alphabet


def open_raster(picture: Picture) -> Raster:
    if isinstance(picture, Raster):
        return picture
    name = name_of(picture)
    if isinstance(picture, Piece):
        return replace(open_raster(picture.whole).crop(picture.window), name=name)
    with reading(name):
        if isinstance(picture, str | Path):
            path = Path(picture).expanduser()
            raster = READERS.get(path.suffix.lower(), _ordinary)(path) or _ordinary(path)
        elif isinstance(picture, Image.Image):
            raster = _from_pillow(name, picture)
        else:
            raster = Raster(name, _channels_last(np.asarray(picture)))
    check_shape(name, raster.pixels.shape, raster.pixels.dtype)
    if raster.pixels.dtype.isnative:
        return raster
    return replace(raster, pixels=raster.array.astype(raster.pixels.dtype.newbyteorder("=")))


def _channels_last(pixels: Array) -> Array:
    while pixels.ndim > 3 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2:
        return pixels[..., None]
    return np.moveaxis(pixels, 0, 2) if has_channels_first(pixels.shape) else pixels


def _numpy(path: Path) -> Raster:
    with path.open("rb") as stream:
        np.lib.format.read_magic(stream)  # `np.load` would take other files for archives or pickles
    try:
        mapped = _channels_last(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
        raise UserError(f"{path} holds Python objects, not plain numbers. Save its mask as PNG or TIFF.") from error
    check_shape(str(path), mapped.shape, mapped.dtype)
    if is_large(mapped.shape, mapped.dtype):
        raise too_large(path)
    return Raster(str(path), np.array(mapped))


def _ordinary(path: Path) -> Raster:
    with Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise too_large(path)
        if image.format in SEQUENCES and getattr(image, "n_frames", 1) > 1:
            raise is_a_stack(path)
        if image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args):
            raster = _deep_colour(path, image)
        else:
            raster = _from_pillow(str(path), image)
        if image.format == "WEBP":
            raster = replace(raster, lossy=b"VP8L" not in path.read_bytes())  # the name of a lossless WebP's chunk
    return gdal.placed(raster, path) if gdal.has_sidecar(path) else raster


def _from_pillow(name: str, image: Image.Image) -> Raster:
    lossy = image.format in ("JPEG", "MPO", "HEIF", "AVIF")
    image = ImageOps.exif_transpose(image)
    if image.mode not in KEPT_MODES:
        image = image.convert(CONVERTED_MODES.get(image.mode, "RGB"))
    palette = image.getpalette() if image.mode == "P" else None
    return Raster(name, np.atleast_3d(np.asarray(image)), palette, alpha=image.mode.endswith("A"), lossy=lossy)


def _deep_colour(path: Path, image: Image.Image) -> Raster:
    """Pillow would read it as 8-bit without a word."""
    import imagecodecs

    pixels = imagecodecs.png_decode(path.read_bytes())
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return Raster(str(path), upright(pixels, orientation), alpha=pixels.shape[2] in (2, 4))


def _heif(path: Path) -> Raster:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return _ordinary(path)


def _netpbm(path: Path) -> Raster:
    """Pillow would stretch its numbers to the range of their type."""
    import netpbmfile

    with netpbmfile.NetpbmFile(path) as file:
        if is_large((file.height, file.width, file.depth), file.dtype):
            raise too_large(path)
        pixels = file.asarray()
        if pixels.size != file.height * file.width * file.depth:
            raise is_a_stack(path)
        pixels = pixels.reshape(file.height, file.width, file.depth)
    if pixels.dtype == bool:
        return Raster(str(path), pixels * np.uint8(255), inverted=True)
    return Raster(str(path), pixels[::-1] if pixels.dtype.kind == "f" else pixels)  # PFM starts at the bottom


def _exr(path: Path) -> Raster:
    import OpenEXR

    head = OpenEXR.File(str(path), header_only=True)
    if len(head.parts) > 1:
        raise is_a_stack(path)
    first, last = head.header()["dataWindow"]
    width, height = (last.astype(int) - first + 1).tolist()
    if is_large((height, width, len(head.header()["channels"])), np.dtype(np.float32)):
        raise too_large(path)
    channels = OpenEXR.File(str(path), separate_channels=True).channels()

    def order(name: str) -> tuple[str, int, str]:
        layer, _, letter = name.rpartition(".")
        return layer, EXR_ORDER.index(letter) if letter in EXR_ORDER else len(EXR_ORDER), letter

    def is_opaque_alpha(name: str) -> bool:
        return len(channels) > 1 and order(name)[2] == "A" and bool((channels[name].pixels == 1).all())

    names = sorted((name for name in channels if not is_opaque_alpha(name)), key=order)
    pixels = np.dstack([channels[name].pixels for name in names])
    return Raster(str(path), pixels.astype(np.float32) if pixels.dtype.kind == "f" else pixels)


def _jpeg_2000(path: Path) -> Raster:
    dataset = gdal.open_dataset(path)
    alpha = dataset.colorinterp[-1].name == "alpha"
    raster = gdal.placed(Raster(str(path), gdal.WindowedPixels(str(path), [dataset]), alpha=alpha), path)
    return raster if raster.is_large else raster.crop((slice(None), slice(None)))


READERS: dict[str, Callable[[Path], Raster | None]] = {
    **dict.fromkeys([".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".webp"], _ordinary),
    **dict.fromkeys([".heic", ".heif"], _heif),
    **dict.fromkeys([".pbm", ".pfm", ".pgm", ".pnm", ".ppm"], _netpbm),
    **dict.fromkeys([".tif", ".tiff"], read_tiff),
    ".exr": _exr,
    ".jp2": _jpeg_2000,
    ".npy": _numpy,
}
SUFFIXES = frozenset(READERS)
USUAL_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}  # preferred to another file of one name
