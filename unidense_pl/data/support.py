"""A user's labelled images as tensors at one working size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.data.census import Code
from unidense_pl.data.encodings import Encoding, show, understand
from unidense_pl.data.images import Array, Label, Picture, name_of, read_image, read_label
from unidense_pl.errors import UserError

MAX_SHOTS = 500
KEPT_LABEL_PIXELS = 2**20  # larger labels are thinned as they are read, so memory does not grow with their size


@dataclass(frozen=True)
class Support:
    images: Tensor
    labels: Tensor
    encoding: Encoding
    ignored: list[Code]
    white: int | None  # the value of white in the 16-bit images, if there were any

    def describe(self) -> str:
        ignored = f" Ignoring {', '.join(map(show, self.ignored))}." if self.ignored else ""
        unlabelled = self.labels[:, 0].isnan().float().mean()
        return f"{len(self.images)} pairs; {self.encoding.describe()}.{ignored} Unlabelled pixels: {unlabelled:.1%}."


def read_support(
    images: Sequence[Picture],
    labels: Sequence[Picture],
    kind: str | None,
    ignore: list[Code] | None,
    working_size: Callable[[Encoding, float], tuple[int, int]],
) -> Support:
    """`working_size` is given the encoding and the typical width over height."""
    if len(images) != len(labels) or not 1 <= len(images) <= MAX_SHOTS:
        raise UserError(f"got {len(images)} images and {len(labels)} labels; adapt takes 1 to {MAX_SHOTS} pairs.")
    shapes, thinned = zip(*map(_read_thinned, labels), strict=True)
    encoding, maps, ignored = understand(list(thinned), kind, ignore)
    size = working_size(encoding, median(width / height for height, width in shapes))

    resized, deep, brightest = [], [], 0
    for image, label, (height, width) in zip(images, thinned, shapes, strict=True):
        pixels = read_image(image)
        if abs(pixels.shape[1] * height - pixels.shape[0] * width) > max(*pixels.shape[:2], height, width):
            raise UserError(
                f"{name_of(image)} is {pixels.shape[1]} x {pixels.shape[0]} and its label {label.name} is "
                f"{width} x {height}. Give both the same shape and orientation."
            )
        resized.append(image_tensor(pixels, size, white=65535))
        deep.append(pixels.dtype == np.uint16)
        brightest = max(brightest, int(pixels.max()) if deep[-1] else 0)
    white = _white(brightest)
    stacked = torch.cat(
        [image * (65535 / white if is_deep else 1) for image, is_deep in zip(resized, deep, strict=True)]
    )
    truths = [F.interpolate(torch.from_numpy(m).permute(2, 0, 1)[None], size, mode="nearest-exact") for m in maps]
    return Support(stacked, torch.cat(truths), encoding, ignored, white if any(deep) else None)


def _read_thinned(picture: Picture) -> tuple[tuple[int, int], Label]:
    label = read_label(picture)
    height, width = label.pixels.shape[:2]
    scale = min(1, (KEPT_LABEL_PIXELS / (height * width)) ** 0.5)
    rows, columns = (
        ((np.arange(kept) + 0.5) * side / kept).astype(int)
        for side, kept in ((side, max(1, round(side * scale))) for side in (height, width))
    )
    return (height, width), label._replace(pixels=label.pixels[rows[:, None], columns])


def _white(brightest: int) -> int:
    """Cameras put 10 to 14 bits into 16-bit files, which would otherwise look black."""
    return 2 ** max(8, brightest.bit_length()) - 1


def image_tensor(pixels: Array, size: Sequence[int], white: int | None) -> Tensor:
    """[1, 3, height, width] in [0, 1], from what `read_image` returns."""
    top = (white or _white(int(pixels.max()))) if pixels.dtype == np.uint16 else 255 if pixels.dtype == np.uint8 else 1
    channels = [
        F.interpolate(torch.from_numpy(channel.astype(np.float32))[None, None], size, mode="bilinear", antialias=True)
        for channel in pixels.transpose(2, 0, 1)
    ]
    return (torch.cat(channels, 1) / top).clamp(0, 1)
