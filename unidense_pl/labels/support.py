"""A user's labelled images: all checked and understood at once, then read again one by one at any size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding, show
from unidense_pl.labels.images import Array, Label, Picture, name_of, read_image, read_label
from unidense_pl.labels.inference import MAX_CLASSES, NO_MARKER, understand
from unidense_pl.labels.mask_classes import Code, distinct, known_pixels
from unidense_pl.labels.pairs import Pairs
from unidense_pl.labels.polygons import Drawing
from unidense_pl.labels.storage import Form

# Labels are understood from a sample, so that memory does not grow with their size or number.
SAMPLE_PIXELS = 2**20
ALL_SAMPLE_PIXELS = 2**25
SPARSE = 0.9  # with a larger share of unlabelled pixels, the labels are clicks or scribbles
RUN = 8  # the sample keeps this many neighbouring rows and columns together, so that thin lines stay lines


@dataclass(frozen=True)
class Support:
    images: Sequence[Picture]
    labels: Sequence[Picture | Drawing]
    form: Form
    encoding: Encoding
    ignore: list[Code] | None  # as the user named them
    ignored: list[Code]  # in the labels' form
    white: int | None  # the value of white in the 16-bit images, if there are any
    shape: tuple[int, int]  # the images' typical height and width
    unlabelled: float
    zeros: float  # the share of values that are 0, unless the user has said what that means

    def __len__(self) -> int:
        return len(self.images)

    def describe(self) -> str:
        return f"{len(self)} pairs; {self.encoding.describe()}.{self.remarks()}"

    def remarks(self) -> str:
        text = ""
        if self.zeros > 0.01:
            text += f" {self.zeros:.0%} are 0 and count as data; if they are holes, pass --ignore=0."
        if self.ignored:
            text += f" Ignoring {', '.join(map(show, self.ignored))}."
        return f"{text} Unlabelled pixels: {self.unlabelled:.1%}."

    def take(self, rows: Sequence[int]) -> "Support":
        return replace(self, images=[self.images[row] for row in rows], labels=[self.labels[row] for row in rows])

    def stored(self, index: int) -> Array:
        """A whole label, in the user's own numbers."""
        return self.form.conform(load_label(self.labels[index]))

    def image(self, index: int, size: Sequence[int]) -> Tensor:
        return image_tensor(read_image(self.images[index]), size, self.white)

    def resized(self, index: int, size: Sequence[int]) -> Array:
        """A label of that size, in the user's own numbers."""
        stored = self.stored(index)
        small = nearest(stored, size)
        if self.unlabelled > SPARSE:  # clicks and scribbles would fall between the samples
            rows, columns = known_pixels(stored, self.ignored).nonzero()
            small[rows * size[0] // stored.shape[0], columns * size[1] // stored.shape[1]] = stored[rows, columns]
        return small

    def label(self, index: int, size: Sequence[int]) -> Tensor:
        """[1, channels, height, width], as the encoding's task takes it."""
        encoded = self.encoding.encode(self.resized(index, size), self.ignored)
        return torch.from_numpy(encoded).permute(2, 0, 1)[None]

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


def read_support(pairs: Pairs, kind: str | None, ignore: list[Code] | None) -> Support:
    samples = []
    shapes = []
    brightest = []
    for image, source in zip(pairs.images, pairs.labels, strict=True):
        pixels = read_image(image)
        label = load_label(source)
        check_shapes(image, pixels.shape, label.name, label.pixels.shape)
        samples.append(_sample(label, min(SAMPLE_PIXELS, ALL_SAMPLE_PIXELS // len(pairs.images))))
        shapes.append(pixels.shape[:2])
        if pixels.dtype == np.uint16:
            brightest.append(int(pixels.max()))

    form = Form.of(samples)
    ignored = [code for named in ignore or () if named != NO_MARKER for code in form.stored(named)]
    wary = NO_MARKER not in (ignore or ())
    encoding = understand(samples, form, kind, ignored, wary)
    thinned = [form.conform(sample)[::3, ::3] for sample in samples]
    asked = wary and encoding.kind == "values" and (0,) * form.channels not in ignored
    zeros = np.mean([1 - pixels.any(2).mean() for pixels in thinned]) if asked else 0
    unlabelled = np.mean([np.isnan(encoding.encode(pixels, ignored)).mean() for pixels in thinned])
    side = median((h * w) ** 0.5 for h, w in shapes)
    stretch = median(w / h for h, w in shapes) ** 0.5
    shape = max(1, round(side / stretch)), max(1, round(side * stretch))
    white = _white(max(brightest)) if brightest else None
    return Support(
        pairs.images, pairs.labels, form, encoding, ignore, ignored, white, shape, float(unlabelled), float(zeros)
    )


def check_shapes(image: Picture, shape: Sequence[int], label: str, label_shape: Sequence[int]) -> None:
    """A label may have another size than its image, but not other proportions."""
    height, width = label_shape[:2]
    if abs(shape[1] * height - shape[0] * width) > max(*shape[:2], height, width):
        raise UserError(
            f"{name_of(image)} is {shape[1]} x {shape[0]} and its label {label} is "
            f"{width} x {height}. Give both the same shape and orientation."
        )


def load_label(source: Picture | Drawing) -> Label:
    return source.draw() if isinstance(source, Drawing) else read_label(source)


def _sample(label: Label, most: int) -> Label:
    """About `most` of its pixels, which include every id or colour of a mask, however rare."""
    pixels = label.pixels
    every = (pixels.shape[0] * pixels.shape[1] / most) ** 0.5
    if every <= 1:
        return label
    rows, columns = (np.arange(side) // RUN % every < 1 for side in pixels.shape[:2])
    changed = (pixels[:, 1:] != pixels[:, :-1]).any(2)
    if pixels.shape[2] in (1, 3) and 0 < changed.sum() <= SAMPLE_PIXELS:
        changes = np.argwhere(changed)
        _, kinds, _ = distinct(np.nan_to_num(pixels[changes[:, 0], changes[:, 1] + 1][None]).astype(np.int64))
        firsts = changes[np.unique(kinds, return_index=True)[1]]  # where each value first appears
        if len(firsts) <= MAX_CLASSES:
            for row, column in firsts:
                rows[row : row + 2 * RUN] = True
                columns[max(0, column - RUN) : column + 2 * RUN] = True
    return label._replace(pixels=pixels[rows][:, columns])


def nearest(pixels: Array, size: Sequence[int]) -> Array:
    def centres(axis: int) -> Array:
        return ((np.arange(size[axis]) + 0.5) * pixels.shape[axis] / size[axis]).astype(int)

    return pixels[centres(0)[:, None], centres(1)]


def _white(brightest: int) -> int:
    """Cameras put 10 to 14 bits into 16-bit files, which would otherwise look black."""
    return 2 ** max(8, brightest.bit_length()) - 1


def white_of(pixels: Array, white: int | None) -> int:
    """The value of white in what `read_image` returns. `white` is that of 16-bit images, if it is known."""
    if pixels.dtype == np.uint16:
        return white or _white(int(pixels.max()))
    return 255 if pixels.dtype == np.uint8 else 1


def image_tensor(pixels: Array, size: Sequence[int], white: int | None) -> Tensor:
    """[1, 3, height, width] in [0, 1], from what `read_image` returns."""
    channels = [
        F.interpolate(torch.from_numpy(channel.astype(np.float32))[None, None], size, mode="bilinear", antialias=True)
        for channel in pixels.transpose(2, 0, 1)
    ]
    return torch.cat(channels, 1).div_(white_of(pixels, white)).clamp_(0, 1)
