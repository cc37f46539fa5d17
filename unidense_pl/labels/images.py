"""Users' image and label files, to and from arrays of [H, W, channels]."""

import io
import warnings
from collections.abc import Iterator, Sequence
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
MAX_CHANNELS = 64
FAINTEST_PAINT = 48  # of 255; anything fainter is the fringe of a brush
NOTABLE_SHARE = 1e-3  # of a label's pixels
BIG_TIFF_VALUES = 1e9  # more floats than this near the 4 GiB that a plain TIFF holds
LABEL_MODES = {"1": "L", "LA": "RGBA", "CMYK": "RGB"}  # Pillow's modes that are converted before a label is read
PREDICTED_BY = "unidense-pl predict"  # in every file that `predict` writes, so that it replaces only its own


class Label(NamedTuple):
    name: str
    pixels: Array
    palette: list[int] | None = None  # if so, the pixels are its indices
    lossy: bool = False
    names: dict[int, str] | None = None  # of the ids, if they were drawn from a labelling tool's shapes
    keyed: bool = False  # whether transparent pixels among its colours were made black


def palette_table(palette: Sequence[int] | None) -> Array:
    """[256, 3], with black for the colours that `palette` lacks."""
    length = 256 * 3
    values = list(palette or ())[:length]
    padding = [0] * (length - len(values))
    return np.array(values + padding, np.uint8).reshape(256, 3)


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
def _opened(picture: Any) -> Iterator[Image.Image]:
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
        if pixels.shape[:2] != (image.height, image.width):  # the channels come first
            pixels = pixels.transpose(1, 2, 0)
        return pixels[..., :3]
    from torchvision.io import ImageReadMode, decode_image

    return decode_image(str(path), ImageReadMode.RGB, apply_exif_orientation=True).permute(1, 2, 0).numpy()


def _measurements(picture: Picture) -> Array | None:
    """From .npy, or from a TIFF that is no ordinary image: floats, signed numbers, or an odd number of channels."""
    suffix = Path(picture).suffix.lower() if isinstance(picture, str | Path) else None
    if suffix == ".npy":
        return np.load(str(picture), allow_pickle=False)
    if suffix not in (".tif", ".tiff"):
        return None if isinstance(picture, str | Path | Image.Image) else np.asarray(picture)
    with tifffile.TiffFile(str(picture)) as tiff:
        if not tiff.series:
            raise ValueError("it holds no image")
        series = tiff.series[0]
        planar = series.axes == "SYX"  # the channels come first
        shape = (*series.shape[1:], series.shape[0]) if planar else series.shape
        height, width, *channels = shape
        if channels and channels[0] > MAX_CHANNELS:  # a stack of images, which `_opened` refuses
            return None
        if series.dtype.name in ("bool", "uint8", "uint16") and channels in ([], [3], [4]):
            return None
        if height * width > MAX_PIXELS:
            raise too_large(picture)
        return np.moveaxis(series.asarray(), 0, 2) if planar else series.asarray()


def _ordinary_image(picture: Picture) -> Array:
    with _opened(picture) as image:
        if isinstance(picture, str | Path) and _is_deep_colour(image):
            return _deep_colour(Path(picture), image)
        upright = ImageOps.exif_transpose(image)
        is_deep_grey = upright.mode.startswith(("I", "F"))  # which RGB would clip to 8 bits
        return np.asarray(upright if is_deep_grey else upright.convert("RGB"))


def read_image(picture: Picture) -> Array:
    """Upright RGB: uint8, uint16, or floats in [0, 1]."""
    with _reading(picture):
        pixels = _measurements(picture)
        if pixels is None:
            pixels = _ordinary_image(picture)
        elif pixels.dtype.kind == "i" and pixels.size and pixels.min() >= 0 and pixels.max() <= 255:
            pixels = pixels.astype(np.uint8)
    pixels = _with_channels(pixels, picture)
    if pixels.shape[2] > 4:
        raise UserError(f"{name_of(picture)} has the shape {pixels.shape}, not height, width and up to 4 channels.")
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if pixels.dtype == np.uint8:
        return pixels
    is_fraction = pixels.dtype.kind in "fb"  # floats or booleans
    top = 1 if is_fraction else 65535
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise UserError(f"{name_of(picture)} has values outside 0 to {top}. Rescale it, or save it in 8 or 16 bits.")
    return pixels.astype(np.float32 if is_fraction else np.uint16)


def read_label(picture: Picture) -> Label:
    name = name_of(picture)
    with _reading(picture):
        pixels = _measurements(picture)
        if pixels is not None:
            return Label(name, _with_channels(pixels, picture))
        with _opened(picture) as image:
            if isinstance(picture, str | Path) and _is_deep_colour(image):
                return Label(name, _deep_colour(Path(picture), image))
            lossy = _is_lossy(picture, image)
            image = ImageOps.exif_transpose(image)
            if image.mode == "P":
                return Label(name, np.asarray(image)[..., None], image.getpalette())
            image = image.convert(LABEL_MODES.get(image.mode, image.mode))
            pixels = _with_channels(np.asarray(image), picture)
    if image.mode == "RGBA" and (pixels[..., 3] < 255).any():
        return _from_transparency(name, pixels[..., :3], pixels[..., 3], lossy)
    return Label(name, pixels[..., :3], None, lossy)


def _is_lossy(picture: Picture, image: Image.Image) -> bool:
    if image.format == "WEBP" and isinstance(picture, str | Path):
        return b"VP8L" not in Path(picture).read_bytes()  # the name of a lossless WebP's chunk
    return image.format == "JPEG"


def _from_transparency(name: str, colours: Array, alpha: Array, lossy: bool) -> Label:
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
    return Label(name, colours * painted[..., None], None, lossy, keyed=True)


def _with_channels(pixels: Array, picture: Picture) -> Array:
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        raise UserError(
            f"{name_of(picture)} is {pixels.dtype} of shape {pixels.shape}, not numbers by height and width."
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise too_large(picture)
    native_order = pixels.dtype.newbyteorder("=")
    return np.atleast_3d(pixels).astype(native_order, copy=False)


def encode_prediction(pixels: Array, suffix: str, palette: list[int] | None = None) -> bytes:
    stream = io.BytesIO()
    if suffix == ".tif":
        layout: dict[str, Any] = {"planarconfig": "contig"} if pixels.ndim == 3 else {}
        tifffile.imwrite(stream, pixels, photometric="minisblack", software=PREDICTED_BY, **layout)
    else:
        image = Image.fromarray(pixels)
        if palette:
            image.putpalette(palette)
        text = PngInfo()
        text.add_text("Software", PREDICTED_BY)
        image.save(stream, "PNG", pnginfo=text, compress_level=3)
    return stream.getvalue()


def write_planes(stream: BinaryIO, planes: Iterator[Array], shape: tuple[int, int, int]) -> None:
    """A float TIFF of `shape`, with a page for each plane, that never holds more than one in memory."""
    is_big = np.prod(shape) > BIG_TIFF_VALUES
    options: dict[str, Any] = {"photometric": "minisblack", "software": PREDICTED_BY, "bigtiff": is_big}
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
