"""Stage 1: multi-task pre-training of the backbone, with routers and a readout for each base task."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unidense_pl.checkpoints import task_key
from unidense_pl.data.batches import Views
from unidense_pl.errors import UserError
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.heads import Head
from unidense_pl.models.network import Inputs, UniDense
from unidense_pl.models.quarters import at_corners, random_corners
from unidense_pl.models.sharp_head import SharpHead
from unidense_pl.moe.experts import GroupedLinear
from unidense_pl.moe.information import RunningInformation
from unidense_pl.moe.router import RouterSet, Usage
from unidense_pl.progress import progress
from unidense_pl.stages.base import TrainingStage
from unidense_pl.stages.distillation import distil, step_count
from unidense_pl.stages.head_lessons import Lessons, image_count
from unidense_pl.tasks.benchmark import Benchmark, BenchmarkTask
from unidense_pl.training.step import touch


class _Pass(NamedTuple):
    tasks: slice
    inputs: dict[int, Inputs]  # for each set of images
    labels: list[Tensor]  # for each of the tasks
    last: bool  # of its step


class MultiTaskPretrainModule(TrainingStage):
    """Stage 1. An image counts towards a micro-batch once for each task that it is passed for.

    Args:
        backbone: The pretrained backbone, converted to experts.
        head: Builds the head for it.
        fold: The benchmark's fold. All tasks that it does not hold out are trained.
        lr: AdamW's peak rate. At 0, a sharp head is not taught either.
        backbone_lr: A peak rate for the pretrained weights alone. By default, `lr`.
        expert_lr: A peak rate for the experts among them. By default, `backbone_lr`.
        router_lr: A peak rate for the routers alone. By default, `lr`.
        warmup: The share of steps over which the rate rises, before its cosine decay.
        weight_decay: For the matrices and kernels of the network and the readouts.
        information_weight: Weight of the mutual information between tasks and experts.
        load_balancing: Give that weight to a load-balancing loss instead.
        router_noise: Add Eq. 3's noise to the routers' logits.
        recompute: Activation checkpointing: less memory for about a third more time.
        compile: Compile the network's blocks, which takes minutes at the start.
        quarters: Each task decodes and scores one random quarter of each image. For the paper's head.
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
        compile: bool = False,
        quarters: bool = False,
    ) -> None:
        super().__init__(fold, compile)
        if not backbone.gates:
            raise UserError(f"{type(backbone).__name__} has no MoE layer, so there would be no routers to learn.")
        self.lr = lr
        self.warmup = warmup
        self.weight_decay = weight_decay
        self.information_weight = information_weight
        self.load_balancing = load_balancing
        self.router_noise = router_noise
        self.quarters = quarters
        self.network = UniDense(backbone, head(backbone))
        self.network.recompute_activations(recompute)
        self.network.architecture()  # raises now if a checkpoint could not hold it
        experts = {f"{name}.": expert_lr for name, layer in self.named_modules() if isinstance(layer, GroupedLinear)}
        self.own_rates = experts | {"network.backbone.": backbone_lr, "routers.": router_lr}

    def take_tasks(self, benchmark: Benchmark) -> None:
        """Each base task gets its routers, its readout and its weight in the loss."""
        super().take_tasks(benchmark)
        self.tasks = sorted(benchmark.base_tasks(self.fold), key=lambda task: task.image_set)
        gates = self.network.backbone.gates
        head = self.network.head
        if isinstance(head, SharpHead):
            head.expect_channels(sum(task.kind.channels for task in self.tasks))
        self.routers = nn.ModuleDict({task_key(task.name): RouterSet(gates, self.router_noise) for task in self.tasks})
        self.readouts = nn.ModuleDict({task_key(task.name): head.readout(task.kind.channels) for task in self.tasks})
        self.balance = nn.Parameter(torch.ones(len(self.tasks)))
        self.information = RunningInformation(gates, len(self.tasks), load_balancing=self.load_balancing)

    def on_fit_start(self) -> None:
        """A new run teaches a sharp head. The first rank does, so that all have the very same."""
        head = self.network.head
        if not isinstance(head, SharpHead) or self.trainer.ckpt_path or not self.lr:
            return
        started = time.monotonic()
        kinds = [task.kind for task in self.tasks]
        if self.trainer.is_global_zero:
            self.seed_step(self.data.seed)
            backbone = self.network.backbone.eval()
            steps = step_count(head, self.trainer.max_steps)
            count = image_count(backbone, self.data.size, head.base_tasks.out_channels, steps)
            views = self.trainer.strategy.batch_to_device(self.data.training_views(count))
            with self.trainer.precision_plugin.forward_context():
                distil(head, Lessons(backbone, self.tasks, views), kinds, steps)
            self.train()
        state = {name: tensor.cpu() for name, tensor in head.state_dict().items()}
        head.load_state_dict(self.trainer.strategy.broadcast(state))
        head.hand_over(kinds, list(self.readouts.values()))  # type: ignore[arg-type]
        self.seconds_before_steps = time.monotonic() - started

    def forward(self, inputs: Inputs, task: str) -> tuple[Tensor, list[Usage]]:
        features, usage = self.network(inputs, self.routers[task_key(task)]())
        return self.readouts[task_key(task)](features), usage

    def training_step(self, batch: list[Views]) -> None:
        """`batch` has equally many views of each set of images."""
        self.seed_step(self.data.seed)
        losses = torch.zeros_like(self.balance)
        probability = torch.zeros_like(self.information.probability)
        with self.network.compiling(self.compiles):
            for tasks, inputs, labels, last in self._passes(batch):
                loss, used = self._side_by_side(self.tasks[tasks], inputs, labels)
                share = len(labels[0]) / self.data.batch_size
                reward = self.information.surrogate(tasks, used)
                objective = self._balanced(loss, self.balance[tasks]).sum() - self.information_weight * reward
                self.accumulate(share * objective + (touch(self.routers, self.readouts) if last else 0), last)
                losses[tasks] += share * loss.detach()
                probability[tasks] += share * used.detach()

        losses = self.total(losses)
        self.information.update(self.total(probability))
        information = self.information.value()
        reward = self.information.reward() if self.load_balancing else information
        report = {"mutual_information": information}
        report |= {f"loss/{task.name}": loss for task, loss in zip(self.tasks, losses, strict=True)}
        report |= {f"weight/{task.name}": 0.5 / s**2 for task, s in zip(self.tasks, self.balance, strict=True)}
        objective = self._balanced(losses, self.balance).sum() - self.information_weight * reward
        self.finish_step(objective, self.rate_scale(self.warmup), report)

    def validation_step(self, batch: list[Views]) -> None:
        for task, views, inputs in self._each_task(batch):
            output, usage = self(inputs, task.name)
            labels = views.labels(task)
            self.tally(f"loss/{task.name}", task.kind.loss(output, labels).sum(), len(labels))
            self.tally_usage(task.name, usage, len(labels))
            if task.name not in self.examples:
                self.show(task.name, task, inputs.images, labels, task.kind.decode(output))

    @torch.no_grad()
    def count_experts(self) -> None:
        self.eval()  # without the routers' noise
        limit = self.trainer.limit_val_batches  # Lightning refuses a share of batches whose number it does not know
        batches = islice(self.data.val_dataloader(), limit if isinstance(limit, int) else None)
        for loaded in progress(batches, "counting experts", disable=not self.trainer.is_global_zero):
            batch = self.trainer.strategy.batch_to_device(self.data.on_before_batch_transfer(loaded, 0))
            with self.trainer.precision_plugin.forward_context():
                for task, views, inputs in self._each_task(batch):
                    routers = self.routers[task_key(task.name)]()
                    _, usage = self.network.backbone(inputs.encoded, routers, inputs.started)
                    self.tally_usage(task.name, usage, len(views.keys))
        self.keep_frequencies(self.means())
        self.train()

    def _each_task(self, batch: list[Views]) -> Iterator[tuple[BenchmarkTask, Views, Inputs]]:
        for views in batch:
            inputs = self.network.start(self.network.encode(views.images()))
            yield from ((task, views, inputs) for task in self.tasks if task.image_set == views.image_set)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.adamw(self.lr, self.own_rates, self.weight_decay)

    def _passes(self, batch: list[Views]) -> Iterator[_Pass]:
        """Runs of images and of tasks, with as many tasks side by side as a micro-batch holds."""
        most = self.data.micro_batch
        task_runs = _runs(len(self.tasks), most)
        images_in_a_pass = max(1, most // len(self.tasks))
        chunks = _runs(len(batch[0].keys), most)
        for chunk in chunks:
            views = {own.image_set: own.take(chunk) for own in batch}
            inputs = {number: self.network.encode(own.images()) for number, own in views.items()}
            labels = [views[task.image_set].labels(task) for task in self.tasks]
            passes = list(product(_runs(len(labels[0]), images_in_a_pass), task_runs))
            for rows, tasks in passes:
                last = chunk == chunks[-1] and (rows, tasks) == passes[-1]
                taken = {number: own.take(rows) for number, own in inputs.items()}
                yield _Pass(tasks, taken, [truth[rows] for truth in labels[tasks]], last)

    def _side_by_side(
        self, tasks: Sequence[BenchmarkTask], inputs: dict[int, Inputs], labels: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each task's loss and use of experts, from one pass."""
        started = []
        for number, sharing in groupby(tasks, lambda task: task.image_set):
            # Tasks on the same images also share the layers before the first router.
            started += [self.network.start(inputs[number])] * len(list(sharing))
        if self.quarters:
            started = [own._replace(corners=random_corners(len(own.images), self.device)) for own in started]
        features, usage = self.network.side_by_side(started, [self.routers[task_key(task.name)]() for task in tasks])
        losses = []
        for task, shown, own, truth in zip(tasks, started, features, labels, strict=True):
            output = self.readouts[task_key(task.name)](own)
            losses.append(task.kind.loss(output, at_corners(truth, shown.corners, output.shape[-2:])).mean())
        return torch.stack(losses), self.information.flatten(usage)

    @staticmethod
    def _balanced(loss: Tensor, scale: Tensor) -> Tensor:
        return loss / (2 * scale**2) + torch.log1p(scale**2)


def _runs(count: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, count, length)]
