"""A quarter of each image, which is all that a training step needs to decode and score.

`corners` is [B, 2]: whether an image's quarter is a lower one, and whether it is a right one. Unlike a window that may
lie anywhere, a random quarter holds the pixels at an image's rim as often as those in its middle.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def random_corners(count: int, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    corners = torch.rand(count, 2, generator=generator) < 0.5
    return corners.to(device, non_blocking=device.type == "cuda")


def at_corners(maps: Tensor, corners: Tensor | None, size: Sequence[int]) -> Tensor:
    """A window of `size` from each map. Without `corners`, the whole maps."""
    if corners is None:
        return maps
    rows, columns = size
    lower, right = corners.T[..., None, None, None]
    band = torch.where(lower, maps[:, :, -rows:], maps[:, :, :rows])
    return torch.where(right, band[..., -columns:], band[..., :columns])
