"""From a support set to a model for its task: embed the task, solve the readout, tune.

Stage 2's inner loop, stage 3 and `adapt` all come through `learn_tasks`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.adaptation.loop import bind, precast, tune
from unidense_pl.adaptation.practice import Portion, Practice, Shots
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.adaptation.ridge import solve_readout
from unidense_pl.adaptation.trainable import opened
from unidense_pl.models.meta import EMBEDDING, MetaRouters
from unidense_pl.models.network import Inputs, TaskModel, UniDense
from unidense_pl.models.quarters import at_corners
from unidense_pl.models.readout import Features
from unidense_pl.moe.router import RouterSet
from unidense_pl.progress import progress
from unidense_pl.tasks.task import Task

LEAST_REPLAYED_STEPS = 10  # fewer would not repay the recording


@dataclass(frozen=True)
class Adapted:
    start: TaskModel  # with the task's embedding and solved readout, and otherwise the shared parameters themselves
    tuned: dict[str, Tensor]

    def model(self) -> TaskModel:
        return bind(self.start, self.tuned)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Layers built inside start from `seed`, and the caller's random numbers go on undisturbed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def task_model(network: UniDense, meta: MetaRouters | None, channels: int, seed: int = 0) -> TaskModel:
    """A model that awaits its readout and embedding. Without meta-routers it gets new, seeded routers."""
    with seeded_weights(seed):
        readout = network.head.readout(channels)
        if meta is None:
            model = TaskModel(network, RouterSet(network.backbone.gates), readout)
        else:
            embedding = None if meta.encoder is None else torch.zeros(EMBEDDING)
            model = TaskModel(network, meta.routers, readout, meta.projections, embedding)
    return model.to(next(network.parameters()).device)


def embed(meta: MetaRouters | None, task: Task, images: Tensor, labels: Tensor, batch_size: int) -> Tensor | None:
    """The task embedding: the mean of the support examples' tokens."""
    if meta is None or meta.encoder is None:
        return None
    parts = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([meta.encoder(part, task.targets(truth)) for part, truth in parts]).mean(0)


def learn_task(
    network: UniDense,
    meta: MetaRouters | None,
    task: Task,
    images: Tensor,
    labels: Tensor,
    recipe: Recipe,
    seed: int = 0,
    micro_batch: int | None = None,
    verbose: bool = False,
    compiled: bool = False,
) -> Adapted:
    """`learn_tasks` for one."""
    (adapted,) = learn_tasks(network, meta, [Shots(task, images, labels, seed)], recipe, micro_batch, verbose, compiled)
    return adapted


@torch.no_grad()
def learn_tasks(
    network: UniDense,
    meta: MetaRouters | None,
    tasks: Sequence[Shots],
    recipe: Recipe,
    micro_batch: int | None = None,
    verbose: bool = False,
    compiled: bool = False,
) -> list[Adapted]:
    """Adapt to each task by itself. Neither `network` nor `meta` changes.

    `micro_batch` bounds the images in one pass, and as many tasks as that holds take their steps side by side. It
    changes the memory needed and not the result. With `compiled`, the steps run compiled blocks, and on a GPU as a
    CUDA graph.
    """
    most = min(recipe.batch_size, micro_batch or recipe.batch_size)
    adapted = []
    for shape, alike in groupby(tasks, lambda shots: shots.images.shape):
        for group in batched(alike, recipe.side_by_side(shape[0], micro_batch)):
            adapted += _learn_side_by_side(network, meta, group, recipe, most, verbose, compiled)
    return adapted


def _learn_side_by_side(
    network: UniDense,
    meta: MetaRouters | None,
    tasks: Sequence[Shots],
    recipe: Recipe,
    most: int,
    verbose: bool,
    compiled: bool,
) -> list[Adapted]:
    if recipe.rest_scale:
        (only,) = tasks
        with seeded_weights(only.seed):
            network = opened(network, recipe.rest)
    quick = network if recipe.rest_scale else precast(network)
    bar = partial(progress, disable=not verbose)
    starts = []
    practices = []
    for shots in tasks:
        task, images, labels, seed = shots
        model = task_model(network, meta, task.channels, seed)
        model.embedding = embed(meta, task, images, labels, most)
        practice = Practice(quick, shots, recipe, most)
        examples = _examples(model.on(quick), practice.inputs, labels, most)
        solve_readout(model.readout, task, bar(examples, "solving", len(images)))
        starts.append(model)
        practices.append(practice)

    together = _SideBySide([model.on(quick) for model in starts], [shots.task for shots in tasks])
    rates = {f"models.{number}.{part}": rate for number in range(len(tasks)) for part, rate in recipe.rates().items()}
    can_replay = tasks[0].images.is_cuda and network.is_stock and practices[0].has_equal_batches
    replay = compiled and can_replay and recipe.steps >= LEAST_REPLAYED_STEPS
    # A step has passes, and a pass has a portion for each task.
    steps = (list(zip(*portions, strict=True)) for portions in zip(*practices, strict=True))
    with bar(steps, "tuning", recipe.steps) as shown, quick.compiling(compiled):
        tuned = tune(together, shown, _SideBySide.loss, recipe.steps, rates, replay)
    return [Adapted(model, _within(tuned, f"models.{number}.")) for number, model in enumerate(starts)]


class _SideBySide(nn.Module):
    """Tasks on one network. No loss depends on another task's weights, so Adam moves each as it would alone."""

    def __init__(self, models: list[TaskModel], tasks: list[Task]) -> None:
        super().__init__()
        for model in models:  # they may all start from the same meta-routers, and each needs parameters of its own
            own = {name: nn.Parameter(p.detach(), p.requires_grad) for name, p in model.routers.named_parameters()}
            model.routers = bind(model.routers, own)
        self.models: Any = nn.ModuleList(models)
        self.tasks = tasks

    def loss(self, portions: Sequence[Portion]) -> Tensor:
        inputs = [portion.inputs for portion in portions]
        features, _ = self.models[0].network.side_by_side(inputs, [model.conditioned() for model in self.models])
        losses = []
        for task, model, own, portion in zip(self.tasks, self.models, features, portions, strict=True):
            output = model.readout(own)
            labels = at_corners(portion.labels, portion.inputs.corners, output.shape[-2:])
            losses.append(task.loss(output, labels).sum() / portion.batch_size)
        return torch.stack(losses).sum()


def _within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _examples(model: TaskModel, inputs: Inputs, labels: Tensor, batch_size: int) -> Iterator[tuple[Features, Tensor]]:
    for start in range(0, len(labels), batch_size):
        rows = slice(start, start + batch_size)
        features, _ = model.features(inputs.take(rows))
        yield from zip(features.chunk(len(features.fine)), labels[rows].split(1), strict=True)
