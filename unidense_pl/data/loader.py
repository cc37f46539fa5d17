"""A DataLoader that follows a plan of steps, and that lets a run save when it is told to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from unidense_pl.data.taskonomy.files import MAX_SIZE, MIN_SIZE
from unidense_pl.errors import UserError
from unidense_pl.parallel import cores

Steps = Callable[[], Iterator[Sequence[Any]]]


class StreamedData(LightningDataModule):
    def __init__(self, workers: int | None, size: int | None, **counts: object) -> None:
        """Those of `counts` that are whole numbers must be positive."""
        super().__init__()
        self.workers = workers
        for name, value in (counts | {"workers": workers, "size": size}).items():
            if type(value) is int and value < (least := 0 if name in ("workers", "seed") else 1):
                raise UserError(f"data.{name} is {value}, and must be at least {least}.")
        if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
            raise UserError(f"data.size is {size}, and must be from {MIN_SIZE} to {MAX_SIZE}.")

    def share(self, name: str, count: int) -> slice:
        """This rank's part of the `count` items that the setting `name` asks for in a step."""
        assert self.trainer is not None
        if count < (ranks := self.trainer.world_size):
            raise UserError(f"{ranks} ranks cannot share data.{name} = {count}. Raise it, or use fewer devices.")
        return slice(self.trainer.global_rank, None, ranks)

    def stream(self, read: Callable[[Any], Any], steps: Steps) -> DataLoader[Any]:
        assert self.trainer is not None
        on_cpu = self.trainer.strategy.root_device.type == "cpu"  # where the model needs the cores
        automatic = 0 if on_cpu else max(1, min(4, cores() // self.trainer.num_devices - 1))
        return loader(read, steps, automatic if self.workers is None else self.workers)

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


def loader(read: Callable[[Any], Any], steps: Steps, workers: int) -> DataLoader[Any]:
    """Yields for each step what `read` makes of its items, or the `UserError` that reading them met."""
    return DataLoader(
        _Reader(read),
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
