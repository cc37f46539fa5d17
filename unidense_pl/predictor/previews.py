"""Small 8-bit RGB pictures of a user's images, labels and errors."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from torch import Tensor

from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.labels.images import Array, palette_table
from unidense_pl.labels.support import nearest
from unidense_pl.predictor.multiscale import shrink

UNLABELLED = 0.5, 0.5, 0.5


def thumbnail(image: Tensor, size: Sequence[int], longest: int) -> Array:
    """A prepared `image` at its original `size`, or that shape with a side of `longest`."""
    scale = min(1, longest / max(size))
    small = shrink(image, (max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))
    return _bytes(small[0].permute(1, 2, 0).numpy())


def class_colours(encoding: ClassEncoding) -> Array:
    """[classes + 1, 3]: the labels' own colours if they have any, and white for a class that the task lacks."""
    codes = np.array(encoding.codes)
    numbers = np.arange(len(encoding.codes))
    if encoding.palette:
        colours = palette_table(encoding.palette)[codes[:, 0]]
    else:
        colours = (
            codes if codes.shape[1] == 3 else _bytes(colormaps["tab20"]((2 * numbers + numbers // 10) % 20)[:, :3])
        )
    return np.vstack([colours, [255] * 3]).astype(np.uint8)


def paint(encoding: Encoding, decided: Array, image: Array) -> Array:
    """Class numbers over the `image`, or values on the scale of the support labels. NaN is grey."""
    decided = nearest(decided, image.shape[:2])
    unknown = np.isnan(decided).any(2, keepdims=True)
    decided = np.nan_to_num(decided)
    if isinstance(encoding, ClassEncoding):
        colours = class_colours(encoding)
        shown = (0.35 * image + 0.65 * colours[decided[..., 0].astype(int).clip(max=len(colours) - 1)]) / 255
    else:
        scaled = encoding.scaled(decided)
        shown = scaled if scaled.shape[2] == 3 else colormaps["magma"](scaled.mean(2))[..., :3]
    return _bytes(np.where(unknown, UNLABELLED, shown))


def paint_errors(errors: Array, worst: float, image: Array) -> Array:
    """From black for none to red for `worst` or more."""
    errors = nearest(errors, image.shape[:2])[..., None]
    return _bytes(np.where(np.isnan(errors), UNLABELLED, (errors / worst).clip(max=1) * (1, 0.2, 0.1)))


def _bytes(colours: Array) -> Array:
    return (255 * colours.clip(0, 1)).round().astype(np.uint8)
