"""Finding images that are nearly the same: copies, other exposures, mirrors, and neighbouring frames of a video."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from unidense_pl.labels.rasters.raster import Array

SIDE = 16  # so small that noise, and a shift by a fiftieth of the image, hardly change it
BLUR = 2  # what is smoother than this, such as a bright sky above a dark road, is common to unrelated images
SIMILAR = 0.85  # a correlation that unrelated photographs, micrographs and aerial tiles stay below
BLOCK_PAIRS = 2**22  # compared at a time, which bounds the memory


def signature(pixels: Array) -> Array:
    """[SIDE, SIDE], of length 1: an image's coarse detail, whatever its size, brightness and contrast."""
    grey = Image.fromarray(pixels.mean(2, dtype=np.float32))
    small = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    detail = small - gaussian_filter(small, BLUR)
    length = np.linalg.norm(detail)
    return detail / length if length > 1e-6 * small.max() else np.full_like(small, 1 / SIDE)  # blank ones are alike


def duplicate_groups(signatures: Array, similar: float = SIMILAR) -> Array:
    """A number for each image, which it shares with all that a chain of near-duplicates leads to."""
    count = len(signatures)
    upright = signatures.reshape(count, -1)
    mirrored = signatures[..., ::-1].reshape(count, -1)
    groups = np.arange(count)
    rows = max(1, BLOCK_PAIRS // count)
    for first in range(0, count, rows):
        block = upright[first : first + rows]
        alike = np.maximum(block @ upright[first:].T, block @ mirrored[first:].T) > similar
        one, other = (groups[first + places] for places in alike.nonzero())
        links = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
        groups = connected_components(links, directed=False)[1][groups]
    return groups
