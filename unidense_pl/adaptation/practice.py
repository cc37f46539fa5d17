"""What one task's tuning steps are shown: batches of its support set, perhaps moved, and in parts that fit a pass."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unidense_pl.adaptation.jitter import jittered
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.models.network import Inputs, UniDense
from unidense_pl.models.quarters import random_corners
from unidense_pl.tasks.task import Task


class Shots(NamedTuple):
    """A task's labelled images, and the seed for all that is random in learning from them."""

    task: Task
    images: Tensor
    labels: Tensor
    seed: int = 0


class Portion(NamedTuple):
    inputs: Inputs
    labels: Tensor
    batch_size: int  # of the whole step


class Practice:
    """`most` bounds the images in one pass."""

    def __init__(self, network: UniDense, shots: Shots, recipe: Recipe, most: int) -> None:
        self.network = network
        self.shots = shots
        self.recipe = recipe
        self.most = most
        self.generator = torch.Generator().manual_seed(shots.seed)
        self.still = not (recipe.shift or recipe.mirror)
        self.batches_in_a_round = math.ceil(len(shots.images) / recipe.batch_size)
        self.inputs = network.encode(shots.images, most)
        images_recur = len(shots.images) < recipe.steps * recipe.batch_size
        if self.still and images_recur and not recipe.rest_scale:
            self.inputs = network.start(self.inputs, most)

    @property
    def has_equal_batches(self) -> bool:
        return len(self.shots.images) % self.batches_in_a_round == 0

    def __iter__(self) -> Iterator[list[Portion]]:
        """Endless rounds of the support set, each in a new order and in batches of nearly equal size."""
        while True:
            order = torch.randperm(len(self.shots.images), generator=self.generator)
            yield from map(self._portions, order.tensor_split(self.batches_in_a_round))

    def _portions(self, rows: Tensor) -> list[Portion]:
        images = self.shots.images
        pairs = self._examples(rows.to(images.device, non_blocking=images.is_cuda))
        if self.recipe.quarters:
            corners = random_corners(len(rows), images.device, self.generator).split(self.most)
            pairs = [(shown._replace(corners=own), truth) for (shown, truth), own in zip(pairs, corners, strict=True)]
        return [Portion(shown, truth, len(rows)) for shown, truth in pairs]

    def _examples(self, rows: Tensor) -> list[tuple[Inputs, Tensor]]:
        task, images, labels, _ = self.shots
        if self.still:
            return [(self.inputs.take(part), labels[part]) for part in rows.split(self.most)]
        recipe = self.recipe
        moved, truths = jittered(task, images[rows], labels[rows], recipe.shift, recipe.mirror, self.generator)
        return list(zip(map(self.network.encode, moved.split(self.most)), truths.split(self.most), strict=True))
