"""Scores, pooled over all the pixels that they are shown. Each takes decoded predictions and labels with NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from unidense_pl.tasks.benchmark import MEAN_IOU
from unidense_pl.tasks.task import Classes, Task, labelled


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

    def pixels(self, prediction: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`terms` for labels with NaN."""
        return self.terms(prediction.float(), labels.nan_to_num(), labelled(labels))

    def update(self, prediction: Tensor, labels: Tensor) -> None:
        numerator, denominator = self.pixels(prediction, labels)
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


class AbsoluteError(PixelRatio):
    """The mean over labelled pixels."""

    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return (prediction - labels).abs().mean(1, keepdim=True) * valid, valid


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


class RootMeanSquareAngle(Angle):
    def terms(self, prediction: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        degrees, valid = super().terms(prediction, labels, valid)
        return degrees.square(), valid

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class ClassIoU(Metric):
    """For labels that hold the numbers of classes: each one's IoU, or NaN if no label shows it."""

    full_state_update = False
    higher_is_better = True
    confusion: Tensor  # [true class, predicted class]

    def __init__(self, classes: int) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("confusion", torch.zeros(classes, classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, prediction: Tensor, labels: Tensor) -> None:
        valid = labelled(labels)
        cells = labels[valid].long() * len(self.confusion) + prediction[valid].long()
        self.confusion += cells.bincount(minlength=self.confusion.numel()).view_as(self.confusion)

    def counts(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each class, the pixels that are found, that have it as their label, and that have it predicted."""
        confusion = self.confusion.double()
        return confusion.diagonal(), confusion.sum(1), confusion.sum(0)

    def compute(self) -> Tensor:
        found, true, predicted = self.counts()
        return torch.where(true > 0, found / (true + predicted - found), torch.nan)


METRICS: dict[str, type[PixelRatio]] = {
    MEAN_IOU: IoU,
    "mae": AbsoluteError,
    "true_rmse": RootMeanSquare,
    "true_angle": Angle,
    "benchmark_rmse": BenchmarkError,
    "benchmark_merr": BenchmarkAngle,
}


def new_metric(name: str, task: Task) -> Metric:
    """The metric that a benchmark calls `name`."""
    return ClassIoU(task.channels) if isinstance(task, Classes) else METRICS[name]()


def _degrees(first: Tensor, second: Tensor) -> Tensor:
    cosine = (F.normalize(first.double(), dim=1) * F.normalize(second.double(), dim=1)).sum(1, keepdim=True)
    return cosine.clamp(-1, 1).acos().rad2deg()
