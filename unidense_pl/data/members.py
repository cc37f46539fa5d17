"""A shard's members: one map of one view each. How they are stored, and how they are resized."""

import io
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from unidense_pl.tasks.benchmark import Resampling

Pixels = NDArray[Any]  # [H, W] or [H, W, channels], of uint8, uint16 or float32

SUFFIX = ".tif"
DEPTH_HOLE = 65535
MIN_SIZE, MAX_SIZE = 16, 1024


def encode_member(pixels: Pixels) -> bytes:
    """Lossless TIFF with Zstandard: as small as PNG, and several times as fast both to write and to read."""
    stream = io.BytesIO()
    tifffile.imwrite(  # imagecodecs' own writer leaves its padding uninitialised, so equal views would differ
        stream,
        pixels,
        photometric="rgb" if pixels.shape[2:] == (3,) else "minisblack",
        planarconfig="contig" if pixels.ndim == 3 else None,
        compression="zstd",
        compressionargs={"level": 1},
        predictor=True,
        rowsperstrip=len(pixels),
        metadata=None,
    )
    return stream.getvalue()


def decode_member(content: bytes) -> Pixels:
    """WebDataset's own decoder would clip 16 bits to 8, and unpickle members with some other suffixes."""
    return imagecodecs.tiff_decode(content)


def resize_member(pixels: Pixels, resampling: Resampling, size: int) -> Pixels:
    """To a square of that side."""
    if pixels.shape[:2] == (size, size):
        return pixels
    method = Image.Resampling.NEAREST if resampling == "nearest" else Image.Resampling.BILINEAR
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).resize((size, size), method))

    def resized(plane: Pixels) -> Pixels:
        return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((size, size), method))

    if pixels.ndim == 3:
        result = np.dstack([resized(plane) for plane in pixels.transpose(2, 0, 1)])
    elif resampling == "depth" and not (solid := pixels != DEPTH_HOLE).all():
        share = resized(solid)
        result = np.where(share > 0.5, resized(pixels * solid) / share.clip(min=0.5), DEPTH_HOLE)
    else:
        result = resized(pixels)
    return result if pixels.dtype.kind == "f" else result.round().astype(pixels.dtype)
