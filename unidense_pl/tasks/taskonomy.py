"""The benchmark's ten tasks and five folds: how each label follows from Taskonomy's files, and how it is scored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric

from unidense_pl.tasks import metrics
from unidense_pl.tasks.task import Masks, Task, Values

HOLE = 64500  # Euclidean depths from here up are holes in the mesh
CLASSES = {
    "chair": 3,
    "couch": 4,
    "plant": 5,
    "bed": 6,
    "table": 7,
    "tv": 9,
    "microwave": 10,
    "oven": 11,
    "sink": 13,
    "refrigerator": 14,
    "clock": 16,
    "vase": 17,
}
ERRORS: dict[str, Callable[[], Metric]] = {
    "benchmark_rmse": metrics.BenchmarkError,
    "true_rmse": metrics.RootMeanSquare,
}


@dataclass(frozen=True)
class BenchmarkTask:
    """A task whose labels are `encode` of the values in the files of `kind`."""

    name: str
    short: str
    fold: int
    task: Task
    kind: str
    encode: Callable[[Tensor], Tensor]
    masked: bool = False
    metrics: Mapping[str, Callable[[], Metric]] = field(default_factory=lambda: ERRORS)  # the benchmark's is first
    classes: Mapping[str, int] = field(default_factory=dict)  # if any, few-shot learning takes them one at a time

    @property
    def kinds(self) -> set[str]:
        return {"rgb", self.kind, *(["depth_euclidean"] if self.masked else [])}

    def labels(self, files: Mapping[str, Tensor]) -> Tensor:
        """Labels in [0, 1], NaN where masked, from the files' integers as [B, channels, H, W]."""
        labels = self.encode(files[self.kind].float())
        return labels.masked_fill_(files["depth_euclidean"].float() >= HOLE, math.nan) if self.masked else labels

    def only(self, name: str | None) -> "BenchmarkTask":
        """One class against the rest; the whole task for None."""
        if name is None:
            return self
        value = self.classes[name]
        return replace(
            self, task=replace(self.task, channels=1), encode=partial(_binary_maps, (value,)), classes={name: value}
        )


def _ramps(x: Tensor, lows: list[float], highs: list[float]) -> Tensor:
    low, high = (x.new_tensor(bounds)[:, None, None] for bounds in (lows, highs))
    return (x - low).div_(high - low).clamp_(0, 1)


def _binary_maps(values: tuple[int, ...], ids: Tensor) -> Tensor:
    maps = ids.new_empty(len(ids), len(values), *ids.shape[-2:])
    return torch.eq(ids, ids.new_tensor(values)[:, None, None], out=maps)


def _depth(knots: list[float], depth: Tensor) -> Tensor:
    return _ramps(depth.log1p() / math.log(65536), knots[:-1], knots[1:])


def _saturating(limits: list[float], values: Tensor) -> Tensor:
    return _ramps(values / 65536, [0.0] * len(limits), limits)


def _bytes(channels: int, values: Tensor) -> Tensor:
    return values[:, :channels] / 255


def _filter(x: Tensor, taps: list[float], dim: int) -> Tensor:
    """Correlate along one axis, after padding each side with its outermost pixels in their own order."""
    pad = len(taps) // 2
    size = x.shape[dim]
    x = torch.cat([x.narrow(dim, 0, pad), x, x.narrow(dim, size - pad, pad)], dim)
    total = x.narrow(dim, 0, size) * taps[0]
    for start, tap in enumerate(taps[1:], 1):  # not a convolution, which autocast or TF32 would round
        total.add_(x.narrow(dim, start, size), alpha=tap)
    return total


def _texture_edges(rgb: Tensor) -> Tensor:
    grey = rgb.sum(1, keepdim=True)
    grey = grey - grey[..., :1, :1]  # a flat image then has no edges, instead of magnified rounding errors
    blurred = []
    for radius, sigma in ((1, 1), (5, 2), (9, 3)):
        gaussian = [math.exp(-(x**2) / (2 * sigma**2)) for x in range(-radius, radius + 1)]
        blurred.append(_filter(_filter(grey, gaussian, 2), gaussian, 3))
    scales = torch.cat(blurred, 1)
    across, down = (_filter(_filter(scales, [-1, 0, 1], a), [1, 2, 1], b) for a, b in ((3, 2), (2, 3)))
    magnitude = across.square_().addcmul_(down, down).sqrt_()
    return magnitude.div_(0.4 * magnitude.amax((2, 3), keepdim=True).clamp_min(1e-6)).clamp_(0, 1)


TASKS = {
    task.name: task
    for task in (
        BenchmarkTask(
            "segment_semantic", "SS", 1, Masks(len(CLASSES), threshold=0.2),
            "segment_semantic", partial(_binary_maps, tuple(CLASSES.values())),
            metrics={"miou": metrics.IoU}, classes=CLASSES,
        ),
        BenchmarkTask(
            "normal", "SN", 1, Values(3, odd_channels=(0,)),
            "normal", partial(_bytes, 3),
            metrics={"benchmark_merr": metrics.BenchmarkAngle, "true_angle": metrics.Angle},
        ),
        BenchmarkTask(
            "depth_euclidean", "ED", 2, Values(5),
            "depth_euclidean", partial(_depth, [0.42, 0.62, 0.64, 0.68, 0.70, 1.0]), masked=True,
        ),
        BenchmarkTask("depth_zbuffer", "ZD", 2, Values(1), "depth_zbuffer", partial(_depth, [0.4, 1.0]), masked=True),
        BenchmarkTask("edge_texture", "TE", 3, Values(3), "rgb", _texture_edges),
        BenchmarkTask(
            "edge_occlusion", "OE", 3, Values(5),
            "edge_occlusion", partial(_saturating, [0.0005, 0.001, 0.002, 0.003, 0.01]), masked=True,
        ),
        BenchmarkTask("keypoints2d", "K2", 4, Values(1), "keypoints2d", partial(_saturating, [0.005])),
        BenchmarkTask("keypoints3d", "K3", 4, Values(1), "keypoints3d", partial(_saturating, [1.0]), masked=True),
        BenchmarkTask("reshading", "RS", 5, Values(1), "reshading", partial(_bytes, 1)),
        BenchmarkTask(
            "principal_curvature", "PC", 5, Values(2),
            "principal_curvature", partial(_bytes, 2), masked=True,
        ),
    )
}  # fmt: skip


def base_tasks(fold: int) -> list[BenchmarkTask]:
    return [task for task in TASKS.values() if task.fold != fold]


def novel_tasks(fold: int) -> list[BenchmarkTask]:
    return [task for task in TASKS.values() if task.fold == fold]
