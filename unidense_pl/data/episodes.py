"""Which views make each batch and episode. Every choice is a function of the seed and a global index alone.

So a resumed run finds its place at once, and the number of ranks and workers changes nothing.
"""

import zlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from unidense_pl.data.shards import Split
from unidense_pl.errors import UserError
from unidense_pl.tasks.taskonomy import TASKS, BenchmarkTask

Content = TypeVar("Content")


class Request(NamedTuple):
    """Views to read."""

    split: str
    rows: list[int]
    flips: list[bool]
    kinds: set[str]

    @classmethod
    def unflipped(cls, split: Split, rows: NDArray[np.intp], kinds: set[str]) -> "Request":
        return cls(split.name, rows.tolist(), [False] * len(rows), kinds)

    def take(self, part: slice) -> "Request":
        return self._replace(rows=self.rows[part], flips=self.flips[part])

    def chunks(self, size: int) -> list["Request"]:
        return [self.take(slice(start, start + size)) for start in range(0, len(self.rows), size)]


class Episode(NamedTuple, Generic[Content]):
    """A few-shot problem. In a test it comes in pieces: the support first, then its queries a batch at a time."""

    task: str
    class_name: str | None
    number: int
    support: Content | None
    query: Content | None

    @property
    def benchmark(self) -> BenchmarkTask:
        return TASKS[self.task].only(self.class_name)

    @property
    def title(self) -> str:
        return self.task if self.class_name is None else f"{self.task}: {self.class_name}"


def seeded(seed: int, *keys: object) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(str(key).encode()) for key in keys)])


@lru_cache(maxsize=32)
def epoch_order(seed: int, epoch: int, views: int) -> NDArray[np.int64]:
    return seeded(seed, "order", epoch).permutation(views)


def training_batch(split: Split, kinds: set[str], step: int, batch_size: int, seed: int) -> Request:
    """An endless stream that shows each view once an epoch, half of them mirrored."""
    views = len(split.index)
    places = (divmod(position, views) for position in range(step * batch_size, (step + 1) * batch_size))
    rows = [int(epoch_order(seed, epoch, views)[place]) for epoch, place in places]
    return Request(split.name, rows, (seeded(seed, "flip", step).random(batch_size) < 0.5).tolist(), kinds)


def spread_evenly(rows: NDArray[np.intp], most: int | None) -> NDArray[np.intp]:
    return rows if most is None or len(rows) <= most else rows[np.arange(most) * len(rows) // most]


class Problem(NamedTuple):
    """A task, or one class of it, and the views that its episodes may draw."""

    task: BenchmarkTask
    class_name: str | None
    support_rows: NDArray[np.intp]
    query_rows: NDArray[np.intp]


def problems(
    task: BenchmarkTask,
    classes: Collection[str],
    train: Split,
    queries: Split,
    buildings: Collection[str] | None = None,
) -> list[Problem]:
    values: dict[str | None, int | None] = {name: v for name, v in task.classes.items() if name in classes} or {
        None: None
    }
    return [
        Problem(task, name, train.rows(None, value), queries.rows(buildings, value)) for name, value in values.items()
    ]


class EpisodeSource:
    """Stage 2's episodes: a base task, for segmentation one of its classes, and disjoint support and query views."""

    def __init__(
        self, tasks: Sequence[list[Problem]], train: Split, queries: Split, shots: int, query_count: int, seed: int
    ) -> None:
        self.train = train
        self.queries = queries
        self.shots = shots
        self.query_count = query_count
        self.seed = seed
        needed = shots + (query_count if queries is train else 0)
        usable = ([p for p in task if len(p.support_rows) >= needed and len(p.query_rows)] for task in tasks)
        self.tasks = [task for task in usable if task]
        if not self.tasks:
            raise UserError(
                f"an episode needs {needed} training views and a {queries.name} view, but there are {len(train.index)} "
                f"and {len(queries.index)}. Prepare more views, or lower --data.shots."
            )

    def __call__(self, index: int) -> Episode[Request]:
        # Tasks take turns in shuffled rounds, so that even a short run meets them all.
        turn, place = divmod(index, len(self.tasks))
        task = self.tasks[seeded(self.seed, "round", turn).permutation(len(self.tasks))[place]]
        rng = seeded(self.seed, "episode", self.queries.name, index)
        problem = task[rng.integers(len(task))]
        support = rng.choice(problem.support_rows, self.shots, replace=False)
        others = np.setdiff1d(problem.query_rows, support) if self.queries is self.train else problem.query_rows
        query = rng.choice(others, min(self.query_count, len(others)), replace=False)

        def request(split: Split, rows: NDArray[np.intp]) -> Request:
            flips = (rng.random(len(rows)) < 0.5) & (self.queries is self.train)
            return Request(split.name, rows.tolist(), flips.tolist(), problem.task.kinds)

        return Episode(
            problem.task.name, problem.class_name, index, request(self.train, support), request(self.queries, query)
        )


def scoring_episode(
    problem: Problem, train: Split, queries: Split, shots: int, draw: int, most_queries: int | None, seed: int
) -> Episode[Request]:
    """Stage 3's episode. For one draw, a larger support set contains every smaller one."""
    task = problem.task
    name = problem.class_name
    if len(problem.support_rows) < shots or not len(problem.query_rows):
        raise UserError(
            f"{name or task.name} is in {len(problem.support_rows)} training views and {len(problem.query_rows)} "
            f"{queries.name} views, and scoring needs {shots} and 1. Prepare more views, lower --data.shots"
            + (", or leave it out of --data.classes." if name else ".")
        )
    support = seeded(seed, "support", task.name, name, draw).permutation(problem.support_rows)[:shots]
    query = spread_evenly(problem.query_rows, most_queries)
    return Episode(
        task.name,
        name,
        draw,
        Request.unflipped(train, support, task.kinds),
        Request.unflipped(queries, query, task.kinds),
    )
