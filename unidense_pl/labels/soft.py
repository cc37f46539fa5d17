"""Recognising soft labels, such as edge strengths, heat maps and mattes: mostly nothing, and graded elsewhere."""

import numpy as np

from unidense_pl.labels.rasters.raster import Array

NEAR = 0.02  # of the range
FAINT = 0.1
LEAST_GRADED = 0.3  # the share of partial pixels that differ from a neighbour; in a mask of classes, few do
MOST_RIM = 0.7  # the share that may lie right between nothing and full, as all do at a smoothed mask's edges


def is_mostly_nothing(values: Array) -> bool:
    """For [pixels, channels]. An absolute error is least for predicting nothing anywhere, on labels like these."""
    sample = values[:: len(values) // 10**6 + 1].astype(np.float64)
    if np.ptp(sample) == 0:
        return False
    if (sample == np.median(sample)).mean() > 0.5:
        return True
    sizes = abs(sample) / abs(sample).max()
    has_zeros = np.quantile(sizes, 0.05) < 1e-5  # which a depth map with a few far values lacks
    return bool(has_zeros and ((sizes < NEAR) | (sizes > 1 - NEAR)).mean() > 0.5)


def is_graded(maps: list[Array], top: float) -> bool:
    """Whether grey labels take on strengths between 0 and `top`, as masks of classes or objects do not."""
    from scipy.ndimage import maximum_filter, minimum_filter  # `predict` should not wait for SciPy

    neighbours = differing = partial_pixels = rim = 0
    for pixels in maps:
        strength = np.nan_to_num(pixels[..., 0].astype(np.float32)) / top
        partial = (strength > FAINT) & (strength < 1 - FAINT)
        for lines, marked in ((strength, partial), (strength.T, partial.T)):
            touching = (marked[1:] | marked[:-1]) & (lines[1:] > 0) & (lines[:-1] > 0)
            neighbours += int(touching.sum())
            differing += int((touching & (lines[1:] != lines[:-1])).sum())
        at_edge = (maximum_filter(strength, 3) >= 1 - FAINT) & (minimum_filter(strength, 5) <= FAINT)
        partial_pixels += int(partial.sum())
        rim += int((partial & at_edge).sum())
    return bool(differing > LEAST_GRADED * neighbours and rim < MOST_RIM * partial_pixels)


def fades_out(maps: list[Array]) -> bool:
    """Whether values fall towards their zeros. Around holes that are marked with 0, they do not."""
    from scipy.ndimage import minimum_filter

    beside_zero = []
    others = []
    for pixels in maps:
        strength = abs(np.nan_to_num(pixels[..., 0].astype(np.float32)))
        beside_zero.append(strength[(strength > 0) & (minimum_filter(strength, 3) == 0)])
        others.append(strength[strength > 0])
    border = np.concatenate(beside_zero)
    return bool(len(border) and border.mean() < 0.5 * np.concatenate(others).mean())
