"""From a config's `trainer` section to a Trainer that fits this machine and the stages."""

import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from unidense_pl.errors import UserError
from unidense_pl.hardware import best_device, has_bf16
from unidense_pl.training.checkpointing import AtomicCheckpointIO
from unidense_pl.training.dashboard import Dashboard

# The stages depend on these, so they are not settings.
FIXED_TRAINER = {
    "inference_mode": False,  # stage 3 takes gradients
    "use_distributed_sampler": False,  # the data module shares views out itself
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,  # they keep their own, and a `ModelCheckpoint` among the callbacks may add more
    "enable_progress_bar": False,
    "enable_model_summary": False,
    # The stages step their optimizers themselves.
    "accumulate_grad_batches": 1,
    # With these, part of the work would be kept as if it were the whole.
    "fast_dev_run": False,
    "overfit_batches": 0.0,
    "limit_train_batches": None,
    "limit_test_batches": None,
}
INSTEAD = {
    "accumulate_grad_batches": " To accumulate, lower --data.micro_batch.",
    "fast_dev_run": " For a quick trial, add --config smoke.yaml.",
    "limit_train_batches": " Use --trainer.max_steps.",
    "limit_test_batches": " Use --data.max_queries.",
}
say = rank_zero_only(print)


def check_trainer(options: Any) -> None:
    for key, value in FIXED_TRAINER.items():
        if options[key] != value:
            raise UserError(f"trainer.{key} cannot be changed: the stages depend on it.{INSTEAD.get(key, '')}")
    for key in ("max_epochs", "max_steps", "val_check_interval", "log_every_n_steps"):
        value = options[key]
        unset = value is None or (key, value) == ("max_steps", -1)
        if not unset and not (isinstance(value, int) and value > 0):
            raise UserError(f"trainer.{key} is {value}, and must be a whole number above 0.")
    if not 0 <= (options["gradient_clip_val"] or 0) < math.inf:
        raise UserError(f"trainer.gradient_clip_val is {options['gradient_clip_val']}, and must be 0 or more.")
    if options["gradient_clip_algorithm"] not in (None, "norm", "value"):
        raise UserError("trainer.gradient_clip_algorithm must be norm or value.")
    if options["precision"] not in (None, "bf16-mixed", "32-true", 32, "32"):
        raise UserError("trainer.precision must be bf16-mixed or 32-true: adaptation has no loss scaling.")


def check_monitors(options: dict[str, Any], module: object) -> None:
    """Lightning would stop at the first validation, perhaps hours in. The user's own code may log any name."""
    callbacks = _as_list(options["callbacks"])
    if not all(type(part).__module__.startswith(("lightning.", "unidense_pl.")) for part in (module, *callbacks)):
        return
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if monitor and not monitor.startswith(("val/loss", "train/", "step", "epoch", "lr-")):
            raise UserError(f"{type(callback).__name__} monitors {monitor}, which is not logged. Use val/loss.")


def make_trainer(
    options: dict[str, Any], folder: Path, callbacks: Sequence[Callback], loggers: Sequence[Logger]
) -> Trainer:
    if options["accelerator"] == "auto":
        options["accelerator"] = best_device().type
    device = torch.device("cpu") if options["accelerator"] == "cpu" else best_device()
    if options["precision"] == "bf16-mixed" and not has_bf16(device):
        say(f"This {device.type.upper()} has no native bf16, so the run is in fp32.", flush=True)
        options["precision"] = "32-true"
    if options["strategy"] == "ddp":
        # Ranks of stage 3 meet only at the end, and may have hours more or less to do.
        options["strategy"] = DDPStrategy(gradient_as_bucket_view=True, timeout=timedelta(hours=6))
    options["callbacks"] = [*_as_list(options["callbacks"]), Dashboard(folder), *callbacks]
    options["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in options["callbacks"])
    options["plugins"] = [*_as_list(options["plugins"]), AtomicCheckpointIO()]
    options["logger"] = [*_as_list(options["logger"]), *loggers] or False
    options["default_root_dir"] = options["default_root_dir"] or folder
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"the trainer settings do not work: {error}") from error


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
