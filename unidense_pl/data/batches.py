"""Batches of views, and reading those that an episode or a validation asks for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unidense_pl.data.episodes import Episode, Request
from unidense_pl.data.members import Pixels
from unidense_pl.data.shards import Split
from unidense_pl.tasks.benchmark import IMAGE, BenchmarkTask


class Views(NamedTuple):
    """Views of one set of images, as their files' numbers. They become labels on the device that needs them."""

    keys: list[str]
    files: dict[str, Tensor]  # [B, channels, H, W]
    flips: Tensor  # [B]: whose pixels have been flipped left to right
    image_set: int = 0

    @classmethod
    def stacked(
        cls, keys: list[str], views: Iterable[Mapping[str, Pixels]], flips: list[bool], image_set: int
    ) -> "Views":
        """Each view is copied as it comes, while it is in the processor's cache, and its memory serves the next."""
        arrays: dict[str, Pixels] = {}
        for row, (view, flip) in enumerate(zip(views, flips, strict=True)):
            for file, pixels in view.items():
                planes = np.atleast_3d(pixels).transpose(2, 0, 1)
                if file not in arrays:
                    arrays[file] = np.empty((len(keys), *planes.shape), planes.dtype)
                arrays[file][row] = planes[..., ::-1] if flip else planes
        files = {file: torch.from_numpy(array) for file, array in arrays.items()}
        return cls(keys, files, torch.tensor(flips), image_set)

    @classmethod
    def joined(cls, parts: Sequence["Views"]) -> "Views":
        if len(parts) == 1:
            return parts[0]
        keys = [key for part in parts for key in part.keys]
        files = {file: torch.cat([part.files[file] for part in parts]) for file in parts[0].files}
        return cls(keys, files, torch.cat([part.flips for part in parts]), parts[0].image_set)

    def take(self, rows: slice) -> "Views":
        files = {file: maps[rows] for file, maps in self.files.items()}
        return Views(self.keys[rows], files, self.flips[rows], self.image_set)

    def images(self) -> Tensor:
        return self.files[IMAGE] / 255

    def labels(self, task: BenchmarkTask) -> Tensor:
        return task.kind.mirrored(task.labels(self.files), self.flips)


def read_views(splits: Mapping[str, Split], size: int, item: Request | Episode[Request] | None) -> Any:
    """`Views` for a request, alone or in an episode."""
    if item is None:
        return None
    if isinstance(item, Episode):
        return item._replace(support=read_views(splits, size, item.support), query=read_views(splits, size, item.query))
    split = splits[item.split]
    views = (split.read(row, item.files, size) for row in item.rows)
    return Views.stacked([split.key(row) for row in item.rows], views, item.flips, item.image_set)
