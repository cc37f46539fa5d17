"""The package's own paths, as its commands take them, behind the baseline's methods."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from clock import Clock
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from problem import TASK, Sizes, diverge, randomise
from torch import Tensor, nn

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.batches import Views
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import Episode
from unidense_pl.hardware import best_precision
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.encodings import ValueEncoding
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import TaskModel
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.moe.layers import MoEBlock
from unidense_pl.predictor.multiscale import Look, Plan, Viewer
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.stages.meta import MetaRouterModule
from unidense_pl.stages.pretrain import MultiTaskPretrainModule
from unidense_pl.tasks.taskonomy import TASKONOMY


class FirstGradients(Exception):
    pass


class Product(nn.Module):
    def __init__(
        self,
        source: str,
        sizes: Sizes,
        device: torch.device,
        light: bool = False,
        compiled: bool = True,
        quarters: bool = False,
    ) -> None:
        super().__init__()
        self.recipe = replace(sizes.recipe, quarters=quarters)
        self.compiled = compiled and sizes.compiled
        self.sizes = sizes
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.predictors = {}
        head = LightHead if light else VAEDecoderHead
        options = {"warmup": 0, "router_noise": False, "compile": self.compiled, "quarters": quarters}
        self.stage1 = stage1 = MultiTaskPretrainModule(MoEUNetBackbone(source), head, **options)
        stage1.take_tasks(TASKONOMY)
        network = stage1.network
        self.meta = MetaRouters(stage1.network.backbone.gates)
        for block in network.modules():
            if isinstance(block, MoEBlock):
                diverge(block)
        layers = [network.head] if light else [network.head.aggregation, network.head.to_latent]
        randomise(*layers, stage1.routers, stage1.readouts, self.meta)
        self.to(device)

    def predict(self, views: Views, task: TaskModel | None = None) -> Tensor:
        if task not in self.predictors:
            name = self.stage1.tasks[0].name
            size = (self.sizes.side,) * 2
            model = task or TaskModel(self.stage1.network, self.stage1.routers[name], self.stage1.readouts[name])
            viewer = Viewer(model, Plan(size, (Look(size),), size, None))
            self.predictors[task] = Predictor(viewer, {}, ValueEncoding([0], [1], "float32"), Bands.plain(), None)
        return self.predictors[task].observe(views.images()).maps

    def adapt(self, support: Views, **changes: object) -> TaskModel:
        self.predictors.clear()
        recipe = replace(self.recipe, **changes)
        with best_precision(self.device):
            problem = TASK.kind, support.images(), support.labels(TASK)
            return learn_task(self.stage1.frozen(), self.meta, *problem, recipe, compiled=self.compiled).model()

    def adapt_as_in_test(self, support: Views) -> None:
        """It also tunes the rest of the network. On a CPU, that leaves memory for only two images in a pass."""
        self.stage1.teardown("test")
        recipe = replace(self.recipe, rest_scale=0.01)
        problem = TASK.kind, support.images(), support.labels(TASK)
        with best_precision(self.device):
            learn_task(self.stage1.network, self.meta, *problem, recipe, micro_batch=None if self.on_gpu else 2)

    @contextmanager
    def as_opened_from_a_file(self) -> Iterator[None]:
        """On a CPU a checkpoint's weights stay mapped, and so take no memory beside their tuned copies."""
        network = self.stage1.network
        with tempfile.NamedTemporaryFile() as file:
            if not self.on_gpu:
                torch.save(network.state_dict(), file.name)
                network.load_state_dict(torch.load(file.name, mmap=True), assign=True)
            yield

    def pass_without_step(self, views: Views) -> None:
        """Stage 1 up to its first gradients, which needs no memory for an optimizer."""

        def stop(*_: object) -> None:
            raise FirstGradients

        self.stage1.finish_step = stop
        with suppress(FirstGradients):
            self.steps(views, Clock(self.device, 0))

    def episodes(self, support: Views, query: Views, clock: Clock, count: int = 1) -> list[float]:
        self.predictors.clear()
        self.stage1.teardown("test")
        stage1 = self.stage1
        trained = [p for p in self.stage1.parameters() if p.requires_grad]

        class FromMemory(MetaRouterModule):
            def inherit(self, path: str) -> Checkpoint:
                self.network = stage1.network
                return Checkpoint(Path(path), {"base_tasks": list(stage1.routers)}, stage1.state_dict())

        stage2 = FromMemory("", recipe=self.recipe, compile=self.compiled)
        stage2.take_tasks(TASKONOMY)
        stage2.meta = self.meta
        reports = self.fit(stage2, [Episode(TASK.name, None, 0, support, query)] * count, clock)
        for parameter in trained:
            parameter.requires_grad_()
        return [report["loss"] for report in reports]

    def steps(self, views: Views, clock: Clock) -> list[float]:
        names = [f"loss/{task.name}" for task in self.stage1.tasks]
        return [sum(report[name] for name in names) / len(names) for report in self.fit(self.stage1, [views], clock)]

    def fit(self, module: LightningModule, batch: list, clock: Clock) -> list[dict[str, float]]:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        micro_batch = max(16, len(batch) * self.sizes.shots)
        data = BenchmarkDataModule(batch_size=self.sizes.batch, micro_batch=micro_batch, episodes_per_update=len(batch))
        reports = []
        data.train_dataloader = lambda: (batch for _ in range(clock.runs))
        timing = LambdaCallback(
            on_train_batch_start=lambda *_: clock.start(),
            on_train_batch_end=lambda *_: (clock.stop(), reports.append(module.step_report)),
        )
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        with best_precision(self.device):
            precision = "bf16-mixed" if torch.is_autocast_enabled(self.device.type) else "32-true"
        hardware = {"accelerator": self.device.type, "precision": precision}
        length = {"max_epochs": 1, "max_steps": 10**6, "limit_val_batches": 0}
        with warnings.catch_warnings(action="ignore"):
            Trainer(devices=1, callbacks=timing, **quiet, **hardware, **length).fit(module, datamodule=data)
        return reports
