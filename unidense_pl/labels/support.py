"""A user's labelled images once they are understood, read again one by one at any size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.duplicates import duplicate_groups, signature
from unidense_pl.labels.encodings import ClassEncoding, Encoding, ObjectEncoding, show
from unidense_pl.labels.inference import ignoring
from unidense_pl.labels.label import Label, read_label
from unidense_pl.labels.mask_classes import Code, known_pixels
from unidense_pl.labels.rasters.raster import Array, Picture, Piece, Size, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.storage import Form
from unidense_pl.labels.zoning import Zoning

GLANCE = 64, 64  # the size at which images are compared
MOST_IN_A_GROUP = 2 / 3
SPARSE = 0.9  # with a larger share of unlabelled pixels, the labels are clicks or scribbles


class Zoned(NamedTuple):
    """A label of objects, which is read as zones."""

    source: Picture | Drawing
    zoning: Zoning


LabelSource = Picture | Drawing | Label | Zoned


class Layout(NamedTuple):
    size: Size
    pixel_size: tuple[float, float] | None


@dataclass(frozen=True)
class Support:
    images: Sequence[Picture | Scene]
    labels: Sequence[LabelSource]
    form: Form
    encoding: Encoding
    ignore: list[Code] | None  # as the user named them
    ignored: list[Code]  # in the labels' form
    bands: Bands
    shape: Size  # the images' typical height and width
    patchy: bool  # whether some image lacks data in places
    unlabelled: float
    zeros: float  # the share of values that are 0, unless the user has said what that means
    remark: str = ""  # on the labels' nodata value and the images' depths
    layouts: Sequence[Layout] = ()  # of the images as they were read, before any `take`
    given_groups: Sequence[int] = ()  # in place of those that comparing the images would find

    def __len__(self) -> int:
        return len(self.images)

    def describe(self) -> str:
        return f"{len(self)} pairs; {self.encoding.describe()}.{self.remarks()}"

    def remarks(self) -> str:
        text = ""
        if self.zeros > 0.01:
            text += (
                f" {self.zeros:.0%} are 0 and count as data; if they are holes, pass {ignoring(self.ignored, '0')} too."
            )
        if self.ignored:
            text += f" Ignoring {', '.join(map(show, self.ignored))}."
        return f"{text}{self.remark} Unlabelled pixels: {self.unlabelled:.1%}.{self.bands.describe()}"

    def take(self, rows: Sequence[int]) -> "Support":
        images = [self.images[row] for row in rows]
        return replace(self, images=images, labels=[self.labels[row] for row in rows], layouts=())

    def stored(self, index: int) -> Array:
        """A whole label, in the user's own numbers."""
        return self.form.conform(load_label(self.labels[index]))

    def truth(self, index: int) -> Array:
        """The same as a scorer takes it: for objects, with their ids before their zones."""
        if not isinstance(self.encoding, ObjectEncoding):
            return self.stored(index)
        label = load_label(self.labels[index])
        assert label.objects is not None
        return np.dstack([label.objects.astype(np.float32), label.pixels])

    def scene(self, index: int) -> Scene:
        return Scene.open(self.images[index], self.bands, checked=False)

    def image(self, index: int, size: Sequence[int]) -> Tensor:
        return self.scene(index).tensor(size)

    def resized(self, index: int, size: Sequence[int]) -> Array:
        """A label of that size, in the user's own numbers."""
        stored = self.stored(index)
        small = nearest(stored, size)
        if self.unlabelled > SPARSE:  # clicks and scribbles would fall between the samples
            rows, columns = known_pixels(stored, self.ignored).nonzero()
            small[rows * size[0] // stored.shape[0], columns * size[1] // stored.shape[1]] = stored[rows, columns]
        return small

    def label(self, index: int, size: Sequence[int]) -> Tensor:
        """[1, channels, height, width], as the encoding's task takes it. There is none where the image has no data."""
        scene = self.scene(index) if self.patchy else None
        filled = size if scene is None else scene.filled(size)
        encoded = self.encoding.encode(self.resized(index, filled), self.ignored)
        if scene is not None and (holes := scene.holes()) is not None:
            encoded[nearest(holes, filled)] = np.nan
        label = torch.from_numpy(encoded).permute(2, 0, 1)[None]
        if tuple(filled) == tuple(size):
            return label
        return F.pad(label, (0, size[1] - filled[1], 0, size[0] - filled[0]), value=math.nan)

    @cached_property
    def _alike(self) -> list[int]:
        pictures = (self.scene(index).thinned().tensor(GLANCE)[0].permute(1, 2, 0) for index in range(len(self)))
        found = duplicate_groups(np.stack([signature(picture.numpy()) for picture in pictures])).tolist()
        order = {group: place for place, group in enumerate(dict.fromkeys(found))}
        return [order[group] for group in found]

    @cached_property
    def is_one_scene(self) -> bool:
        """Whether most images are near-duplicates, as from a fixed camera."""
        return bool(np.bincount(self._alike).max() > MOST_IN_A_GROUP * len(self))

    @cached_property
    def groups(self) -> list[int]:
        """A number for each image, from 0 up. Near-duplicates share one, unless too little would be left to learn."""
        if self.given_groups:
            return list(self.given_groups)
        return list(range(len(self))) if self.is_one_scene else self._alike

    @cached_property
    def thickness(self) -> float:
        """How thick the labels' thinner structures are, as a share of the image's side: twice area over outline."""
        count = self.encoding.task.channels
        mass = np.zeros(count)
        outline = np.zeros(count)
        for index in range(0, len(self), math.ceil(len(self) / 10)):  # ten images are enough
            pixels = self.stored(index)
            side = (pixels.shape[0] * pixels.shape[1]) ** 0.5
            for lines in (pixels, pixels.swapaxes(0, 1)):  # some whole rows, then some whole columns
                lines = self.encoding.encode(lines[:: len(lines) // 128 + 1], self.ignored)
                pairs = np.stack([lines[:, 1:], lines[:, :-1]])
                pairs = pairs[:, ~np.isnan(pairs).any((0, 3))]
                if isinstance(self.encoding, ClassEncoding):
                    numbers = pairs[..., 0].astype(int)
                    mass += np.bincount(numbers[0], minlength=count) / side
                    outline += np.bincount(numbers[:, numbers[0] != numbers[1]].ravel(), minlength=count)
                elif pairs.size:
                    mass += abs(pairs[0] - np.median(pairs[0], 0)).sum(0) / side
                    outline += abs(pairs[0] - pairs[1]).sum(0)
        edged = (outline > 0) & (mass > 0)
        return float(np.quantile(mass[edged] / outline[edged], 0.25, method="lower")) if edged.any() else 1.0


def load_label(source: LabelSource) -> Label:
    if isinstance(source, Label):
        return source
    if isinstance(source, Zoned):
        return source.zoning(load_label(source.source))
    if isinstance(source, Piece) and isinstance(source.whole, Drawing):
        return source.whole.draw_within(source.window)
    return source.draw() if isinstance(source, Drawing) else read_label(source)
