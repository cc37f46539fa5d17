"""Moving the borders of coarse probabilities onto an image's own edges."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

REACHES = 1, 2, 4, 8  # a pixel has eight neighbours at each of these distances
TOLERANCE = 0.1  # for a neighbour's colour, as a share of how much the colours around vary
ROUNDS = 8


def snapped(probabilities: Tensor, image: Tensor) -> Tensor:
    """Again and again, each pixel takes the mean over its neighbours of like colour. Both maps have one size."""
    around = torch.stack(list(_neighbours(image)))
    differences = (around - image).abs() / (TOLERANCE * around.std(0) + 1e-4)
    weights = (-differences.mean(2, keepdim=True)).softmax(0)
    for _ in range(ROUNDS):
        total = torch.zeros_like(probabilities)
        for weight, neighbour in zip(weights, _neighbours(probabilities), strict=True):
            total.addcmul_(weight, neighbour)
        probabilities = total
    return probabilities


def _neighbours(maps: Tensor) -> Iterator[Tensor]:
    height, width = maps.shape[-2:]
    margin = max(REACHES)
    padded = F.pad(maps, [margin] * 4, mode="replicate")
    for reach, down, across in product(REACHES, (-1, 0, 1), (-1, 0, 1)):
        if down or across:
            top = margin + reach * down
            left = margin + reach * across
            yield padded[..., top : top + height, left : left + width]
