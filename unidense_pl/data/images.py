"""Users' image and label files, to and from arrays of [H, W, channels]."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from unidense_pl.errors import UserError

Array = NDArray[Any]
Picture = str | Path | Image.Image | Array

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
LABEL_SUFFIXES = {*IMAGE_SUFFIXES, ".npy"}
MAX_PIXELS = 80_000_000
PREDICTED_BY = "unidense-pl predict"  # in every file that `predict` writes, so that it replaces only its own


class Label(NamedTuple):
    name: str
    pixels: Array
    palette: list[int] | None = None  # if so, the pixels are its indices
    lossy: bool = False
    names: dict[int, str] | None = None  # of the ids, if they were drawn from a labelling tool's shapes


def name_of(picture: Picture) -> str:
    return str(picture) if isinstance(picture, str | Path) else "an array"


@contextmanager
def _reading(picture: Picture) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise too_large(picture) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"cannot read {name_of(picture)}: {error}. Replace or remove it.") from error


def too_large(picture: Picture) -> UserError:
    return UserError(f"{name_of(picture)} is over the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles.")


@contextmanager
def _opened(picture: str | Path | Image.Image) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture
        return
    with Image.open(picture) as image:
        if image.width * image.height > MAX_PIXELS:
            raise too_large(picture)
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise UserError(f"{picture} is a stack of several images. Save each as a file of its own.")
        yield image


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow reads 16-bit colour as 8-bit without a word."""
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _deep_colour(path: Path, image: Image.Image) -> Array:
    if image.format == "TIFF":
        pixels = tifffile.imread(path)
        return (pixels if pixels.shape[:2] == (image.height, image.width) else pixels.transpose(1, 2, 0))[..., :3]
    from torchvision.io import ImageReadMode, decode_image

    return decode_image(str(path), ImageReadMode.RGB, apply_exif_orientation=True).permute(1, 2, 0).numpy()


def read_image(picture: Picture) -> Array:
    """Upright RGB: uint8, uint16, or floats in [0, 1]."""
    with _reading(picture):
        if not isinstance(picture, str | Path | Image.Image):
            pixels = np.asarray(picture)
            if pixels.dtype.kind == "i" and pixels.size and pixels.min() >= 0 and pixels.max() <= 255:
                pixels = pixels.astype(np.uint8)
        else:
            with _opened(picture) as image:
                if isinstance(picture, str | Path) and _is_deep_colour(image):
                    pixels = _deep_colour(Path(picture), image)
                else:
                    upright = ImageOps.exif_transpose(image)
                    pixels = np.asarray(upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB"))
    pixels = _with_channels(pixels, picture)
    if pixels.shape[2] > 4:
        raise UserError(f"{name_of(picture)} has the shape {pixels.shape}, not height, width and up to 4 channels.")
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if pixels.dtype == np.uint8:
        return pixels
    top = 1 if pixels.dtype.kind in "fb" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise UserError(f"{name_of(picture)} has values outside 0 to {top}. Rescale it, or save it in 8 or 16 bits.")
    return pixels.astype(np.float32 if top == 1 else np.uint16)


def read_label(picture: Picture) -> Label:
    name = name_of(picture)
    with _reading(picture):
        if not isinstance(picture, str | Path | Image.Image):
            return Label(name, _with_channels(np.asarray(picture), picture))
        if isinstance(picture, str | Path) and Path(picture).suffix.lower() == ".npy":
            return Label(name, _with_channels(np.load(picture, allow_pickle=False), picture))
        with _opened(picture) as image:
            if isinstance(picture, str | Path) and _is_deep_colour(image):
                return Label(name, _deep_colour(Path(picture), image))
            lossy, image = image.format == "JPEG", ImageOps.exif_transpose(image)
            if image.mode == "P":
                return Label(name, np.asarray(image)[..., None], image.getpalette())
            image = image.convert({"1": "L", "LA": "RGBA", "CMYK": "RGB"}.get(image.mode, image.mode))
            pixels = _with_channels(np.asarray(image), picture)
    if image.mode == "RGBA":
        colour, alpha = pixels[..., :3], pixels[..., 3:]
        if (alpha < 255).any() and not colour.any():  # the mask is in the alpha channel alone
            return Label(name, alpha)
        pixels = colour * (alpha > 127)
    return Label(name, pixels, None, lossy)


def _with_channels(pixels: Array, picture: Picture) -> Array:
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        raise UserError(
            f"{name_of(picture)} is {pixels.dtype} of shape {pixels.shape}, not numbers by height and width."
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise too_large(picture)
    return np.atleast_3d(pixels).astype(pixels.dtype.newbyteorder("="), copy=False)


def encode_prediction(pixels: Array, suffix: str, palette: list[int] | None = None) -> bytes:
    stream = io.BytesIO()
    if suffix == ".tif":
        layout: dict[str, Any] = {"planarconfig": "contig"} if pixels.ndim == 3 else {}
        tifffile.imwrite(stream, pixels, photometric="minisblack", software=PREDICTED_BY, **layout)
    else:
        image, text = Image.fromarray(pixels), PngInfo()
        if palette:
            image.putpalette(palette)
        text.add_text("Software", PREDICTED_BY)
        image.save(stream, "PNG", pnginfo=text, compress_level=3)
    return stream.getvalue()


def write_planes(stream: BinaryIO, planes: Iterator[Array], shape: tuple[int, int, int]) -> None:
    """A float TIFF of `shape`, with a page for each plane, that never holds more than one in memory."""
    options: dict[str, Any] = {"photometric": "minisblack", "software": PREDICTED_BY, "bigtiff": np.prod(shape) > 1e9}
    tifffile.imwrite(stream, planes, shape=shape, dtype=np.float32, **options)


def is_prediction(path: Path) -> bool:
    try:
        if path.suffix == ".tif":
            with tifffile.TiffFile(path) as tiff:
                return tiff.pages.first.software == PREDICTED_BY
        with Image.open(path) as image:
            return image.info.get("Software") == PREDICTED_BY
    except (OSError, ValueError):
        return False
