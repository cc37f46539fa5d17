"""Stage 1's endless stream of views, read shard by shard through WebDataset.

Each place in the global batch is a *lane*. An epoch lines the shards up in a seeded order and cuts that line into one
stretch for each lane, which reads it from front to back through a shuffle buffer. So every view comes once an epoch,
and a lane's views follow from the seed and the step alone, whichever rank or worker reads it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import webdataset

from unidense_pl.data.batches import Views
from unidense_pl.data.seeds import seeded
from unidense_pl.data.shards import Sample, Split
from unidense_pl.tasks.benchmark import BenchmarkTask

BUFFERED_VIEWS = 64  # in all lanes' shuffle buffers together; `prepare` has already shuffled the views of a shard


@dataclass(frozen=True)
class ImageSet:
    """What some tasks need of the views that they share."""

    number: int
    files: set[str]
    flippable: bool


def image_sets(tasks: Sequence[BenchmarkTask]) -> list[ImageSet]:
    sets = []
    for number in sorted({task.image_set for task in tasks}):
        own = [task for task in tasks if task.image_set == number]
        files = {file for task in own for file in task.files}
        sets.append(ImageSet(number, files, all(task.kind.flippable for task in own)))
    return sets


@dataclass(frozen=True)
class Stream:
    """A step has `batch_size` views of each set of images, so each task gets as many, however few it has."""

    split: Split
    sets: Sequence[ImageSet]
    batch_size: int
    size: int
    seed: int

    def steps(self, first: int, lanes: Sequence[int]) -> Iterator[list[Views]]:
        """Those lanes' part of each step from `first` on. Half of the views are mirrored."""
        readers = [[self._lane(image_set, lane, first) for lane in lanes] for image_set in self.sets]
        for step in count(first):
            flips = seeded(self.seed, "flip", step).random(self.batch_size)[list(lanes)] < 0.5
            batch = []
            for image_set, own in zip(self.sets, readers, strict=True):
                samples = [next(reader) for reader in own]
                keys = [sample["__key__"] for sample in samples]
                views = (self.split.decode(sample, image_set.files, self.size) for sample in samples)
                batch.append(Views.stacked(keys, views, (flips & image_set.flippable).tolist(), image_set.number))
            yield batch

    def _lane(self, image_set: ImageSet, lane: int, step: int) -> Iterator[Sample]:
        shards = [self.split.shard_rows[n] for n in np.flatnonzero(self.split.image_sets == image_set.number)]
        views = sum(map(len, shards))
        buffer = max(2, BUFFERED_VIEWS // (self.batch_size * len(self.sets)))
        first_epoch = (step * self.batch_size + lane) // views
        done = step - self._steps_before(first_epoch * views, lane)  # views of that epoch which this lane has had
        for epoch in count(first_epoch):
            for rows in self._stretch(shards, epoch, lane, image_set.number):
                if done < len(rows):  # a resumed run reads again only the shard that it was in
                    seed = int(seeded(self.seed, "buffer", epoch, rows.start).integers(2**63))
                    samples = self.split.samples(rows, image_set.files, block=buffer, streaming=True)
                    yield from islice(samples.compose(webdataset.shuffle(buffer, seed=seed)), done, None)
                done = max(0, done - len(rows))

    def _steps_before(self, position: int, lane: int) -> int:
        """How many of the stream's first `position` views are that lane's."""
        return len(range(lane, position, self.batch_size))

    def _stretch(self, shards: list[range], epoch: int, lane: int, image_set: int) -> list[range]:
        """The lane's rows in that epoch, shard by shard."""
        views = sum(map(len, shards))
        rng = seeded(self.seed, "order", image_set, epoch)
        line = [shards[number] for number in rng.permutation(len(shards))]
        shares = [
            self._steps_before((epoch + 1) * views, other) - self._steps_before(epoch * views, other)
            for other in range(lane + 1)
        ]
        # The line is a ring with a random start, so that even a single shard gives other batches in each epoch.
        start = (int(rng.integers(views)) + sum(shares[:lane])) % views
        end = start + shares[lane]
        pieces = []
        for rows in line + line:
            pieces.append(rows[max(0, start) : max(0, end)])
            start -= len(rows)
            end -= len(rows)
        return [piece for piece in pieces if piece]
