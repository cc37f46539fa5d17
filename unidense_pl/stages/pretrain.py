"""Stage 1: multi-task pre-training of the backbone, with routers and a readout for each base task."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor, nn

from unidense_pl.data.batches import Views
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.heads import Head
from unidense_pl.models.network import Inputs, UniDense
from unidense_pl.moe.experts import GroupedLinear
from unidense_pl.moe.information import RunningInformation
from unidense_pl.moe.router import RouterSet, Usage, side_by_side
from unidense_pl.reporting.figures import examples
from unidense_pl.stages.base import TrainingStage
from unidense_pl.tasks.taskonomy import BenchmarkTask, base_tasks
from unidense_pl.training.step import touch


class MultiTaskPretrainModule(TrainingStage):
    """Stage 1. An image counts towards a micro-batch once for each task that it is passed for.

    Args:
        backbone: The pretrained backbone, converted to experts.
        head: Builds the head for it.
        fold: 1 to 5. The other folds' eight tasks are trained.
        lr: AdamW's peak rate.
        backbone_lr: A peak rate for the pretrained weights alone. By default, `lr`.
        expert_lr: A peak rate for the experts among them. By default, `backbone_lr`.
        router_lr: A peak rate for the routers alone. By default, `lr`.
        warmup: The share of steps over which the rate rises, before its cosine decay.
        weight_decay: For the matrices and kernels of the network and the readouts.
        information_weight: Weight of the mutual information between tasks and experts.
        load_balancing: Give that weight to a load-balancing loss instead.
        router_noise: Add Eq. 3's noise to the routers' logits.
        recompute: Activation checkpointing: less memory for about a third more time.
    """

    stage = "pretrain"
    episodic = False

    def __init__(
        self,
        backbone: Backbone,
        head: Callable[[Backbone], Head],
        fold: int = 1,
        lr: float = 1e-4,
        backbone_lr: float | None = None,
        expert_lr: float | None = None,
        router_lr: float | None = None,
        warmup: float = 0.1,
        weight_decay: float = 0.01,
        information_weight: float = 1e-3,
        load_balancing: bool = False,
        router_noise: bool = True,
        recompute: bool = False,
    ) -> None:
        super().__init__(fold)
        self.warmup = warmup
        self.weight_decay = weight_decay
        self.information_weight = information_weight
        self.tasks = base_tasks(fold)
        self.network = UniDense(backbone, head(backbone))
        self.network.recompute_activations(recompute)
        self.routers = nn.ModuleDict({task.name: RouterSet(backbone.gates, router_noise) for task in self.tasks})
        self.readouts = nn.ModuleDict({task.name: self.network.head.readout(task.task.channels) for task in self.tasks})
        experts = {f"{name}.": expert_lr for name, layer in self.named_modules() if isinstance(layer, GroupedLinear)}
        self.lr = lr
        self.own_rates = experts | {"network.backbone.": backbone_lr, "routers.": router_lr}
        self.balance = nn.Parameter(torch.ones(len(self.tasks)))
        self.information = RunningInformation(backbone.gates, len(self.tasks), load_balancing=load_balancing)

    def forward(self, inputs: Inputs, task: str) -> tuple[Tensor, list[Usage]]:
        features, usage = self.network(inputs, self.routers[task]())
        return self.readouts[task](features), usage

    def training_step(self, batch: list[Views]) -> None:
        self.seed_step(self.data.seed)
        losses = torch.zeros_like(self.balance)
        probability = torch.zeros_like(self.information.probability)
        for views in batch:
            inputs = self.network.encode(views.images())
            labels = [views.labels(task) for task in self.tasks]
            passes = self._passes(len(views.keys))
            for rows, tasks in passes:
                outputs, usage = self._together(inputs.take(rows), self.tasks[tasks])
                parts = zip(self.tasks[tasks], outputs, labels[tasks], strict=True)
                loss = torch.stack([task.task.loss(output, truth[rows]).mean() for task, output, truth in parts])
                used = self.information.flatten(usage)
                share = len(outputs[0]) / self.data.batch_size
                objective = self._balanced(loss, self.balance[tasks]).sum()
                objective = objective - self.information_weight * self.information.surrogate(tasks, used)
                last = views is batch[-1] and (rows, tasks) == passes[-1]
                self.accumulate(share * objective + (touch(self.routers, self.readouts) if last else 0), last)
                losses[tasks] += share * loss.detach()
                probability[tasks] += share * used.detach()

        losses = self.total(losses)
        self.information.update(self.total(probability))
        information = self.information.value()
        reward = self.information.reward() if self.information.load_balancing else information
        self.finish_step(
            self._balanced(losses, self.balance).sum() - self.information_weight * reward,
            self.rate_scale(self.warmup),
            mutual_information=information,
            **{f"loss/{task.name}": loss for task, loss in zip(self.tasks, losses, strict=True)},
            **{f"weight/{task.name}": 0.5 / s**2 for task, s in zip(self.tasks, self.balance, strict=True)},
        )

    def validation_step(self, batch: list[Views]) -> None:
        for views in batch:
            inputs = self.network.start(self.network.encode(views.images()))
            for task in self.tasks:
                output, usage = self(inputs, task.name)
                labels = views.labels(task)
                self.tally(f"loss/{task.name}", task.task.loss(output, labels).sum(), len(labels))
                self.tally_usage(task.name, usage, len(labels))
                if task.name not in self.examples:
                    self.examples[task.name] = examples(task.name, inputs.images, labels, task.task.decode(output))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.adamw(self.lr, self.own_rates, self.weight_decay)

    def _passes(self, images: int) -> list[tuple[slice, slice]]:
        """Runs of images and of tasks, with as many tasks side by side as a micro-batch holds."""
        tasks = min(len(self.tasks), self.data.micro_batch)
        rows = self.data.micro_batch // tasks
        corners = product(range(0, images, rows), range(0, len(self.tasks), tasks))
        return [(slice(row, row + rows), slice(task, task + tasks)) for row, task in corners]

    def _together(self, inputs: Inputs, tasks: Sequence[BenchmarkTask]) -> tuple[list[Tensor], list[Usage]]:
        """One pass reads each weight and adds to its gradient once for all tasks, and shares the backbone's start."""
        routers = side_by_side([self.routers[task.name]() for task in tasks])
        features, usage = self.network(self.network.start(inputs).repeat(len(tasks)), routers)
        return [self.readouts[t.name](own) for t, own in zip(tasks, features.chunk(len(tasks)), strict=True)], usage

    @staticmethod
    def _balanced(loss: Tensor, scale: Tensor) -> Tensor:
        return loss / (2 * scale**2) + torch.log1p(scale**2)
