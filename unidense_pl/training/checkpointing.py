"""When a training run validates, saves, and stops for a signal."""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities import rank_zero_only

from unidense_pl.checkpoints import BEST, FINAL, HEADER, LAST, read_checkpoint, read_header, write_checkpoint
from unidense_pl.training.checkpoint_files import IN_BACKGROUND

UNFINISHED = 128 + signal.SIGTERM  # the exit status of a run that saved and stopped early
STOPPING = signal.SIGTERM, signal.SIGINT
STDOUT = 1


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
        self.signals: set[int] = set()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero and trainer.global_step and (self.folder / BEST).exists():
            self.best = read_header(self.folder / BEST)["validation_loss"]
        self.saved_at = time.monotonic()
        if module.seconds_before_steps:  # that work is saved after the first step, and counts towards `max_time`
            self.saved_at = -math.inf
            for timer in (callback for callback in trainer.callbacks if isinstance(callback, Timer)):
                timer.load_state_dict({"time_elapsed": {"train": module.seconds_before_steps}})
        for number in STOPPING:
            signal.signal(number, self._note_signal)  # Lightning would stop without saving
        if trainer.received_sigterm:  # just before this, so there is nothing to save yet
            raise SystemExit(UNFINISHED)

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
            content = {HEADER: header, "state_dict": module.state_dict()}
            trainer.strategy.checkpoint_io.save_checkpoint(content, self.folder / BEST, _storage_options(module))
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

    def _note_signal(self, number: int, _: object) -> None:
        self.signals.add(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            _say_now("Saving after this step. Ctrl-C again stops at once.")

    def _save_last(self, trainer: Any, module: Any, always: bool) -> None:
        flags = [time.monotonic() - self.saved_at >= self.save_seconds, *(n in self.signals for n in STOPPING)]
        overdue, *signalled = module.total(torch.tensor(flags, dtype=torch.float32, device=module.device)).tolist()
        stop = next((number for number, ranks in zip(STOPPING, signalled, strict=True) if ranks), None)
        at_end = stop or trainer.global_step == trainer.max_steps
        if always or stop or overdue:
            trainer.save_checkpoint(self.folder / LAST, storage_options=None if at_end else _storage_options(module))
            self.saved_at = time.monotonic()
        trainer.strategy.checkpoint_io.wait(leaving=sys.maxsize)  # so that a failed write stops the run now
        if stop and trainer.global_step < trainer.max_steps:
            _say_now(f"Stopped by {stop.name} and saved at step {trainer.global_step}. The same command resumes.")
            raise SystemExit(128 + stop)


def _storage_options(module: Any) -> dict[str, bool] | None:
    """On a CPU, a copy to write from would double the memory."""
    return None if module.device.type == "cpu" else IN_BACKGROUND


@rank_zero_only
def _say_now(text: str) -> None:
    """Past Python's buffers, which a signal may find in use. Ctrl-C may also have ended whoever read the output."""
    with suppress(OSError):
        os.write(STDOUT, f"\n{text}\n".encode())


class EndOnSignal(Callback):
    """A test has saved its finished episodes. Lightning would report SIGTERM as a success, and Ctrl-C as an error."""

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            _say_now("Stopped. The same command goes on after the episodes that have finished.")
            signal.signal(signal.SIGINT, signal.default_int_handler)  # which Lightning has just taken away
            raise SystemExit(128 + signal.SIGINT)

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def stopped_early(trainer: Trainer) -> bool:
    """Whether `EarlyStopping` has ended the run for good. Any other stop, as by `max_time`, can be resumed."""
    reasons = (callback.stopping_reason for callback in trainer.early_stopping_callbacks)
    asked = any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)
    return asked and trainer.fit_loop.epoch_loop.done


def write_final(folder: Path) -> None:
    """The finished weights, without the optimizer's state."""
    write_checkpoint(folder / FINAL, read_checkpoint(folder / LAST, with_optimizer=False))
