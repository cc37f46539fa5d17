"""Moving and mirroring support images, so that thirty steps cannot simply learn ten of them by heart."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.tasks.task import Task


def jittered(
    task: Task, images: Tensor, labels: Tensor, shift: float, mirror: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Each moves by up to `shift` of its shorter side. What comes into view is a reflection, and has no label."""
    height, width = images.shape[-2:]
    most = int(shift * min(images.shape[-2:]))
    corners = torch.randint(2 * most + 1, (len(images), 2), generator=generator).tolist()
    flips = (torch.rand(len(images), generator=generator) < 0.5) & (mirror and task.flippable)
    flips = flips.to(images.device, non_blocking=images.is_cuda)

    def moved(padded: Tensor) -> Tensor:
        windows = (maps[:, y : y + height, x : x + width] for maps, (y, x) in zip(padded, corners, strict=True))
        crops = torch.stack(list(windows))
        return torch.where(flips[:, None, None, None], crops.flip(-1), crops)

    images = moved(F.pad(images, [most] * 4, "reflect"))
    labels = moved(F.pad(labels, [most] * 4, value=math.nan))
    return images, task.mirrored(labels, flips)
