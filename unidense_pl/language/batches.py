"""Which images make each batch, and reading them. Every choice follows from the seed and the step alone."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.data.seeds import epoch_order, seeded
from unidense_pl.language.sets import LabelledSet, Text

SCALES = 0.8, 1.2
TEXTS_OF_AN_IMAGE = 4  # in one training batch


class Draw(NamedTuple):
    """Images of one set. In training each has a seed, for its choice of texts and for any crop."""

    title: str
    rows: list[int]
    seeds: list[int] | None = None
    cropped: bool = False


class Batch(NamedTuple):
    title: str
    images: Tensor
    maps: Tensor | None
    texts: list[Text]
    owners: list[int]  # each text's image, or pair of images


class Turns:
    """Sets take turns, a batch each. Twice the images come twice as often, and a set counts as `least` or more."""

    def __init__(self, lengths: Mapping[str, int], least: int, batch_size: int, seed: int) -> None:
        self.lengths = lengths
        self.least = least
        self.batch_size = batch_size
        self.seed = seed
        self.batches = {title: math.ceil(max(length, least) / batch_size) for title, length in lengths.items()}
        turns = [(title, number) for title, count in self.batches.items() for number in range(count)]
        self.epoch = sorted(turns, key=lambda turn: turn[1] / self.batches[turn[0]])

    def __call__(self, step: int, share: slice) -> Draw:
        epoch, place = divmod(step, len(self.epoch))
        title, number = self.epoch[place]
        length = self.lengths[title]
        first = (epoch * self.batches[title] + number) * self.batch_size
        places = (divmod(position, length) for position in range(first, first + self.batch_size)[share])
        rows = [int(epoch_order(self.seed, repeat, length)[place]) for repeat, place in places]
        seeds = seeded(self.seed, "draw", step).integers(2**63, size=self.batch_size)[share]
        return Draw(title, rows, seeds.tolist(), length < self.least)


def read_batch(sets: Mapping[str, LabelledSet], size: int, draw: Draw) -> Batch:
    source = sets[draw.title]
    images = []
    maps = []
    texts = []
    owners = []
    for place, row in enumerate(draw.rows):
        own = list(source.texts(row))
        side = size
        corner = [0.5, 0.5]
        if draw.seeds is not None:
            rng = np.random.default_rng(draw.seeds[place])
            own = [own[index] for index in rng.permutation(len(own))[:TEXTS_OF_AN_IMAGE]]
            side = round(size * rng.uniform(*SCALES)) if draw.cropped else size
            corner = rng.random(2).tolist()
        image, labels = source.read(row, side, size, corner)
        left, top = (round(share * (size - side)) for share in corner)
        margins = left, size - side - left, top, size - side - top  # negative ones crop
        images.append(F.pad(image, margins, value=0.5))
        if labels is not None:
            maps.append(F.pad(labels, margins, value=math.nan))
        texts += own
        owners += [place] * len(own)
    return Batch(draw.title, torch.cat(images), torch.cat(maps) if maps else None, texts, owners)
