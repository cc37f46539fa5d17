"""What every predictor does with its network's output: labels at the image's own size, in an encoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.labels.images import Array, Picture
from unidense_pl.models.backbone import resize


class DensePredictor(ABC):
    encoding: Encoding

    def predict(self, image: Picture) -> Array:
        """[H, W], or [H, W, channels], at the size of `image`: a path, a Pillow image or an RGB array."""
        return self.labels(self.decided(image))

    def probabilities(self, image: Picture) -> Array:
        """[classes, H, W], in the order of `encoding.codes`."""
        self.check_has_classes()
        prepared, size = self.prepare(image)
        return np.stack(list(probability_planes(self.output(prepared), size)))

    # The steps of `predict`, for callers that overlap them or need more than its result.

    @abstractmethod
    def prepare(self, image: Picture) -> tuple[Tensor, tuple[int, int]]:
        """The model's input, and the image's own size."""

    @abstractmethod
    def output(self, prepared: Tensor) -> Tensor:
        """[1, channels, height, width]: logits or values, at any size."""

    def decide(self, output: Tensor, size: Sequence[int]) -> Array:
        """[*size, channels]: the classes' numbers, or values in their unit."""
        if isinstance(self.encoding, ClassEncoding):
            return _best_class(output, size)[0].permute(1, 2, 0).cpu().numpy()
        values = resize(self.encoding.task.decode(output), size)
        values = self.encoding.units(values[0].permute(1, 2, 0))
        return values.cpu().numpy().astype(self.encoding.dtype, copy=False)

    def decided(self, image: Picture, size: Sequence[int] | None = None) -> Array:
        prepared, own_size = self.prepare(image)
        return self.decide(self.output(prepared), size or own_size)

    def labels(self, decided: Array) -> Array:
        labels = self.encoding.table[decided[..., 0]] if isinstance(self.encoding, ClassEncoding) else decided
        return np.ascontiguousarray(labels[..., 0] if labels.shape[2] == 1 else labels)

    def check_has_classes(self) -> None:
        if not isinstance(self.encoding, ClassEncoding):
            raise UserError(f"this task predicts {self.encoding.kind}, and only classes have probabilities.")


def _best_class(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The arg max at `size`, one class at a time, so that memory does not grow with their number."""
    planes = logits.contiguous().split(1, 1)
    best = resize(planes[0], size).clone()
    numbers = torch.zeros_like(best, dtype=torch.uint8)
    for number, plane in enumerate(planes[1:], 1):
        candidate = resize(plane, size)
        numbers.masked_fill_(candidate > best, number)
        torch.maximum(best, candidate, out=best)
    return numbers


def probability_planes(logits: Tensor, size: Sequence[int]) -> Iterator[Array]:
    """The softmax at `size`, one class at a time."""
    planes = logits.contiguous().split(1, 1)
    log_total = reduce(torch.logaddexp, (resize(plane, size) for plane in planes))

    def probability(plane: Tensor) -> Array:
        shares = (resize(plane, size) - log_total).exp()
        return shares[0, 0].cpu().numpy()

    return map(probability, planes)
