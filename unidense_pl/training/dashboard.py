"""Progress, numbers and pictures of a run: always into its folder, and into Weights & Biases if that is turned on."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from unidense_pl.files import write_bytes, write_json
from unidense_pl.moe.layers import MoEAttention
from unidense_pl.progress import announce, progress
from unidense_pl.reporting.expert_figure import Experts, expert_figure
from unidense_pl.reporting.figures import prediction_figure
from unidense_pl.training.pace import Pace

METRICS = "metrics.jsonl"
SPEED = "speed.jsonl"  # apart, so that the metrics of a resumed run equal those of one that was left alone
UNTRAINED = "figures/experts-before.json"


class Dashboard(Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.bar: Any = None
        self.pace = Pace()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step == 0 and trainer.enable_validation:
            module.count_experts()
        if not trainer.is_global_zero:
            return
        if module.frequencies:
            write_json(self.folder / UNTRAINED, _shares(module))
        self.bar = progress(None, module.stage, trainer.max_steps, initial=trainer.global_step, unit="step")
        # What a killed run logged after its last checkpoint, perhaps ending in half a line, is about to be redone.
        for path in (self.folder / METRICS, self.folder / SPEED):
            lines = path.read_text().splitlines(keepends=True) if path.exists() else []
            kept = (line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= trainer.global_step)
            write_bytes(path, "".join(kept).encode())
        self.pace.batch_wanted()

    def on_train_batch_start(self, *_: Any) -> None:
        self.pace.batch_arrived()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if not trainer.is_global_zero:
            return
        self.pace.step_done(module.samples_per_step())
        self.bar.set_postfix(loss=f"{module.step_report['loss']:.4f}", refresh=False)
        self.bar.update()
        if trainer.global_step % trainer.log_every_n_steps == 0 or trainer.global_step in (1, trainer.max_steps):
            self._log(trainer, "train", module.step_report)
            self._log(trainer, "speed", self.pace.figures(module.device), SPEED)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        announce(f"{module.stage}: step {step} of {trainer.max_steps}, validation loss {module.validation['loss']:.4f}")
        self._log(trainer, "val", module.validation)
        self._draw(trainer, module, self.folder / "figures" / f"step-{step:07d}", f"{module.stage}, step {step}")
        self.pace.batch_wanted()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            self.bar.close()

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        episodes = len(module.waiting_episodes())
        self.bar = progress(None, "test", episodes, unit="episode", disable=not trainer.is_global_zero)

    def on_test_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.bar.update(sum(episode.support is not None for episode in batch))

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()
        if trainer.is_global_zero:
            self._draw(trainer, module, self.folder, f"Fold {module.fold}, {module.data.shots} shots")

    def _log(self, trainer: Trainer, prefix: str, values: dict[str, float], file: str = METRICS) -> None:
        named = {f"{prefix}/{name}": value for name, value in values.items()}
        with (self.folder / file).open("a") as stream:
            stream.write(json.dumps({"step": trainer.global_step, **named}) + "\n")
        for logger in trainer.loggers:
            logger.log_metrics(named, trainer.global_step)

    def _draw(self, trainer: Trainer, module: Any, folder: Path, title: str) -> None:
        caption = f"{title} ({module.note})"
        pictures = {"predictions": prediction_figure(module.shown, caption)} if module.shown else {}
        if module.frequencies:
            shares = _shares(module)
            write_json(folder / "experts.json", shares)
            layers = module.network.backbone.moe_layers
            kinds = ["attention" if isinstance(layer, MoEAttention) else "MLP" for layer in layers]
            untrained = self.folder / UNTRAINED
            before = json.loads(untrained.read_text()) if untrained.exists() else None
            pictures["experts"] = expert_figure(shares, kinds, caption, before)
        for name, content in pictures.items():
            write_bytes(folder / f"{name}.png", content)
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    logger.log_image(f"figures/{name}", [str(folder / f"{name}.png")], trainer.global_step)


def _shares(module: Any) -> Experts:
    counts = [gate.experts for gate in module.network.backbone.gates]
    return {task: [part.tolist() for part in row.split(counts)] for task, row in module.frequencies.items()}
