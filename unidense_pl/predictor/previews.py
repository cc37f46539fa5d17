"""Small 8-bit RGB pictures of a user's images, labels and errors."""

import numpy as np
from matplotlib import colormaps

from unidense_pl.labels.encodings import ClassEncoding, Encoding, ObjectEncoding
from unidense_pl.labels.label import palette_table
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.labels.scene import Scene

UNLABELLED = 0.5, 0.5, 0.5
GOLDEN_SHARE = 0.381966  # of the circle of hues, from one id to the next, so that near ids look different
RED = 1, 0.2, 0.1


def thumbnail(scene: Scene, longest: int | None = None) -> Array:
    """Its first three bands, with a side of at most `longest`."""
    zoom = min(1, longest / max(scene.size)) if longest else 1
    size = [max(1, round(side * zoom)) for side in scene.size]
    planes = (scene.thinned() if longest else scene).tensor(size)[0, :3]
    if len(planes) == 2:  # as green and magenta
        planes = planes[[1, 0, 1]]
    return _bytes(planes.permute(1, 2, 0).numpy())


def class_colours(encoding: ClassEncoding) -> Array:
    """[classes + 1, 3]: the labels' own colours if they have any, and white for a class that the task lacks."""
    codes = np.array(encoding.codes)
    if encoding.palette:
        colours = palette_table(encoding.palette)[codes[:, 0]]
    elif codes.shape[1] == 3:
        colours = codes
    else:
        # tab20 has ten hues, each dark and then light. The first ten classes take the dark ones.
        numbers = np.arange(len(codes))
        entries = (2 * numbers + numbers // 10) % 20
        colours = _bytes(colormaps["tab20"](entries)[:, :3])
    white = [255, 255, 255]
    return np.vstack([colours, white]).astype(np.uint8)


def paint(encoding: Encoding, decided: Array, image: Array) -> Array:
    """Class numbers or objects' ids over the `image`, or values on the scale of the support labels. NaN is grey."""
    decided = nearest(decided, image.shape[:2])
    unknown = np.isnan(decided).any(2, keepdims=True)
    decided = np.nan_to_num(decided)
    if isinstance(encoding, ObjectEncoding):
        ids = decided[..., :1]
        colours = colormaps["hsv"](ids[..., 0] * GOLDEN_SHARE % 1)[..., :3]
        shown = np.where(ids > 0, 0.4 * image / 255 + 0.6 * colours, image / 255)
    elif isinstance(encoding, ClassEncoding):
        colours = class_colours(encoding)
        numbers = decided[..., 0].astype(int).clip(max=len(colours) - 1)
        shown = (0.35 * image + 0.65 * colours[numbers]) / 255
    else:
        scaled = encoding.scaled(decided)
        shown = scaled if scaled.shape[2] == 3 else colormaps["magma"](scaled.mean(2))[..., :3]
    return _bytes(np.where(unknown, UNLABELLED, shown))


def paint_errors(errors: Array, worst: float, image: Array) -> Array:
    """From black for none to red for `worst` or more."""
    errors = nearest(errors, image.shape[:2])[..., None]
    shown = (errors / worst).clip(max=1) * RED
    return _bytes(np.where(np.isnan(errors), UNLABELLED, shown))


def _bytes(colours: Array) -> Array:
    return (255 * colours.clip(0, 1)).round().astype(np.uint8)
