"""The scores of one of stage 3's episodes, for each method that it compares."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unidense_pl.data.episodes import Episode
from unidense_pl.moe.router import Usage
from unidense_pl.reporting.figures import Example
from unidense_pl.stages.finished_episodes import FinishedEpisode
from unidense_pl.tasks.benchmark import BenchmarkTask
from unidense_pl.tasks.metrics import new_metric
from unidense_pl.tasks.task import Classes


class EpisodeScores:
    def __init__(
        self,
        task: BenchmarkTask,
        episode: Episode[Any],
        support: list[str],
        methods: Sequence[str],
        device: torch.device,
    ) -> None:
        self.task = task
        self.identity = episode.task, episode.class_name, episode.number
        self.support = support
        self.queries = 0
        self.experts = torch.zeros((), device=device)
        self.examples: list[Example] = []
        self.metrics = {
            method: {name: new_metric(name, task.kind).to(device) for name in task.metrics} for method in methods
        }

    def add(self, predictions: Mapping[str, Tensor], truth: Tensor, usage: Sequence[Usage]) -> None:
        self.queries += len(truth)
        self.experts = self.experts + torch.cat([layer.frequency for layer in usage]) * len(truth)
        for method, prediction in predictions.items():
            for metric in self.metrics[method].values():
                metric.update(self.task.rule.in_units(prediction), truth)

    def finished(self) -> FinishedEpisode:
        return FinishedEpisode(self._rows(), self.queries, self.experts.cpu(), self.examples)

    def _rows(self) -> list[dict[str, Any]]:
        """One for the episode. If it learned all classes at once, one for each class that its queries show."""
        task, class_name, draw = self.identity
        together = isinstance(self.task.kind, Classes)
        names = list(self.task.classes) if together else [class_name]
        rows = []
        for place, name in enumerate(names):
            scores = {
                method: {title: float(metric.compute().view(-1)[place]) for title, metric in metrics.items()}
                for method, metrics in self.metrics.items()
            }
            absent = together and any(math.isnan(value) for own in scores.values() for value in own.values())
            if not absent:
                row = {"task": task, "class": name, "draw": draw, "support": self.support, "queries": self.queries}
                rows.append(row | {"scores": scores})
        return rows
