"""Stage 3: adapt to each of a fold's unseen tasks, and score it."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from unidense_pl.adaptation.fewshot import learn_tasks
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.data.batches import Views
from unidense_pl.data.episodes import Episode, Request
from unidense_pl.models.heads import LightHead
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import TaskModel, UniDense
from unidense_pl.models.sharp_head import SharpHead
from unidense_pl.moe.router import Usage
from unidense_pl.reporting.figures import examples
from unidense_pl.reporting.scores import CONSTANT, NO_CHECKPOINT, UNIDENSE, summarise
from unidense_pl.stages.base import Stage
from unidense_pl.stages.episode_scores import EpisodeScores
from unidense_pl.stages.finished_episodes import FinishedEpisode
from unidense_pl.tasks.task import Classes, Task

Method = Callable[[Tensor], tuple[Tensor, list[Usage]]]  # from images to decoded predictions


class RouterFinetuneModule(Stage):
    """Stage 3. Every task, class and support draw starts afresh from the checkpoint.

    Args:
        checkpoint: A stage 2 checkpoint, or for other `routers` one of stage 1.
        fold: The benchmark's fold, as in the earlier stages.
        recipe: How each task is learned.
        routers: Where they start: stage 2's meta-routers, the mean of the base tasks' routers, or at random.
        compare_without_checkpoint: Also score the same recipe on the pretrained backbone as it was before stage 1.
        recompute: Activation checkpointing: less memory for about a third more time.
        compile: Compile the network's blocks for the tuning steps, which repays its minutes only for many draws.
    """

    stage = "test"
    commands = ("test",)
    follows = "meta"
    episodic = True

    def __init__(
        self,
        checkpoint: str,
        fold: int = 1,
        recipe: Recipe = Recipe(rest_scale=0.01),
        routers: Literal["meta", "mean", "random"] = "meta",
        compare_without_checkpoint: bool = False,
        recompute: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__(fold, compile)
        self.recipe = recipe
        earlier = self.inherit(checkpoint, routers=routers)
        self.meta = earlier.meta_routers(self.network) if routers == "meta" else None
        if routers == "mean":
            self.meta = earlier.mean_routers(self.network, conditioned=False)
        self.untrained = _before_training(self.network) if compare_without_checkpoint else None
        for network in filter(None, (self.network, self.untrained)):
            network.recompute_activations(recompute)
        self.results: list[dict[str, Any]] = []
        self.episode_folder: Path | None = None  # where finished episodes are kept, if anywhere
        self._waiting: dict[int, Episode[Request]] = {}  # this rank's unfinished ones, by their place among all
        self._rows: dict[int, list[dict[str, Any]]] = {}
        self._learned: deque[tuple[dict[str, Method], EpisodeScores]] = deque()  # those that await their queries

    @classmethod
    def starts_from(cls, arguments: Mapping[str, Any]) -> str:
        return "meta" if arguments["routers"] == "meta" else "pretrain"

    def setup(self, stage: str) -> None:
        """Ranks share out whole episodes, so each query is scored once and by one adapted model."""
        super().setup(stage)
        episodes = list(enumerate(self.data.test_episodes()))
        self._waiting = dict(episodes[self.global_rank :: self.trainer.world_size])
        self._rows = {}
        self._learned.clear()
        for place in list(self._waiting):
            if self.episode_folder and (finished := FinishedEpisode.read(self.episode_folder / f"{place}.npz")):
                self._finish(place, finished)

    def waiting_episodes(self) -> list[Episode[Request]]:
        return list(self._waiting.values())

    def episodes_side_by_side(self) -> int:
        return self.recipe.side_by_side(self.data.shots, self.data.micro_batch)

    def test_step(self, batch: list[Episode[Views]]) -> None:
        if supports := [episode for episode in batch if episode.support is not None]:
            self._learn(supports)
        for episode in batch:
            if episode.query is not None:
                self._score(episode, episode.query)

    def on_test_epoch_end(self) -> None:
        everyone = {place: rows for rank in self.gather(self._rows) for place, rows in rank.items()}
        self.results = [row for place in sorted(everyone) for row in everyone[place]]
        for row in summarise(self.results):
            self.log(f"test/{row['task']}/{row['metric']}/{row['method']}", row["mean"])
        self.keep_frequencies(self.means())
        self.shown = self.gather_examples()

    def _learn(self, episodes: list[Episode[Views]]) -> None:
        tasks = [self.shots_of(episode) for episode in episodes]

        def adapted(network: UniDense, meta: MetaRouters | None) -> list[Method]:
            learned = learn_tasks(network, meta, tasks, self.recipe, self.data.micro_batch, compiled=self.compiles)
            return [partial(_predict, own.model(), shots.task) for own, shots in zip(learned, tasks, strict=True)]

        methods = {UNIDENSE: adapted(self.network if self.recipe.rest_scale else self.frozen(), self.meta)}
        if self.untrained is not None:
            methods[NO_CHECKPOINT] = adapted(self.untrained, None)
        methods[CONSTANT] = [partial(_repeat, shots.task.constant(shots.labels)) for shots in tasks]
        for number, episode in enumerate(episodes):
            assert episode.support is not None
            scores = EpisodeScores(self.task_of(episode), episode, episode.support.keys, list(methods), self.device)
            self._learned.append(({name: each[number] for name, each in methods.items()}, scores))

    def _score(self, episode: Episode[Views], query: Views) -> None:
        methods, scores = self._learned[0]
        images = query.images()
        outputs = {method: predict(images) for method, predict in methods.items()}
        predictions = {method: prediction for method, (prediction, _) in outputs.items()}
        if episode.number == 0 and not scores.queries:
            task = scores.task
            classes = isinstance(task.kind, Classes)
            scores.examples = examples(episode.title, images, query.labels(task), predictions[UNIDENSE], classes)
        scores.add(predictions, scores.task.truth(query.files), outputs[UNIDENSE][1])

        place, request = next(iter(self._waiting.items()))
        assert request.query is not None
        if scores.queries == len(request.query.rows):
            self._learned.popleft()
            finished = scores.finished()
            if self.episode_folder:
                finished.save(self.episode_folder / f"{place}.npz")
            self._finish(place, finished)

    def _finish(self, place: int, finished: FinishedEpisode) -> None:
        title = self._waiting.pop(place).title
        self._rows[place] = finished.rows
        self.tally(f"experts/{title}", finished.experts, finished.queries)
        if finished.examples:
            self.examples[title] = finished.examples


def _predict(model: TaskModel, task: Task, images: Tensor) -> tuple[Tensor, list[Usage]]:
    output, usage = model(model.network.encode(images))
    return task.decode(output), usage


def _repeat(constant: Tensor, images: Tensor) -> tuple[Tensor, list[Usage]]:
    return constant.expand(len(images), -1, *images.shape[-2:]), []


def _before_training(network: UniDense) -> UniDense:
    """A sharp head is of no use untrained, so the light one, which is, takes its place."""
    architecture = network.architecture()
    if isinstance(network.head, SharpHead):
        architecture["head"] = {"class": LightHead.__name__, "arguments": {}, "blueprint": None}
    return UniDense.pretrained(architecture)
