"""An image with its background made transparent."""

import numpy as np
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.labels.rasters.raster import Array
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.polygons import background_of
from unidense_pl.predictor.previews import thumbnail

FAINT = 0.1  # a probability this near to 0 or 1 counts as that, or the whole background would show as a haze


def check_has_background(encoding: Encoding) -> None:
    is_matte = not isinstance(encoding, ClassEncoding) and len(encoding.low) == 1
    if not (is_matte or (isinstance(encoding, ClassEncoding) and background_of(encoding) is not None)):
        raise UserError(
            "--cutout needs a background: the id 0, black or a class of that name, or one channel of values as a "
            f"matte. This task predicts {encoding.describe()}."
        )


def opacity(encoding: Encoding, maps: Tensor, holes: Array | None) -> Array:
    """From 0 to 255, for a part of a prediction."""
    if isinstance(encoding, ClassEncoding):
        foreground = 1 - maps.softmax(0)[background_of(encoding)]
        shares = (foreground - FAINT) / (1 - 2 * FAINT)
    else:
        shares = maps[0]
    alpha = (255 * shares.clamp(0, 1)).round().byte().cpu().numpy()
    return alpha if holes is None else alpha * ~holes


def cut_out(scene: Scene, alpha: Array) -> Array:
    """8-bit RGBA. What is wholly transparent is black, so that the file does not keep what was cut away."""
    colours = np.broadcast_to(thumbnail(scene), (*scene.size, 3))
    return np.dstack([colours * (alpha[..., None] > 0), alpha])
