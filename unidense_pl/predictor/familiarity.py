"""Whether an image is like the support images, from the features that predicting it has to compute anyway."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.hardware import full_precision
from unidense_pl.models.readout import Features
from unidense_pl.predictor.centroids import k_means

MOST_SIDE = 32  # of the grid of tokens that are compared
MOST_WIDTH = 768  # of their features, of which the deepest come first
CENTROIDS = 256  # for all support images together
MARGIN = 1.3  # an image is unfamiliar from this many times the distance of the strangest support image,
LEAST_MARGIN = 1.5  # and of the typical one, since ten images may happen to be very much alike


@dataclass(frozen=True)
class Familiarity:
    centroids: Tensor
    usual: float  # the distance of a typical support image from the others
    limit: float

    @classmethod
    def of(cls, seen: Mapping[int, Sequence[Features]], groups: Sequence[int], seed: int) -> "Familiarity | None":
        """`seen` has some support images' features by their index. It takes two groups or more."""
        if len({groups[index] for index in seen}) < 2:
            return None
        generator = torch.Generator().manual_seed(seed)
        tokens = {index: _tokens(features) for index, features in seen.items()}
        own = {index: k_means(tokens[index], math.ceil(CENTROIDS / len(seen)), generator) for index in seen}
        distances = []
        for index in seen:
            others = [own[other] for other in seen if groups[other] != groups[index]]
            distances.append(_distance(tokens[index], torch.cat(others)))
        usual = median(distances)
        limit = max(MARGIN * max(distances), LEAST_MARGIN * usual)
        return cls(torch.cat(list(own.values())).half(), usual, limit)

    def distance(self, seen: Sequence[Features]) -> float:
        tokens = _tokens(seen)
        return _distance(tokens, self.centroids.to(tokens))


def _tokens(seen: Sequence[Features]) -> Tensor:
    """[tokens, width], of unit length, from the first look."""
    maps = seen[0].fine if seen[0].coarse is None else seen[0].coarse
    every = math.ceil((maps.shape[2] * maps.shape[3]) ** 0.5 / MOST_SIDE)
    return F.normalize(maps[0, :MOST_WIDTH, ::every, ::every].float().flatten(1).T, dim=1)


def _distance(tokens: Tensor, centroids: Tensor) -> float:
    with full_precision(tokens.device):
        return max(1e-6, 1 - float((tokens @ centroids.T).amax(1).mean()))
