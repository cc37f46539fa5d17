"""Labelled sets, one class for each of UniBoost's tasks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.label import read_label
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import Support
from unidense_pl.language.names import BACKGROUND, Vocabulary

NO_CLASS = -1


class Text(NamedTuple):
    """A caption, a class's name, or a question with the answers that people gave."""

    words: str
    answers: tuple[str, ...] = ()

    @property
    def is_true(self) -> bool:
        """For a statement."""
        return self.answers == ("true",)

    def credit(self) -> dict[str, float]:
        """VQA's accuracy for each answer: a third for each person who gave it, with each person left out in turn."""
        total = len(self.answers)
        counts = Counter(self.answers)
        if total <= 3:  # too few people to leave one out
            return {answer: count / total for answer, count in counts.items()}
        credits = {}
        for answer, count in counts.items():
            without_a_giver = min(1, (count - 1) / 3)
            without_another = min(1, count / 3)
            credits[answer] = (count * without_a_giver + (total - count) * without_another) / total
        return credits


@dataclass(frozen=True)
class LabelledSet:
    task: ClassVar[str]
    views: ClassVar[int] = 1  # images in one example
    images: Sequence[Path]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def names(self) -> list[str]:
        """Of its classes."""
        return []

    def maps(self, row: int, size: Sequence[int]) -> Tensor | None:
        """[1, channels, height, width], with NaN where a pixel has no label."""
        return None

    def read(self, row: int, side: int, size: int, corner: Sequence[float]) -> tuple[Tensor, Tensor | None]:
        """The image and its maps, as squares of `side`. Training is at `size`."""
        image = Scene.rgb(self.images[row]).tensor((side, side))
        return image, self.maps(row, (side, side))

    def texts(self, row: int) -> Sequence[Text]:
        return ()

    def fingerprint(self) -> object:
        """What besides the images' names decides its labels."""
        return None

    def mentions(self, vocabulary: Vocabulary) -> bool:
        texts = (text for row in range(len(self)) for text in self.texts(row))
        return vocabulary.mentioned(*self.names) or any(vocabulary.mentioned(t.words, *t.answers) for t in texts)

    def without(self, held_out: Vocabulary) -> Self:
        return self


@dataclass(frozen=True)
class Segments(LabelledSet):
    """A map holds each pixel's place in `names`, or `NO_CLASS`."""

    task = "segmentation"
    labels: Sequence[Path | Drawing]
    classes: dict[int, str | None]  # for each id that the masks show; None leaves its pixels unlabelled
    checksum: int = 0  # of the masks

    @property
    def names(self) -> list[str]:
        return sorted({name for name in self.classes.values() if name and name != BACKGROUND})

    def maps(self, row: int, size: Sequence[int]) -> Tensor:
        return self.places(nearest(mask_ids(self.labels[row]), size))

    def places(self, mask: Array) -> Tensor:
        places: dict[str | None, float] = {name: place for place, name in enumerate(self.names)}
        places |= {BACKGROUND: NO_CLASS, None: math.nan}
        numbers = {key: places[name] for key, name in self.classes.items()}
        ids, inverse = np.unique(mask, return_inverse=True)
        table = torch.tensor([numbers.get(key, math.nan) for key in ids.tolist()]).float()
        return table[inverse][None, None]

    def without(self, held_out: Vocabulary) -> Self:
        classes = {key: name if name and not held_out.mentioned(name) else None for key, name in self.classes.items()}
        return replace(self, classes=classes)

    def fingerprint(self) -> object:
        return self.classes, self.checksum


def mask_ids(source: Path | Drawing) -> Array:
    label = source.draw() if isinstance(source, Drawing) else read_label(source)
    in_colour = label.pixels.shape[2] > 1 and np.ptp(label.pixels, axis=2).any()  # its channels differ somewhere
    if label.lossy or in_colour:
        raise UserError(f"{source} holds colours or is lossy. Save masks as PNG files of class ids.")
    return label.pixels[..., 0]


@dataclass(frozen=True)
class Described(LabelledSet):
    about: Sequence[Sequence[Text]]

    def texts(self, row: int) -> Sequence[Text]:
        return self.about[row]

    def fingerprint(self) -> object:
        return self.about

    def without(self, held_out: Vocabulary) -> Self:
        kept = [[text for text in own if not held_out.mentioned(text.words, *text.answers)] for own in self.about]
        rows = [row for row, own in enumerate(kept) if own]
        return replace(self, images=[self.images[row] for row in rows], about=[kept[row] for row in rows])


class Captions(Described):
    task = "captioning"


class Questions(Described):
    task = "question answering"


class Statements(Described):
    """`images` has the left one of each pair. A statement's one answer is `true` or `false`."""

    task = "reasoning"
    views = 2

    def read(self, row: int, side: int, size: int, corner: Sequence[float]) -> tuple[Tensor, None]:
        pair = self.images[row], right_of(self.images[row])
        return torch.cat([Scene.rgb(image).tensor((side, side)) for image in pair]), None


def right_of(left: Path) -> Path:
    """As NLVR2 names them."""
    return left.with_stem(left.stem.removesuffix("img0") + "img1")


class Classified(Described):
    task = "classification"

    @cached_property
    def names(self) -> list[str]:
        return sorted({text.words for (text,) in self.about})


@dataclass(frozen=True)
class Measured(LabelledSet):
    task = "regression"
    support: Support

    def maps(self, row: int, size: Sequence[int]) -> Tensor:
        return self.support.label(row, size)

    def fingerprint(self) -> object:
        return self.support.encoding, self.support.ignored


@dataclass(frozen=True)
class Restored(LabelledSet):
    task = "restoration"
    labels: Sequence[Path]

    def read(self, row: int, side: int, size: int, corner: Sequence[float]) -> tuple[Tensor, Tensor]:
        """A window of `size` pixels, since shrinking the whole image would average the noise out.

        `corner` says how far down and across the window is, each from 0 to 1.
        """
        flawed = Scene.rgb(self.images[row])
        clean = Scene.rgb(self.labels[row])
        if flawed.size != clean.size:
            raise UserError(f"{self.images[row]} and {self.labels[row]} differ in size. Replace one.")
        height, width = clean.size
        top = round(corner[0] * max(0, height - size))
        left = round(corner[1] * max(0, width - size))
        window = slice(top, top + size), slice(left, left + size)
        return flawed.crop(window).tensor((side, side)), clean.crop(window).tensor((side, side))
