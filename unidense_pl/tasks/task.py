"""The kinds of dense task.

Shapes: B images, C output channels. Labels are floats of [B, channels, H, W], with NaN where a pixel has none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.hardware import numbers_beside


def labelled(labels: Tensor) -> Tensor:
    """[B, 1, H, W]: where a pixel has a label."""
    return ~labels.isnan().any(1, keepdim=True)


@dataclass(frozen=True)
class Task(ABC):
    channels: int
    flippable: bool = field(default=True, kw_only=True)  # False if what a mirror does to the labels is unknown

    @abstractmethod
    def pixel_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """[B, 1, H, W], for labels without NaN."""

    @abstractmethod
    def decode(self, output: Tensor) -> Tensor:
        """The network's output as labels."""

    @abstractmethod
    def constant(self, labels: Tensor) -> Tensor:
        """[channels, 1, 1]: the prediction that does best on these labels without looking at an image."""

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """[B]: each image's mean over its labelled pixels, so that a batch splits exactly."""
        valid = labelled(labels)
        losses = self.pixel_loss(output.float(), labels.nan_to_num()) * valid
        return losses.sum((1, 2, 3)) / valid.sum((1, 2, 3)).clamp_min(1)

    def targets(self, labels: Tensor) -> Tensor:
        """[B, C, H, W]: what a linear solve should output, and zero where there is no label."""
        return labels.nan_to_num()

    def pixel_weights(self, labels: Tensor) -> Tensor:
        """[B, 1, H, W]: how much each pixel counts in a linear solve."""
        return labelled(labels).float()

    def mirrored(self, labels: Tensor, flipped: Tensor) -> Tensor:
        """Put right the values of labels whose pixels were flipped left to right. `flipped` is [B]."""
        return labels


@dataclass(frozen=True)
class Values(Task):
    """Regression. `odd_channels` hold the x part of a direction, in [0, 1], which a mirror turns round."""

    low: float = 0.0
    high: float = 1.0
    odd_channels: tuple[int, ...] = ()

    def pixel_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return (output - labels).abs().mean(1, keepdim=True)

    def decode(self, output: Tensor) -> Tensor:
        return output.clamp(self.low, self.high)

    def constant(self, labels: Tensor) -> Tensor:
        by_channel = labels.transpose(0, 1).flatten(1)
        return by_channel.nanmedian(1).values.nan_to_num()[:, None, None]

    def mirrored(self, labels: Tensor, flipped: Tensor) -> Tensor:
        if not self.odd_channels:
            return labels
        odd = numbers_beside(flipped, [channel in self.odd_channels for channel in range(self.channels)])
        return torch.where((flipped[:, None] & odd)[..., None, None], 1 - labels, labels)


@dataclass(frozen=True)
class Strengths(Values):
    """Values that are mostly one level. Their median is that level nearly everywhere, so the mean is learned."""

    def pixel_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        # Going past an end of the range costs nothing where the label is at that end, which lets edges be steep.
        past_end = ((labels <= self.low) & (output < labels)) | ((labels >= self.high) & (output > labels))
        return (output - labels).masked_fill(past_end, 0).square().mean(1, keepdim=True)


@dataclass(frozen=True)
class Masks(Task):
    """Independent binary maps, each set where its probability passes `threshold`."""

    threshold: float = 0.5

    def pixel_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(output, labels, reduction="none").mean(1, keepdim=True)

    def decode(self, output: Tensor) -> Tensor:
        return (output.sigmoid() > self.threshold).float()

    def constant(self, labels: Tensor) -> Tensor:
        return labels.new_ones(self.channels, 1, 1)  # an empty mask has an IoU of zero


@dataclass(frozen=True)
class Classes(Task):
    """One of C classes for each pixel. The label's one channel holds its number; `weights` has one for each class."""

    weights: tuple[float, ...] | None = None

    def pixel_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        weights = None if self.weights is None else _kept(self.weights, output.device)
        return F.cross_entropy(output, labels[:, 0].long(), weights, reduction="none")[:, None]

    def decode(self, output: Tensor) -> Tensor:
        return output.max(1, keepdim=True).indices.float()

    def constant(self, labels: Tensor) -> Tensor:
        counts = labels[labelled(labels)].long().bincount(minlength=1)
        return counts.argmax().float().view(1, 1, 1)

    def targets(self, labels: Tensor) -> Tensor:
        return (labels == torch.arange(self.channels, device=labels.device)[:, None, None]).float()

    def pixel_weights(self, labels: Tensor) -> Tensor:
        valid = super().pixel_weights(labels)
        if self.weights is None:
            return valid
        return valid * _kept(self.weights, labels.device)[labels.nan_to_num().long()]


@cache
def _kept(weights: tuple[float, ...], device: torch.device) -> Tensor:
    """Sent to the device once, since a step that is replayed as a CUDA graph cannot read the host's memory."""
    with torch.inference_mode(False):
        return torch.tensor(weights, dtype=torch.float32).to(device, non_blocking=device.type == "cuda")
