"""UniBoost's LightningDataModule."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader

from unidense_pl.data.episodes import spread_evenly
from unidense_pl.data.loader import StreamedData
from unidense_pl.data.rooms.render import RECORD
from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import Encoding
from unidense_pl.language.batches import Draw, Turns, read_batch
from unidense_pl.language.names import Vocabulary, fold_names
from unidense_pl.language.sets import LabelledSet, Measured, Segments
from unidense_pl.language.sources import Source, read_set

Fold = Literal["pascal-0", "pascal-1", "pascal-2", "pascal-3", "coco-0", "coco-1", "coco-2", "coco-3"]


class UniBoostData(StreamedData):
    """Labelled sets for several tasks. Counts are global: ranks share them out.

    Args:
        sets: Each set's name and files.
        root: The folder that their paths start from.
        only: The sets to use. By default all.
        fold: A fold of PASCAL-5i or COCO-20i, whose classes are held out.
        held_out: More names to hold out.
        size: Images are resized to a square of this side.
        batch_size: Images in a step, all of one set.
        least_images: A smaller set is repeated up to this many in an epoch, with random crops and scales.
        val_images: The most images of each set in a validation.
        workers: Loader processes for each rank. By default, by the cores that it has.
        seed: For every random choice.
    """

    def __init__(
        self,
        sets: dict[str, Source],
        root: str = ".",
        only: list[str] | None = None,
        fold: Fold | None = None,
        held_out: list[str] | None = None,
        size: int = 224,
        batch_size: int = 64,
        least_images: int = 64000,
        val_images: int = 256,
        workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(workers, size, batch_size=batch_size, least_images=least_images, val_images=val_images)
        if unknown := set(only or ()) - set(sets):
            raise UserError(f"data.only names {min(unknown)}, which is not among the sets: {', '.join(sets)}.")
        self.sources = {title: source for title, source in sets.items() if not only or title in only}
        self.root = Path(root).expanduser()
        self.fold = fold
        self.named = held_out or []
        self.held_out = [*fold_names(fold), *self.named]
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.least_images = least_images
        self.val_images = val_images

    @property
    def rendered(self) -> bool:
        return (self.root / RECORD).is_file()

    @property
    def note(self) -> str:
        return "rendered rooms" if self.rendered else ", ".join(self.sources)

    @cached_property
    def train_sets(self) -> dict[str, LabelledSet]:
        if not (found := self._withheld("train")):
            raise UserError("data.sets has no set with a train split.")
        return found

    @cached_property
    def val_sets(self) -> dict[str, LabelledSet]:
        """Of the trained sets. They choose `best.ckpt`, so they too are without the held-out classes."""
        scales = {title: own.support.encoding for title, own in self.train_sets.items() if isinstance(own, Measured)}
        return _on_scales(
            {title: own for title, own in self._withheld("val").items() if title in self.train_sets}, scales
        )

    def test_sets(self, scales: Mapping[str, Encoding]) -> dict[str, LabelledSet]:
        """Each set's test split, or else its validation split."""
        found = {}
        for title, source in self.sources.items():
            split = "test" if "test" in source.splits else "val"
            if split in source.splits:
                found[title] = self._read(title, split)
        return _on_scales(found, scales)

    def checksums(self) -> dict[str, int]:
        """Of the images' names and the labels that training takes."""
        return {
            title: zlib.crc32(ascii([[image.name for image in own.images], own.fingerprint()]).encode())
            for title, own in self.train_sets.items()
        }

    def check(self, stage: str) -> list[str]:
        _ = self.val_sets
        return []

    @cached_property
    def turns(self) -> Turns:
        lengths = {title: len(own) for title, own in self.train_sets.items()}
        return Turns(lengths, self.least_images, self.batch_size, self.seed)

    def train_dataloader(self) -> DataLoader[Any]:
        trainer = self.trainer
        mine = self.share("batch_size", self.batch_size)
        assert trainer is not None
        read = partial(read_batch, self.train_sets, self.size)
        return self.planned(read, lambda: ([self.turns(step, mine)] for step in count(trainer.global_step)))

    def val_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        each = -(-self.batch_size // self.trainer.world_size)
        steps = []
        for title, own in self.val_sets.items():
            rows = spread_evenly(np.arange(len(own)), self.val_images).tolist()
            steps += [[Draw(title, rows[start : start + each])] for start in range(0, len(rows), each)]
        mine = steps[self.share("batch_size", self.batch_size)]
        return self.planned(partial(read_batch, self.val_sets, self.size), lambda: iter(mine))

    def _read(self, title: str, split: str) -> LabelledSet:
        return read_set(title, self.sources[title], self.root, split)

    def _withheld(self, split: str) -> dict[str, LabelledSet]:
        whole = {title: self._read(title, split) for title, source in self.sources.items() if split in source.splits}
        for name in self.named if split == "train" else ():
            if not any(own.mentions(Vocabulary([name])) for own in whole.values()):
                raise UserError(f"data.held_out has {name!r}, which no training label names. Check its spelling.")
        found = {title: own.without(Vocabulary(self.held_out)) for title, own in whole.items()}
        for title, own in found.items():
            if not len(own) or (isinstance(own, Segments) and not own.names):
                raise UserError(f"the set {title} has no {split} labels other than those that are held out.")
        return found


def _on_scales(sets: Mapping[str, LabelledSet], scales: Mapping[str, Encoding]) -> dict[str, LabelledSet]:
    """Values are scaled as the training set of the same name was."""
    return {
        title: replace(own, support=replace(own.support, encoding=scales[title]))
        if isinstance(own, Measured) and title in scales
        else own
        for title, own in sets.items()
    }
