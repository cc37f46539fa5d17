"""Which views make each episode. Every choice is a function of the seed and a global index alone.

So a resumed run finds its place at once, and the number of ranks and workers changes nothing.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unidense_pl.data.seeds import seeded
from unidense_pl.data.shards import Split
from unidense_pl.errors import UserError
from unidense_pl.tasks.benchmark import BenchmarkTask

Rows = NDArray[np.intp]


class Request(NamedTuple):
    """Views to read, and which of their files."""

    split: str
    rows: list[int]
    flips: list[bool]
    files: set[str]
    image_set: int = 0

    @classmethod
    def unflipped(cls, split: Split, rows: Rows, files: set[str], image_set: int) -> "Request":
        return cls(split.name, rows.tolist(), [False] * len(rows), files, image_set)

    def take(self, part: slice) -> "Request":
        return self._replace(rows=self.rows[part], flips=self.flips[part])

    def chunks(self, size: int) -> list["Request"]:
        return [self.take(slice(start, start + size)) for start in range(0, len(self.rows), size)]


class Episode[Content](NamedTuple):
    """A few-shot problem. In a test it comes in pieces: the support first, then its queries a batch at a time."""

    task: str
    class_name: str | None
    number: int
    support: Content | None
    query: Content | None

    @property
    def title(self) -> str:
        return episode_title(self.task, self.class_name)


def episode_title(task: str, class_name: str | None) -> str:
    return task if class_name in (None, task) else f"{task}: {class_name}"


def spread_evenly(rows: Rows, most: int | None) -> Rows:
    return rows if most is None or len(rows) <= most else rows[np.arange(most) * len(rows) // most]


class Problem(NamedTuple):
    """A task, or one class of it, and the views that its episodes may draw."""

    task: BenchmarkTask
    class_name: str | None
    support_rows: Rows
    query_rows: Rows

    @property
    def title(self) -> str:
        return episode_title(self.task.name, self.class_name)


def problems(
    task: BenchmarkTask, classes: Collection[str], train: Split, queries: Split, buildings: Collection[str] = ()
) -> list[Problem]:
    """If `classes` names some of the task's, the others are left out."""

    def problem(name: str | None, bit: int | None) -> Problem:
        support_rows = train.rows(task.image_set, class_bit=bit)
        return Problem(task, name, support_rows, queries.rows(task.image_set, buildings, bit))

    if not task.separate_classes:
        return [problem(None, None)]
    names = [name for name in task.separate_classes if name in classes] or list(task.separate_classes)
    return [problem(name, task.first_bit + task.classes[name]) for name in names]


class EpisodeSource:
    """Stage 2's episodes: a base task or one of its classes, and disjoint support and query views.

    A task draws from those of its classes that have enough views. If it has too few, its episodes are smaller.
    """

    def __init__(
        self, tasks: Sequence[list[Problem]], train: Split, queries: Split, shots: int, query_count: int, seed: int
    ) -> None:
        self.train = train
        self.queries = queries
        self.shots = shots
        self.query_count = query_count
        self.seed = seed
        self.training = queries is train  # then the queries come from the support's own rows
        self.tasks: list[list[Problem]] = []
        self.notes: list[str] = []
        for own in tasks:
            possible = [problem for problem in own if self._shots(problem) and len(problem.query_rows)]
            needed = shots + query_count if self.training else shots
            used = [problem for problem in possible if len(problem.support_rows) >= needed] or possible
            if used:
                self.tasks.append(used)
            for problem in own:
                views = f"{problem.title} has {len(problem.support_rows)} training views"
                if not any(problem is other for other in used):
                    self.notes.append(f"{views}, too few for an episode.")
                elif len(problem.support_rows) < needed:
                    self.notes.append(f"{views}, so its episodes have {self._shots(problem)} shots.")
        if not self.tasks:
            raise UserError(f"no base task has the training and {queries.name} views for an episode. Prepare more.")

    def __call__(self, index: int) -> Episode[Request]:
        # Tasks take turns in shuffled rounds, so that even a short run meets them all.
        turn, place = divmod(index, len(self.tasks))
        own = self.tasks[seeded(self.seed, "round", turn).permutation(len(self.tasks))[place]]
        rng = seeded(self.seed, "episode", self.queries.name, index)
        problem = own[rng.integers(len(own))]
        task = problem.task
        support = rng.choice(problem.support_rows, self._shots(problem), replace=False)
        others = np.setdiff1d(problem.query_rows, support) if self.training else problem.query_rows
        query = rng.choice(others, min(self.query_count, len(others)), replace=False)

        def request(split: Split, rows: Rows) -> Request:
            flips = (rng.random(len(rows)) < 0.5) & (self.training and task.kind.flippable)
            return Request(split.name, rows.tolist(), flips.tolist(), task.files, task.image_set)

        return Episode(task.name, problem.class_name, index, request(self.train, support), request(self.queries, query))

    def _shots(self, problem: Problem) -> int:
        views = len(problem.support_rows)
        kept_for_queries = min(self.query_count, max(1, views // 4)) if self.training else 0
        return max(0, min(self.shots, views - kept_for_queries))


def scoring_episode(
    problem: Problem, train: Split, queries: Split, shots: int, draw: int, most_queries: int | None, seed: int
) -> Episode[Request]:
    """Stage 3's episode. For one draw, a larger support set contains every smaller one."""
    task = problem.task
    if len(problem.support_rows) < shots or not len(problem.query_rows):
        raise UserError(
            f"{problem.title} has {len(problem.support_rows)} training views and {len(problem.query_rows)} "
            f"{queries.name} views, and scoring needs {shots} and 1. Prepare more views, lower --data.shots"
            + (", or leave it out of --data.classes." if problem.class_name else ".")
        )
    support_rows = seeded(seed, "support", task.name, problem.class_name, draw).permutation(problem.support_rows)
    support = Request.unflipped(train, support_rows[:shots], task.files, task.image_set)
    query = Request.unflipped(queries, spread_evenly(problem.query_rows, most_queries), task.files, task.image_set)
    return Episode(task.name, problem.class_name, draw, support, query)
