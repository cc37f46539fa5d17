"""One of a user's images with its labels, on its way into a shard."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unidense_pl.data.manifest import KEY_LENGTH
from unidense_pl.data.members import resize_member
from unidense_pl.data.own.labelled import shard_label
from unidense_pl.data.packing import Maps
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.images import shown
from unidense_pl.labels.support import Support
from unidense_pl.tasks.benchmark import IMAGE


class LabelFile(NamedTuple):
    name: str  # in the shard
    one: Support  # of this view alone
    first_bit: int


class OwnView(NamedTuple):
    key: str
    image_set: int
    image: Path
    deep: bool  # whether any image of its set has more than 8 bits, so that all are stored as floats
    labels: list[LabelFile]
    checksums: list[int]

    def identity(self) -> object:
        return (
            self.deep,
            self.checksums,
            [(file.name, file.first_bit, file.one.bands.low, file.one.bands.high) for file in self.labels],
        )

    def load(self, size: int) -> Maps:
        scene = self.labels[0].one.scene(0)
        if self.deep:
            pixels = 255 * scene.tensor(scene.size)[0].permute(1, 2, 0).numpy()
        else:
            pixels = np.ascontiguousarray(np.broadcast_to(shown(scene.raster), (*scene.size, 3)))
        files = {IMAGE: resize_member(pixels, "bilinear", size)}
        classes = 0
        for file in self.labels:
            label = shard_label(file.one, size)
            files[file.name] = label[..., 0] if label.shape[2] == 1 else label
            if isinstance(file.one.encoding, ClassEncoding):
                for number in np.unique(label[~np.isnan(label)]).astype(int).tolist():
                    classes |= 1 << (file.first_bit + number)
        return Maps(files, classes)


def view_key(image_set: int, row: int, image: Path) -> str:
    """Its numbers make it unique, and its end recalls the file. WebDataset would cut a key at a dot."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", image.stem)
    return f"{image_set}_{row:05d}_{stem}"[:KEY_LENGTH]
