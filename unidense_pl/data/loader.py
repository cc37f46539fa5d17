"""DataLoaders that follow a plan of steps or a stream, and that let a run save when it is told to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from unidense_pl.data.batches import Views
from unidense_pl.data.members import MAX_SIZE, MIN_SIZE
from unidense_pl.data.stream import Stream
from unidense_pl.errors import UserError
from unidense_pl.parallel import PROCESSES, cores

MOST_WORKERS = 4  # for each rank, unless the user asks for more

Steps = Callable[[], Iterator[Sequence[Any]]]


class StreamedData(LightningDataModule):
    def __init__(self, workers: int | None, size: int | None, **counts: object) -> None:
        """Those of `counts` that are whole numbers must be positive."""
        super().__init__()
        self.workers = workers
        for name, value in (counts | {"workers": workers, "size": size}).items():
            least = 0 if name in ("workers", "seed") else 1
            if type(value) is int and value < least:
                raise UserError(f"data.{name} is {value}, and must be at least {least}.")
        if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
            raise UserError(f"data.size is {size}, and must be from {MIN_SIZE} to {MAX_SIZE}.")

    def share(self, name: str, count: int) -> slice:
        """This rank's part of the `count` items that the setting `name` asks for in a step."""
        assert self.trainer is not None
        ranks = self.trainer.world_size
        if count < ranks:
            raise UserError(f"{ranks} ranks cannot share data.{name} = {count}. Raise it, or use fewer devices.")
        return slice(self.trainer.global_rank, None, ranks)

    def worker_count(self) -> int:
        assert self.trainer is not None
        if self.workers is not None:
            return self.workers
        if self.trainer.strategy.root_device.type == "cpu":  # the model needs the cores
            return 0
        spare_cores = cores() // self.trainer.num_devices - 1
        return max(1, min(MOST_WORKERS, spare_cores))

    def planned(self, read: Callable[[Any], Any], steps: Steps) -> DataLoader[Any]:
        return plan_loader(read, steps, self.worker_count())

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, UserError):
            raise batch
        return batch


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, step: Sequence[Any]) -> list[Any] | UserError:
        try:
            return list(map(self.read, step))
        except UserError as error:  # raised in a worker, its message would be buried in a traceback
            return error


class _Plan:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    def __iter__(self) -> Iterator[Sequence[Any]]:
        steps = self.steps()
        yield next(steps, [])  # a rank with nothing to do still takes one step, to meet the others in DDP's calls
        yield from steps


def plan_loader(read: Callable[[Any], Any], steps: Steps, workers: int) -> DataLoader[Any]:
    """Yields for each step what `read` makes of its items, or the `UserError` that reading them met."""
    return _loader(_Reader(read), workers, sampler=_Plan(steps), pin_memory=torch.cuda.is_available())


def _loader(dataset: Dataset[Any], workers: int, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        multiprocessing_context=PROCESSES if workers else None,
        worker_init_fn=_outlast_signals,
        **options,
    )


@dataclass
class _Lanes(IterableDataset[list[Views] | UserError]):
    """Each worker reads its own run of the lanes."""

    stream: Stream
    first_step: int
    lanes: Sequence[int]

    def __iter__(self) -> Iterator[list[Views] | UserError]:
        worker = get_worker_info()
        lanes = self.lanes if worker is None else np.array_split(self.lanes, worker.num_workers)[worker.id].tolist()
        try:
            yield from self.stream.steps(self.first_step, lanes)
        except UserError as error:
            yield error


@dataclass
class StreamLoader:
    """Yields for each step a rank's `lanes` of the stream, or the `UserError` that reading them met."""

    stream: Stream
    first_step: Callable[[], int]  # asked only when reading starts, by which time a resumed run knows its step
    lanes: Sequence[int]
    workers: int

    def __iter__(self) -> Iterator[list[Views] | UserError]:
        workers = min(self.workers, len(self.lanes))
        dataset = _Lanes(self.stream, self.first_step(), self.lanes)
        parts = iter(_loader(dataset, workers))
        while True:
            step = list(islice(parts, max(1, workers)))  # the workers take turns, in their order
            errors = [part for part in step if isinstance(part, UserError)]
            yield errors[0] if errors else [Views.joined(same_set) for same_set in zip(*step, strict=True)]


def _unchanged(item: Any) -> Any:
    return item


def _outlast_signals(_: int) -> None:
    """Schedulers and Ctrl-C signal all of a job's processes. A dead worker would stop the trainer before it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent_only() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent_only, daemon=True).start()
