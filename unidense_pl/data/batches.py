"""Reading the views that a plan asks for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unidense_pl.data.episodes import Episode, Request
from unidense_pl.data.shards import Split
from unidense_pl.data.taskonomy.files import Pixels
from unidense_pl.tasks.taskonomy import BenchmarkTask

Step = Sequence[Request | Episode[Request]]


class Views(NamedTuple):
    """Views as their files' integers. They become images and labels on the device that needs them."""

    keys: list[str]
    files: dict[str, Tensor]  # [B, channels, H, W]
    flips: Tensor  # [B]: whose pixels have been flipped left to right

    def images(self) -> Tensor:
        return self.files["rgb"] / 255

    def labels(self, task: BenchmarkTask) -> Tensor:
        return task.task.mirrored(task.labels(self.files), self.flips)


def read_views(splits: Mapping[str, Split], size: int, item: Request | Episode[Request] | None) -> Any:
    """`Views` for a request, alone or in an episode."""
    if item is None:
        return None
    if isinstance(item, Episode):
        return item._replace(support=read_views(splits, size, item.support), query=read_views(splits, size, item.query))
    split = splits[item.split]
    views = [split.read(row, item.kinds, size) for row in item.rows]
    files = {kind: _stack([view[kind] for view in views], item.flips) for kind in item.kinds}
    return Views([split.key(row) for row in item.rows], files, torch.tensor(item.flips))


def _stack(maps: list[Pixels], flips: list[bool]) -> Tensor:
    planes = [np.atleast_3d(pixels).transpose(2, 0, 1) for pixels in maps]
    stacked = np.empty((len(planes), *planes[0].shape), planes[0].dtype)  # np.stack would keep channels last
    for target, source, flip in zip(stacked, planes, flips, strict=True):
        target[:] = source[..., ::-1] if flip else source
    return torch.from_numpy(stacked)
