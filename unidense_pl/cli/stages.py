"""`fit` and `test` for UniDense's stages, whose run folders chain by themselves."""

import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from unidense_pl import __version__
from unidense_pl.checkpoints import read_header
from unidense_pl.cli.configs import STAGES
from unidense_pl.cli.run_cli import DEFAULT_NAME, RunCLI
from unidense_pl.cli.runs import earlier_checkpoint, fingerprint, result_settings, stage_folder
from unidense_pl.cli.trainer import say
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.shards import Shards
from unidense_pl.reporting.scores import SCORES, score_table, write_scores
from unidense_pl.stages.base import Stage
from unidense_pl.training.checkpointing import EndOnSignal


class StageCLI(RunCLI):
    """One of UniDense's three stages. It lives in RUNS/NAME/foldN/STAGE.

    If the checkpoint's backbone or head is your own, and no config names it, add --import MODULE.
    """

    models = Stage
    data_class = BenchmarkDataModule

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        add = parser.add_argument
        add("--fold", type=int, default=1, help="The benchmark's fold, counted from 1.")
        add("--parent", type=str | None, help="A run that supplies the earlier stage if this one has none.")
        add("--variant", type=str | None, help="From the stage --branch on, the run is NAME-VARIANT.")
        add("--branch", type=Literal["pretrain", "meta", "test"], default="pretrain", help="The first stage to differ.")
        if self.module_class.follows:
            add("--checkpoint", type=str | None, help="The earlier stage's checkpoint, in place of the run's own.")
        if self.module_class.stage == "test":
            add("--split", type=Literal["test", "val"], default="test", help="Tune on val; report test.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("fold", "model.init_args.fold")
        parser.link_arguments("fold", "data.fold")
        parser.link_arguments("seed_everything", "data.seed")
        if self.module_class.follows:
            parser.link_arguments("checkpoint", "model.init_args.checkpoint", compute_fn=str)
        if self.module_class.stage == "test":
            parser.link_arguments("split", "data.split")

    def instantiate(self) -> Namespace:
        built = super().instantiate()
        built.model.take_tasks(built.data.benchmark)
        return built

    def test(self) -> None:
        config = self.config
        settings = self.settings() | {"precision": config.trainer.precision, "version": __version__}
        # Other settings get another folder, so no test replaces the scores of another.
        folder = self.folder() / f"{config.split}-{config.data.shots}shot-{fingerprint(settings)}"
        if (folder / SCORES).exists():
            say("This test has been run before, with the same settings and version. To repeat it, delete its folder.")
        else:
            trainer = self.build(folder, settings, EndOnSignal())
            self.model.episode_folder = folder / "episodes"
            trainer.test(self.model, datamodule=self.datamodule, verbose=False)
            data = self.datamodule
            history = self.model.history
            run = {
                "data": data.note,
                "trained_on": " and ".join(history.data),
                "trained_on_rendered": history.rendered,
                "trained_tasks": list(history.tasks),
                **{key: getattr(data, key) for key in ("fold", "split", "buildings", "shots", "size", "seed")},
                "checkpoint": config.checkpoint,
                "recipe": asdict(self.model.recipe),
                "settings": settings,
                "benchmark": data.benchmark.record(),
            }
            if trainer.is_global_zero:
                write_scores(folder, run, self.model.results)
                shutil.rmtree(self.model.episode_folder, ignore_errors=True)
        rank_zero_only(lambda: print(score_table(folder)))()

    def _name(self, stage: str) -> str:
        config = self.config
        own = config.variant is not None and STAGES.index(stage) >= STAGES.index(config.branch)
        return f"{config.name}-{config.variant}" if own else config.name

    def folder(self) -> Path:
        stage = self.module_class.stage
        return stage_folder(self.config.runs, self._name(stage), self.config.fold, stage)

    def settings(self) -> dict[str, Any]:
        """Fill in what follows from the earlier stage, and return the settings that decide the result."""
        config = self.config
        identities = {}
        if stage := self.module_class.starts_from(config.model.init_args):
            config.checkpoint = config.checkpoint or str(self._earlier_checkpoint(stage))
            header = read_header(Path(config.checkpoint).expanduser(), stage)
            config.model.init_args.checkpoint = config.checkpoint
            config.data.size = config.data.size or header["size"]
            identities["checkpoint sha256"] = header["sha256"]
        identities["data checksums"] = self._shards().manifest["checksums"]
        return result_settings(self.module_class.stage, dict(config.items())) | identities

    def _shards(self) -> Shards:
        shards = Shards(self.config.data.shards)
        shards.benchmark.held_out(self.config.fold)  # raises if there is no such fold
        return shards

    def _earlier_checkpoint(self, stage: str) -> Path:
        self._shards()  # or a fold that does not exist would be reported as one that has not been trained
        config = self.config
        names = [self._name(stage)]
        if config.parent and names == [config.name]:  # a variant never borrows a stage that it changes
            names.append(config.parent)
        options = [word for name in self.overlays for word in ("--config", name)]
        options += ["--fold", str(config.fold)]
        if config.name != DEFAULT_NAME:
            options += ["--name", config.name]
        if config.runs != "runs":
            options += ["--runs", config.runs]
        return earlier_checkpoint(config.runs, names, config.fold, stage, shlex.join(options))
