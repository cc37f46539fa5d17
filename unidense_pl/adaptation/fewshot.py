"""From a support set to a model for its task: embed the task, solve the readout, tune.

Stage 2's inner loop, stage 3 and `adapt` all come through `learn_task`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from unidense_pl.adaptation.jitter import jittered
from unidense_pl.adaptation.loop import bind, precast, tune
from unidense_pl.adaptation.ridge import solve_readout
from unidense_pl.adaptation.trainable import Rest, opened
from unidense_pl.errors import UserError
from unidense_pl.models.meta import EMBEDDING, MetaRouters
from unidense_pl.models.network import Inputs, TaskModel, UniDense
from unidense_pl.models.quarters import at_corners, random_corners
from unidense_pl.models.readout import Features
from unidense_pl.moe.router import RouterSet
from unidense_pl.progress import progress
from unidense_pl.tasks.task import Task

LEAST_REPLAYED_STEPS = 10  # fewer would not repay the recording


@dataclass(frozen=True)
class Recipe:
    """How a task is learned from its support set.

    Args:
        steps: Adam steps after the ridge start.
        batch_size: The most support images in a step.
        router_lr: Rate of the routers.
        readout_lr: Rate of the task's last convolution.
        rest_scale: The rest of the network is tuned at this share of `readout_lr`. The VAE never is.
        rest: What that means: all its weights, its biases, or LoRA on its backbone's linear layers and experts.
        shift: Each step moves each image by up to this share of its side, at most 0.5.
        mirror: Each step mirrors half of the images.
        quarters: Each step decodes and scores one random quarter of each image. For the paper's head.
    """

    steps: int = 30
    batch_size: int = 10
    router_lr: float = 1e-3
    readout_lr: float = 1e-4
    rest_scale: float = 0.0
    rest: Rest = "all"
    shift: float = 0.0
    mirror: bool = False
    quarters: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1 or min(self.steps, self.router_lr, self.readout_lr, self.rest_scale) < 0:
            raise UserError(f"steps and rates cannot be negative, and a batch needs an image: {self}")
        if not 0 <= self.shift <= 0.5:
            raise UserError(f"the recipe's shift is {self.shift}, and must be from 0 to 0.5.")

    def rates(self) -> dict[str, float]:
        """For each part of a `TaskModel`."""
        return {"routers": self.router_lr, "readout": self.readout_lr, "network": self.rest_scale * self.readout_lr}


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


@torch.no_grad()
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
    """Adapt to the support `images` and `labels`. Neither `network` nor `meta` changes.

    `micro_batch` bounds the images in one pass; it changes the memory needed and not the result. With `compiled`, the
    steps run compiled blocks, and on a GPU as a CUDA graph.
    """
    most = min(recipe.batch_size, micro_batch or recipe.batch_size)
    if recipe.rest_scale:
        with seeded_weights(seed):
            network = opened(network, recipe.rest)
    model = task_model(network, meta, task.channels, seed)
    model.embedding = embed(meta, task, images, labels, most)
    quick = model if recipe.rest_scale else model.on(precast(network))
    inputs = quick.network.encode(images, most)
    still = not (recipe.shift or recipe.mirror)
    if still and not recipe.rest_scale and len(images) < recipe.steps * recipe.batch_size:  # each image comes again
        inputs = quick.network.start(inputs, most)

    bar = partial(progress, disable=not verbose)
    solve_readout(model.readout, task, bar(_examples(quick, inputs, labels, most), "solving", len(images)))

    generator = torch.Generator().manual_seed(seed)

    def examples(rows: Tensor) -> list[tuple[Inputs, Tensor]]:
        if still:
            return [(inputs.take(part), labels[part]) for part in rows.split(most)]
        moved, truths = jittered(task, images[rows], labels[rows], recipe.shift, recipe.mirror, generator)
        return list(zip(map(quick.network.encode, moved.split(most)), truths.split(most), strict=True))

    def parts(rows: Tensor) -> list[tuple[Inputs, Tensor, int]]:
        pairs = examples(rows.to(images.device, non_blocking=images.is_cuda))
        if recipe.quarters:
            corners = random_corners(len(rows), images.device, generator).split(most)
            pairs = [(shown._replace(corners=own), truth) for (shown, truth), own in zip(pairs, corners, strict=True)]
        return [(shown, truth, len(rows)) for shown, truth in pairs]

    def loss(twin: TaskModel, part: tuple[Inputs, Tensor, int]) -> Tensor:
        shown, truth, batch_size = part
        output, _ = twin(shown)
        return task.loss(output, at_corners(truth, shown.corners, output.shape[-2:])).sum() / batch_size

    same_sizes = len(images) % math.ceil(len(images) / recipe.batch_size) == 0  # of all batches
    replay = compiled and images.is_cuda and network.is_stock and same_sizes and recipe.steps >= LEAST_REPLAYED_STEPS
    batches = bar(_batches(len(images), recipe.batch_size, generator), "tuning", recipe.steps)
    with batches, quick.network.compiling(compiled):
        return Adapted(model, tune(quick, map(parts, batches), loss, recipe.steps, recipe.rates(), replay))


def _examples(model: TaskModel, inputs: Inputs, labels: Tensor, batch_size: int) -> Iterator[tuple[Features, Tensor]]:
    for start in range(0, len(labels), batch_size):
        rows = slice(start, start + batch_size)
        features, _ = model.features(inputs.take(rows))
        yield from zip(features.chunk(len(features.fine)), labels[rows].split(1), strict=True)


def _batches(count: int, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Endless passes over the support set, each in a new order and in batches of nearly equal size."""
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // batch_size))
