"""`fit` and `test`: LightningCLI, with run folders that chain and resume by themselves."""

import argparse
import logging
import math
import pkgutil
import shlex
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from unidense_pl.checkpoints import Checkpoint
from unidense_pl.cli.configs import STAGES, layers_for, read_config
from unidense_pl.cli.runs import earlier_checkpoint, fingerprint, result_settings, saved_progress, stage_folder
from unidense_pl.cli.trainer import FIXED_TRAINER, check_trainer, make_trainer, say
from unidense_pl.data.module import TaskonomyDataModule
from unidense_pl.data.shards import Shards
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.reporting.scores import SCORES, data_note, score_table, write_scores
from unidense_pl.stages.base import Stage
from unidense_pl.stages.keeping import FINAL, LAST, UNFINISHED, EndOnSigterm, KeepCheckpoints, write_final

DEFAULT_NAME = "unidense"


def run_stage(command: str, arguments: list[str]) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")

    splitter = argparse.ArgumentParser(f"unidense-pl {command}", add_help=False, allow_abbrev=False)
    splitter.add_argument("-c", "--config", action="append", default=[])
    found, rest = splitter.parse_known_args(arguments)
    names = ["test.yaml", *found.config] if command == "test" else found.config
    if not names and {"-h", "--help"} & set(rest):
        names = ["pretrain.yaml"]
    configs = [read_config(name) for name in names]
    module_class = _module_class(command, configs)
    if len(variants := [config["variant"] for config in configs if "variant" in config]) > 1:
        raise UserError(
            f"a run can be one variant, not {' and '.join(map(str, variants))}. Join them in a new overlay."
        )
    overlays = [name for name, config in zip(names, configs, strict=True) if not _class_path(config)]

    with tempfile.TemporaryDirectory() as scratch:
        files: list[Path] = []
        for name, config in zip(names, configs, strict=True):
            for layer in layers_for(module_class.stage, config):
                files.append(Path(scratch, f"{len(files)}-{Path(name).name}"))
                files[-1].write_text(yaml.safe_dump(layer, sort_keys=False))
        cli = StageCLI(command, module_class, overlays, [*(f"--config={file}" for file in files), *rest])
    if command == "test":
        cli.test()
    else:
        cli.fit()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # or another node could start the next stage before its checkpoint exists
        torch.distributed.destroy_process_group()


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


def _class_path(config: dict[str, Any]) -> str | None:
    return config.get("model", {}).get("class_path")


def _module_class(command: str, configs: list[dict[str, Any]]) -> type[Stage]:
    paths = set(filter(None, map(_class_path, configs)))
    usage = "`fit --config pretrain.yaml`, `fit --config meta.yaml` or `test`, each followed by any overlays"
    if len(paths) != 1 or not _class_path(configs[0]):
        raise UserError(f"the configs must start with one stage's recipe. Use {usage}.")
    try:
        found = pkgutil.resolve_name(path := paths.pop())
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"model.class_path {path} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Stage)) or (found.stage == "test") != (command == "test"):
        raise UserError(f"`{command}` cannot run {path}. Use {usage}.")
    return found


class StageCLI(LightningCLI):
    """Parses at once, and builds the model only if there is work to do."""

    model: Any
    datamodule: Any

    def __init__(self, command: str, module_class: type[Stage], overlays: list[str], arguments: list[str]) -> None:
        self.module_class, self.overlays = module_class, overlays
        super().__init__(
            Stage,
            TaskonomyDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults={"logger": False, **FIXED_TRAINER},
            parser_kwargs={"prog": f"unidense-pl {command}", "exit_on_error": False, "description": __doc__},
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--fold", type=int, choices=range(1, 6), default=1, help="The paper's fold.")
        add("--name", type=str, default=DEFAULT_NAME, help="The run lives in RUNS/NAME/foldN/STAGE.")
        add("--parent", type=str | None, help="A run that supplies the earlier stage if this one has none.")
        add("--variant", type=str | None, help="From the stage --branch on, the run is NAME-VARIANT.")
        add("--branch", type=Literal["pretrain", "meta", "test"], default="pretrain", help="The first stage to differ.")
        add("--runs", type=str, default="runs", help="The folder of all runs.")
        add("--seed_everything", "--seed", type=int, default=0, help="Seeds weights, noise and data.")
        add("--wandb", type=Literal["offline", "online"] | None, help="Also log to Weights & Biases.")
        if self.module_class.follows:
            add("--checkpoint", type=str | None, help="The earlier stage's checkpoint, in place of the run's own.")
        if self.module_class.stage == "test":
            add("--split", type=Literal["test", "val"], default="test", help="Tune on val; report test.")
        else:
            add("--save_minutes", type=float, default=30.0, help="The longest time between two saves of last.ckpt.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("fold", "model.init_args.fold")
        parser.link_arguments("fold", "data.fold")
        parser.link_arguments("seed_everything", "data.seed")
        if self.module_class.follows:
            parser.link_arguments("checkpoint", "model.init_args.checkpoint", compute_fn=str)
        if self.module_class.stage == "test":
            parser.link_arguments("split", "data.split")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise UserError(f"{_gist(error)}\n`{parser.prog} --help` lists the settings.") from error
        if not 0 <= self.config.seed_everything < 2**32:
            raise UserError("--seed must be from 0 to 4294967295.")
        check_trainer(self.config.trainer)
        for key, value in self.config.model.items():
            if type(value) in (int, float) and not 0 <= value < math.inf:
                raise UserError(f"model.{key.replace('init_args.', '')} is {value}, and must be 0 or more.")

    def instantiate_classes(self) -> None:
        """Left to `fit` and `test`."""

    def fit(self) -> None:
        settings = self._resolve()
        folder = self._folder()
        saved = saved_progress(folder, settings)
        if saved is None or saved["step"] < saved["steps"]:
            say(f"Training in {folder}" + (f", from step {saved['step']}." if saved else "."), flush=True)
            trainer = self._build(folder, settings, KeepCheckpoints(folder, settings, self.config.save_minutes))
            trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=folder / LAST if saved else None)
            if trainer.global_step < trainer.max_steps:
                trainer.save_checkpoint(folder / LAST)
                say(f"Stopped at step {trainer.global_step} of {trainer.max_steps}. The same command resumes.")
                raise SystemExit(UNFINISHED)
        if not (folder / FINAL).exists():
            rank_zero_only(write_final)(folder)
        say(f"Finished: {folder / FINAL}")

    def test(self) -> None:
        config, settings = self.config, self._resolve()
        # Other settings get another folder, so no test replaces the scores of another.
        folder = self._folder() / f"{config.split}-{config.data.shots}shot-{fingerprint(settings)}"
        if not (folder / SCORES).exists():
            trainer = self._build(folder, settings, EndOnSigterm())
            trainer.test(self.model, datamodule=self.datamodule, verbose=False)
            data = self.datamodule
            run = {
                "data": data_note(data.rendered),
                "trained_on_rendered": self.model.rendered,
                **{key: getattr(data, key) for key in ("fold", "split", "buildings", "shots", "size", "seed")},
                "checkpoint": config.checkpoint,
                "recipe": asdict(self.model.recipe),
                "settings": settings,
            }
            rank_zero_only(write_scores)(folder, run, self.model.results)
        rank_zero_only(lambda: print(score_table(folder)))()

    def _name(self, stage: str) -> str:
        config = self.config
        own = config.variant is not None and STAGES.index(stage) >= STAGES.index(config.branch)
        return f"{config.name}-{config.variant}" if own else config.name

    def _folder(self) -> Path:
        stage = self.module_class.stage
        return stage_folder(self.config.runs, self._name(stage), self.config.fold, stage)

    def _resolve(self) -> dict[str, Any]:
        """Fill in what follows from the earlier stage, and return the settings that decide the result."""
        config, identities = self.config, {}
        if stage := self.module_class.starts_from(config.model.init_args):
            if config.checkpoint is None:
                options = [word for name in self.overlays for word in ("--config", name)]
                options += ["--fold", str(config.fold)]
                options += ["--name", config.name] if config.name != DEFAULT_NAME else []
                options += ["--runs", config.runs] if config.runs != "runs" else []
                names = [self._name(stage)]
                names += [config.parent] if config.parent and names == [config.name] else []
                config.checkpoint = str(earlier_checkpoint(config.runs, names, config.fold, stage, shlex.join(options)))
            header = Checkpoint.open(config.checkpoint, stage).header
            config.model.init_args.checkpoint = config.checkpoint
            config.data.size = config.data.size or header["size"]
            identities["checkpoint sha256"] = header["sha256"]
        splits = Shards(config.data.shards).manifest["splits"]
        identities["data checksums"] = [split["index_crc32"] for split in splits.values()]
        return result_settings(self.module_class.stage, dict(config.items())) | identities

    def _build(self, folder: Path, settings: dict[str, Any], *callbacks: Any) -> Trainer:
        config = self.config
        try:
            built: Namespace = self.parser.instantiate(config)
        except ValueError as error:
            raise UserError(_gist(error)) from error
        self.model, self.datamodule = built.model, built.data
        # Before any other rank starts, so that a problem with the data is reported once.
        self.datamodule.check(self.module_class.stage)

        trainer = make_trainer(dict(built.trainer.items()), folder, callbacks, self._wandb(folder, settings))
        rank_zero_only(write_bytes)(folder / "config.yaml", self.parser.dump(config).encode())
        return trainer

    def _wandb(self, folder: Path, settings: dict[str, Any]) -> list[WandbLogger]:
        config = self.config
        if config.wandb is None:
            return []
        name = f"{self._name(self.module_class.stage)}/fold{config.fold}/{self.module_class.stage}"
        identity = fingerprint({"folder": str(folder.absolute()), **settings})  # a resumed run continues its charts
        offline = config.wandb == "offline"
        return [WandbLogger(name, folder, id=identity, offline=offline, project="unidense-pl", config=settings)]
