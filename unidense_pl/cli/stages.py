"""`fit` and `test` for UniDense's stages, whose run folders chain by themselves."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from unidense_pl.checkpoints import Checkpoint
from unidense_pl.cli.configs import STAGES
from unidense_pl.cli.run_cli import DEFAULT_NAME, RunCLI
from unidense_pl.cli.runs import earlier_checkpoint, fingerprint, result_settings, stage_folder
from unidense_pl.data.datamodule import TaskonomyDataModule
from unidense_pl.data.shards import Shards
from unidense_pl.reporting.scores import SCORES, data_note, score_table, write_scores
from unidense_pl.stages.base import Stage
from unidense_pl.training.checkpointing import EndOnSigterm


class StageCLI(RunCLI):
    """One of UniDense's three stages. It lives in RUNS/NAME/foldN/STAGE."""

    models = Stage
    data_class = TaskonomyDataModule

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        add = parser.add_argument
        add("--fold", type=int, choices=range(1, 6), default=1, help="The paper's fold.")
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

    def test(self) -> None:
        config = self.config
        settings = self.settings()
        # Other settings get another folder, so no test replaces the scores of another.
        folder = self.folder() / f"{config.split}-{config.data.shots}shot-{fingerprint(settings)}"
        if not (folder / SCORES).exists():
            trainer = self.build(folder, settings, EndOnSigterm())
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

    def folder(self) -> Path:
        stage = self.module_class.stage
        return stage_folder(self.config.runs, self._name(stage), self.config.fold, stage)

    def settings(self) -> dict[str, Any]:
        """Fill in what follows from the earlier stage, and return the settings that decide the result."""
        config = self.config
        identities = {}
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
