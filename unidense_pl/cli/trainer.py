"""From a config's `trainer` section to a Trainer that fits this machine and the stages."""

import math
import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from unidense_pl.errors import UserError
from unidense_pl.hardware import chosen_device, has_bf16, usable_gpus
from unidense_pl.training.checkpoint_files import CheckpointFiles
from unidense_pl.training.dashboard import Dashboard
from unidense_pl.training.steady_output import steady_logger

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
    if any(word in str(options["strategy"]) for word in ("ddp_spawn", "ddp_fork", "ddp_notebook")):
        raise UserError(f"trainer.strategy {options['strategy']} would lose the ranks' results. Use ddp.")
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


def settle_hardware(options: Any, name: str | None) -> torch.device:
    """Make a trainer's `options` name their device and the precision that it will have. `name` is from --device."""
    if name is None and options["accelerator"] in ("auto", "gpu"):
        device = chosen_device("cuda" if options["accelerator"] == "gpu" else None)
    else:
        device = chosen_device(name or options["accelerator"])
    options["accelerator"] = device.type
    if name is not None and ":" in name:
        options["devices"] = [device.index]
    elif device.type == "cuda" and options["devices"] == "auto" and len(usable_gpus()) < torch.cuda.device_count():
        options["devices"] = usable_gpus()
    if options["precision"] == "bf16-mixed" and not has_bf16(device):
        say(f"This {device.type.upper()} has no native bf16, so the run is in fp32.", flush=True)
    if options["precision"] != "bf16-mixed" or not has_bf16(device):
        options["precision"] = "32-true"
    return device


def make_trainer(
    options: dict[str, Any], folder: Path, callbacks: Sequence[Callback], loggers: Sequence[Logger]
) -> Trainer:
    options["callbacks"] = [*_as_list(options["callbacks"]), Dashboard(folder), *callbacks]
    options["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in options["callbacks"])
    options["plugins"] = [*_with_environment(_as_list(options["plugins"])), CheckpointFiles()]
    options["logger"] = list(map(steady_logger, [*_as_list(options["logger"]), *loggers])) or False
    options["default_root_dir"] = options["default_root_dir"] or folder
    try:
        if options["strategy"] in ("ddp", "auto"):
            options["strategy"] = _data_parallel(options)
        return Trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"the trainer settings do not work: {error}") from error


def _with_environment(plugins: list[Any]) -> list[Any]:
    """Under SLURM, Lightning takes each task for a rank. A job's only task has to start the other ranks itself."""
    only_task = os.environ.get("SLURM_NTASKS") == "1" and not TorchElasticEnvironment.detect()
    if only_task and not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return [*plugins, LightningEnvironment()]
    return plugins


def _data_parallel(options: dict[str, Any]) -> DDPStrategy | str:
    """One device needs no DDP, and so no NCCL, which Windows lacks."""
    hardware = {key: options[key] for key in ("accelerator", "devices", "num_nodes", "plugins")}
    trial = Trainer(**hardware, logger=False, enable_checkpointing=False)
    if trial.num_devices * trial.num_nodes == 1 and not _has_peers():
        return "auto"
    # Ranks of stage 3 meet only at the end, and may have hours more or less to do.
    return DDPStrategy(gradient_as_bucket_view=True, timeout=timedelta(hours=6))


def _has_peers() -> bool:
    """Whether a launcher has started more processes, which must not each train alone."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
