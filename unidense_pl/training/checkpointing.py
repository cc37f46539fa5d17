"""When a training run validates, saves, and stops for a signal."""

import math
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins import CheckpointIO

from unidense_pl.checkpoints import BEST, FINAL, HEADER, LAST, read_checkpoint, write_checkpoint

UNFINISHED = 128 + signal.SIGTERM  # the exit status of a run that saved and stopped early


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own builds the whole file in memory first, and may unpickle what it reads."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()


class KeepCheckpoints(Callback):
    """Keeps `last` and `best` in `folder`. `last` is written only when all the work of its step is done.

    It validates at the end and every `val_check_interval` steps, counted from the start and not from a resume.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], save_minutes: float) -> None:
        self.folder = folder
        self.settings = settings
        self.save_seconds = 60 * save_minutes
        self.best = math.inf
        self.saved_at = 0.0
        self.signalled = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero and trainer.global_step and (self.folder / BEST).exists():
            self.best = read_checkpoint(self.folder / BEST)[HEADER]["validation_loss"]
        self.saved_at = time.monotonic()
        signal.signal(signal.SIGTERM, self._note_signal)  # Lightning's handler would stop without saving

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        interval = trainer.val_check_interval
        step = trainer.global_step
        on_interval = isinstance(interval, int) and step % interval == 0
        due = trainer.enable_validation and (on_interval or step == trainer.max_steps)
        trainer.val_check_batch = 1 if due else sys.maxsize
        if not due:
            self._save_last(trainer, module, step == trainer.max_steps)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        loss = module.validation["loss"]
        if trainer.is_global_zero and loss < self.best:
            self.best = loss
            header = module.header() | {"settings": self.settings, "validation_loss": loss}
            write_checkpoint(self.folder / BEST, {HEADER: header, "state_dict": module.state_dict()})
        self._save_last(trainer, module, True)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[HEADER] = module.header() | {"settings": self.settings}
        if stopped_early(trainer):
            checkpoint[HEADER]["steps"] = trainer.global_step  # so that it counts as finished
        # The rate, the data and the noise are functions of `global_step`, so the loops have nothing else to restore.
        del checkpoint["loops"]
        checkpoint["callbacks"].pop("Timer", None)  # `max_time` limits each job, not their sum

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.completed = checkpoint["global_step"]

    def _note_signal(self, *_: Any) -> None:
        self.signalled = True

    def _save_last(self, trainer: Trainer, module: Any, always: bool) -> None:
        flags = [self.signalled, time.monotonic() - self.saved_at >= self.save_seconds]
        stop, overdue = module.total(torch.tensor(flags, dtype=torch.float32, device=module.device)).tolist()
        if always or stop or overdue:
            trainer.save_checkpoint(self.folder / LAST)
            self.saved_at = time.monotonic()
        if stop and trainer.global_step < trainer.max_steps:
            if trainer.is_global_zero:
                print(f"\nStopped by SIGTERM and saved at step {trainer.global_step}. The same command resumes.")
            raise SystemExit(UNFINISHED)


class EndOnSigterm(Callback):
    """A test has nothing to save, and Lightning's handler would make it exit as if it had succeeded."""

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def stopped_early(trainer: Trainer) -> bool:
    """Whether `EarlyStopping` has ended the run for good. Any other stop, as by `max_time`, can be resumed."""
    reasons = (callback.stopping_reason for callback in trainer.early_stopping_callbacks)
    asked = any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)
    return asked and trainer.fit_loop.epoch_loop.done


def write_final(folder: Path) -> None:
    """The finished weights, without the optimizer's state."""
    content = read_checkpoint(folder / LAST)
    write_checkpoint(folder / FINAL, {key: content[key] for key in (HEADER, "state_dict")})
