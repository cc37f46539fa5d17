"""Reading the views that a plan asks for, in a DataLoader's workers."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from unidense_pl.data.episodes import Episode, Request
from unidense_pl.data.shards import Split
from unidense_pl.data.views import Pixels
from unidense_pl.errors import UserError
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


class _Reader(Dataset[Any]):
    def __init__(self, splits: Mapping[str, Split], size: int) -> None:
        self.splits, self.size = splits, size

    def __getitem__(self, step: Step) -> list[Any] | UserError:
        try:
            return [self._read(item) for item in step]
        except UserError as error:  # raised in a worker, its message would be buried in a traceback
            return error

    def _read(self, item: Request | Episode[Request] | None) -> Any:
        if item is None:
            return None
        if isinstance(item, Episode):
            return item._replace(support=self._read(item.support), query=self._read(item.query))
        split = self.splits[item.split]
        views = [split.read(row, item.kinds, self.size) for row in item.rows]
        files = {kind: _stack([view[kind] for view in views], item.flips) for kind in item.kinds}
        return Views([split.key(row) for row in item.rows], files, torch.tensor(item.flips))


def _stack(maps: list[Pixels], flips: list[bool]) -> Tensor:
    planes = [np.atleast_3d(pixels).transpose(2, 0, 1) for pixels in maps]
    stacked = np.empty((len(planes), *planes[0].shape), planes[0].dtype)  # np.stack would keep channels last
    for target, source, flip in zip(stacked, planes, flips, strict=True):
        target[:] = source[..., ::-1] if flip else source
    return torch.from_numpy(stacked)


class _Plan:
    def __init__(self, steps: Callable[[], Iterator[Step]]) -> None:
        self.steps = steps

    def __iter__(self) -> Iterator[Step]:
        steps = self.steps()
        yield next(steps, [])  # a rank with nothing to do still takes one step, to meet the others in DDP's calls
        yield from steps


def loader(
    splits: Mapping[str, Split], size: int, steps: Callable[[], Iterator[Step]], workers: int
) -> DataLoader[Any]:
    """Yields for each step a list of `Views` or of `Episode[Views]`, or the `UserError` that reading them met."""
    return DataLoader(
        _Reader(splits, size),
        batch_size=None,
        sampler=_Plan(steps),
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=torch.cuda.is_available(),
        worker_init_fn=_outlast_sigterm,
    )


def _unchanged(item: Any) -> Any:
    return item


def _outlast_sigterm(_: int) -> None:
    """Schedulers signal every process of a job, and a dead worker would stop the trainer before it has saved."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent_only() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent_only, daemon=True).start()
