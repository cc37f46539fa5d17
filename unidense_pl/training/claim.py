"""One command at a time in a run's folder."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from unidense_pl.errors import UserError
from unidense_pl.locks import sole_writer


class ClaimFolder(Callback):
    """The first rank locks `folder` until `held` is closed, and calls `begin`. If either refuses, all ranks stop."""

    def __init__(self, folder: Path, held: ExitStack, begin: Callable[[], None]) -> None:
        self.folder = folder
        self.held = held
        self.begin = begin

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refusal = None
        if trainer.is_global_zero:
            try:
                self.held.enter_context(sole_writer(self.folder))
                self.begin()
            except (UserError, OSError) as error:
                refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise UserError(refusal)
