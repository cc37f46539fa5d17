"""Whether one method beats another, and how many experts two tasks share."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np
from scipy import stats

from unidense_pl.tasks.benchmark import Benchmark

CONFIDENCE = 0.95

Draws = Mapping[str, Sequence[float]]  # for each task, its score in each support draw


class Difference(NamedTuple):
    """A change in error as a share of the other method's, with its interval. One draw gives no interval."""

    change: float
    low: float | None
    high: float | None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "unknown"
        if self.high < 0:
            return "better"
        return "worse" if self.low > 0 else "tie"


def paired(benchmark: Benchmark, ours: Draws, theirs: Draws) -> Difference | None:
    """The geometric mean over shared tasks of the ratio of errors, paired by support draw.

    The tasks are fixed and their draws independent, so the interval is Welch's, from the spread within each task.
    """

    def log_error(task: str, score: float) -> float:
        return math.log(max(benchmark.task(task).error(score), 1e-9))

    logs = [
        [log_error(task, one) - log_error(task, other) for one, other in zip(ours[task], theirs[task], strict=False)]
        for task in ours
        if task in theirs
    ]
    if not logs:
        return None
    mean = fmean(map(fmean, logs))
    if min(map(len, logs)) < 2:
        return Difference(math.expm1(mean), None, None)
    parts = [variance(draws) / len(draws) for draws in logs]
    spread = sum(part**2 / (len(draws) - 1) for part, draws in zip(parts, logs, strict=True))
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, sum(parts) ** 2 / spread) if spread else 0
    half = quantile * math.sqrt(sum(parts)) / len(logs)
    return Difference(*map(math.expm1, (mean, mean - half, mean + half)))


def shared_experts(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> float:
    """A task's experts are the k that it uses most in each layer, where a token takes k. The share that both have."""
    shares = []
    for frequencies in zip(ours, theirs, strict=True):
        top_k = round(sum(frequencies[0]))
        one, other = (set(np.argsort(layer, stable=True)[-top_k:]) for layer in frequencies)
        shares.append(len(one & other) / top_k)
    return fmean(shares)
