"""Scores, pooled over all the pixels that they are shown. Each takes decoded predictions and labels with NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from unidense_pl.tasks.task import labelled


class PixelRatio(Metric):
    """One sum over pixels divided by another."""

    full_state_update = False
    higher_is_better: bool | None = False
    numerator: Tensor
    denominator: Tensor

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # one rank scores all the queries of an episode
        for name in ("numerator", "denominator"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """What each pixel adds to the two sums."""
        raise NotImplementedError

    def update(self, prediction: Tensor, labels: Tensor) -> None:
        numerator, denominator = self.terms(prediction.float(), labels.nan_to_num(), labelled(labels))
        self.numerator += numerator.sum(dtype=torch.float64)
        self.denominator += denominator.sum(dtype=torch.float64)

    def compute(self) -> Tensor:
        return self.numerator / self.denominator.clamp_min(1)


class IoU(PixelRatio):
    higher_is_better = True

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return prediction * labels * valid, torch.maximum(prediction, labels) * valid


class BenchmarkError(PixelRatio):
    """The benchmark's "RMSE": the mean absolute error, with masked pixels counted as no error."""

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return (prediction - labels).abs().mean(1, keepdim=True) * valid, torch.ones_like(valid)


class RootMeanSquare(PixelRatio):
    """The true RMSE, over labelled pixels."""

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return (prediction - labels).square().mean(1, keepdim=True) * valid, valid

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class BenchmarkAngle(PixelRatio):
    """The benchmark's "mErr": degrees between normals that are still in their [0, 1] encoding."""

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return _degrees(prediction, labels) * valid, torch.ones_like(valid)


class Angle(PixelRatio):
    """Degrees between decoded normals. A hole's label decodes to no direction and is left out."""

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        prediction = 2 * prediction - 1
        labels = 2 * labels - 1
        valid = valid & (labels.square().sum(1, keepdim=True) > 0.25)
        return _degrees(prediction, labels) * valid, valid


def _degrees(first: Tensor, second: Tensor) -> Tensor:
    cosine = (F.normalize(first.double(), dim=1) * F.normalize(second.double(), dim=1)).sum(1, keepdim=True)
    return cosine.clamp(-1, 1).acos().rad2deg()
