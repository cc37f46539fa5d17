"""How far one image's prediction can be trusted, gathered over the passes that make it."""

import math
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE_SIDE = 192  # of the grid on which a pass's confidence is found


class Observation(NamedTuple):
    """What one pass gives. Distances are over that of a typical support image from the others."""

    maps: Tensor  # logits or values
    distance: float | None = None
    limit: float = math.inf  # the distance beyond which an image is unfamiliar
    agreement: float | None = None  # for values, between the looks


class Trust:
    """Its figures are from 0 to 1, or None where the task cannot say."""

    def __init__(self, has_classes: bool) -> None:
        self.has_classes = has_classes
        self.distances: list[float] = []
        self.limit = math.inf
        self.agreements: list[float] = []
        self.overlaps = torch.zeros(())  # for each class, the expected intersection and union with the truth

    def add(self, observation: Observation) -> None:
        if observation.distance is not None:
            self.distances.append(observation.distance)
            self.limit = observation.limit
        if observation.agreement is not None:
            self.agreements.append(observation.agreement)
        if self.has_classes:
            self.overlaps = self.overlaps + _expected_overlaps(observation.maps).cpu()

    @property
    def familiarity(self) -> float | None:
        return min(1.0, 1 / fmean(self.distances)) if self.distances else None

    @property
    def is_unfamiliar(self) -> bool:
        return bool(self.distances) and fmean(self.distances) > self.limit

    @property
    def confidence(self) -> float | None:
        """For classes, the mean IoU of those that were found, if the probabilities are right."""
        if not self.overlaps.ndim:
            return fmean(self.agreements) if self.agreements else None
        both, either = self.overlaps
        return float((both / either)[both > 0].mean())


def agreement(outputs: Tensor) -> float | None:
    """Of [looks, channels, height, width]: how much the image varies, as a share of that plus how much the looks do."""
    if len(outputs) < 2:
        return None
    mean = outputs.mean(0)
    in_image = float((mean - mean.mean((1, 2), keepdim=True)).abs().mean())
    between_looks = float((outputs - mean).abs().mean())
    return in_image / (in_image + between_looks) if between_looks else 1.0


def _expected_overlaps(logits: Tensor) -> Tensor:
    every = math.ceil((logits.shape[2] * logits.shape[3]) ** 0.5 / SAMPLE_SIDE)
    probabilities = logits[0, :, ::every, ::every].flatten(1).T.float().softmax(1)
    chosen = F.one_hot(probabilities.argmax(1), probabilities.shape[1])
    return torch.stack([(probabilities * chosen).sum(0), torch.maximum(probabilities, chosen).sum(0)])
