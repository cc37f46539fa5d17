"""LightningCLI for one run: it parses at once, builds the model only if there is work to do, and resumes."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from unidense_pl.checkpoints import FINAL, LAST
from unidense_pl.cli.nulls import check_nulls, null_error
from unidense_pl.cli.runs import fingerprint, saved_progress
from unidense_pl.cli.trainer import FIXED_TRAINER, check_monitors, check_trainer, make_trainer, say, settle_hardware
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.training.checkpointing import UNFINISHED, KeepCheckpoints, stopped_early, write_final
from unidense_pl.training.claim import ClaimFolder
from unidense_pl.training.ddp import RankedModule
from unidense_pl.training.steady_output import end_wandb

DEFAULT_NAME = "unidense"


class RunCLI(LightningCLI):
    model: Any
    datamodule: Any
    models: type[RankedModule]
    data_class: type[LightningDataModule]

    def __init__(self, command: str, module_class: Any, overlays: list[str], arguments: list[str]) -> None:
        self.command = command
        self.module_class = module_class
        self.overlays = overlays
        self.held = ExitStack()  # the lock on the run's folder and any W&B run, once there is work to do
        super().__init__(
            self.models,
            self.data_class,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults={"logger": False, **FIXED_TRAINER},
            parser_kwargs={"prog": f"unidense-pl {command}", "exit_on_error": False, "description": self.__doc__},
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--name", type=str, default=DEFAULT_NAME, help="The run lives in RUNS/NAME.")
        add("--runs", type=str, default="runs", help="The folder of all runs.")
        add("--seed_everything", "--seed", type=int, default=0, help="Seeds weights, noise and data.")
        add("--device", type=str | None, help="cpu, cuda for all GPUs, cuda:NUMBER for one, or mps.")
        add("--wandb", type=Literal["offline", "online"] | None, help="Also log to Weights & Biases.")
        if self.module_class.stage != "test":
            add("--save_minutes", type=float, default=30.0, help="The longest time between two saves of last.ckpt.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise UserError(f"{_gist(error)}\n`{parser.prog} --help` lists the settings.") from error
        self._check_nulls(parser)
        if not 0 <= self.config.seed_everything < 2**32:
            raise UserError("--seed must be from 0 to 4294967295.")
        check_trainer(self.config.trainer)
        self.device = settle_hardware(self.config.trainer, self.config.device)
        for key, value in self.config.model.items():
            if type(value) in (int, float) and not 0 <= value < math.inf:
                raise UserError(f"model.{key.replace('init_args.', '')} is {value}, and must be 0 or more.")
            if key.endswith(".warmup") and value > 1:
                raise UserError(f"model.warmup is {value:g}, and must be a share of the steps, from 0 to 1.")

    def _check_nulls(self, parser: LightningArgumentParser) -> None:
        settings = self.config.as_dict()
        for key, value in settings.items():
            if value is None and parser.get_default(key) is not None:
                raise null_error(key)
        for section, owner in (("model", None), ("data", self.data_class), ("trainer", Trainer)):
            check_nulls(settings[section], owner, section)

    def instantiate_classes(self) -> None:
        """Left to `fit` and `test`."""

    def fit(self) -> None:
        settings = self.settings()
        folder = self.folder()
        saved = saved_progress(folder, settings)
        if saved is None or saved["step"] < saved["steps"]:
            say(f"Training in {folder}" + (f", from step {saved['step']}." if saved else "."), flush=True)
            keeper = KeepCheckpoints(folder, settings, self.config.save_minutes)
            trainer = self.build(folder, settings, keeper, saved=saved)
            trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=folder / LAST if saved else None)
            if stopped_early(trainer):
                say(f"Stopped early, at step {trainer.global_step} of {trainer.max_steps}.")
            elif trainer.global_step < trainer.max_steps:
                trainer.save_checkpoint(folder / LAST)
                say(f"Stopped at step {trainer.global_step} of {trainer.max_steps}. The same command resumes.")
                raise SystemExit(UNFINISHED)
        if not (folder / FINAL).exists():
            rank_zero_only(write_final)(folder)
        say(f"Finished: {folder / FINAL}")

    def test(self) -> None:
        raise NotImplementedError

    def folder(self) -> Path:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Those that decide the result."""
        raise NotImplementedError

    def instantiate(self) -> Namespace:
        try:
            return self.parser.instantiate(self.config)
        except ValueError as error:
            raise UserError(_gist(error)) from error

    def build(self, folder: Path, settings: dict[str, Any], *callbacks: Any, saved: object = None) -> Trainer:
        """`saved` is the progress that the folder held when this command looked."""
        config = self.config
        built = self.instantiate()
        self.model = built.model
        self.datamodule = built.data
        # Before any other rank starts, so that a problem with the data is reported once.
        for note in self.datamodule.check(self.module_class.stage):
            say(note)

        options = dict(built.trainer.items())
        check_monitors(options, self.model)
        self.model.gradient_clip_val = options.pop("gradient_clip_val")
        self.model.gradient_clip_algorithm = options.pop("gradient_clip_algorithm") or "norm"
        dumped = self.parser.dump(config).encode()

        def begin() -> None:
            if saved_progress(folder, settings) != saved:
                raise UserError(f"another unidense-pl has just written to {folder}. Run this command again.")
            write_bytes(folder / "config.yaml", dumped)

        claim = ClaimFolder(folder, self.held, begin)
        return make_trainer(options, folder, [claim, *callbacks], self._wandb(folder, settings))

    def _wandb(self, folder: Path, settings: dict[str, Any]) -> list[WandbLogger]:
        config = self.config
        if config.wandb is None:
            return []
        name = self.folder().relative_to(Path(config.runs).expanduser()).as_posix()
        # Each job is a W&B run of its own, in one group. Under one id, a deleted run would block it for ever, and
        # offline parts would replace each other when they are uploaded.
        group = f"{name[-100:]} {fingerprint({'folder': str(folder.absolute()), **settings})}"
        self.held.push(end_wandb)
        offline = config.wandb == "offline"
        return [WandbLogger(name, folder, group=group, offline=offline, project="unidense-pl", config=settings)]


def _gist(error: Exception) -> str:
    """jsonargparse's message, without its account of the types that it tried."""
    noise = (
        "Does not validate",
        "Subtypes:",
        "Errors:",
        "Expected a <class 'NoneType'>",
        "Given value",
        "Problem with",
    )
    lines = (line.strip().removeprefix("- ") for line in str(error).splitlines())
    return " ".join(line for line in lines if not line.startswith(noise))
