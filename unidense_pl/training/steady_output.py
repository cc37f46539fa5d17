"""Output that cannot cost a checkpoint. A signal to a whole job also ends W&B's process, and whoever reads a pipe."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from unidense_pl.errors import first_line
from unidense_pl.progress import announce

LOGGING = "log_metrics", "log_image", "save", "finalize", "after_save_checkpoint"


def steady_logger(logger: Logger) -> Logger:
    """The same logger, which does nothing from its first failure on."""
    methods = [name for name in LOGGING if hasattr(logger, name)]

    def attempt(method: Callable[..., None], *arguments: Any, **options: Any) -> None:
        try:
            method(*arguments, **options)
        except Exception as error:
            for name in methods:
                setattr(logger, name, lambda *_, **__: None)
            announce(f"{type(logger).__name__} failed ({first_line(error)}), so this job goes on without it.")

    for name in methods:
        setattr(logger, name, partial(attempt, getattr(logger, name)))
    return logger


def end_wandb(_: object, error: BaseException | None, __: object) -> None:
    """As a context's exit. Left to itself, W&B would print a traceback at the very end if its process has gone."""
    import wandb

    with suppress(Exception):
        wandb.teardown(exit_code=int(error is not None))


@contextmanager
def steady_streams() -> Iterator[None]:
    with redirect_stdout(_SteadyStream(sys.stdout)), redirect_stderr(_SteadyStream(sys.stderr)):
        yield


class _SteadyStream:
    """Once nobody reads it, it writes to nowhere."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
