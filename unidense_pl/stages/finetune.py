"""Stage 3: adapt to each of a fold's unseen tasks, and score it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import Tensor

from unidense_pl.adaptation.fewshot import Recipe, learn_task
from unidense_pl.data.batches import Views
from unidense_pl.data.episodes import Episode
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import UniDense
from unidense_pl.moe.router import Usage
from unidense_pl.reporting.scores import CONSTANT, NO_CHECKPOINT, UNIDENSE, summarise
from unidense_pl.stages.base import Stage
from unidense_pl.stages.episode_scores import EpisodeScores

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
    ) -> None:
        super().__init__(fold)
        self.recipe = recipe
        earlier = self.inherit(checkpoint, routers=routers)
        self.meta = earlier.meta_routers(self.network) if routers == "meta" else None
        if routers == "mean":
            self.meta = earlier.mean_routers(self.network, conditioned=False)
        self.untrained = UniDense.pretrained(self.network.architecture()) if compare_without_checkpoint else None
        for network in filter(None, (self.network, self.untrained)):
            network.recompute_activations(recompute)
        self.results: list[dict[str, Any]] = []
        self._scored: list[EpisodeScores] = []
        self._methods: dict[str, Method] = {}

    @classmethod
    def starts_from(cls, arguments: Mapping[str, Any]) -> str:
        return "meta" if arguments["routers"] == "meta" else "pretrain"

    def on_test_epoch_start(self) -> None:
        self._scored = []

    def test_step(self, batch: list[Episode[Views]]) -> None:
        for episode in batch:
            if episode.support is not None:
                self._learn(episode, episode.support)
            if episode.query is not None:
                self._score(episode, episode.query)

    def on_test_epoch_end(self) -> None:
        self._methods = {}
        episodes = self.data.test_episodes()
        places = {(episode.task, episode.class_name, episode.number): n for n, episode in enumerate(episodes)}
        own = {places[scored.identity]: scored.rows() for scored in self._scored}
        everyone = {place: rows for rank in self.gather(own) for place, rows in rank.items()}
        self.results = [row for place in sorted(everyone) for row in everyone[place]]
        for row in summarise(self.results):
            self.log(f"test/{row['task']}/{row['metric']}/{row['method']}", row["mean"])
        self.frequencies = {name.removeprefix("experts/"): value for name, value in self.means().items()}
        self.shown = self.gather_examples()

    def _learn(self, episode: Episode[Views], support: Views) -> None:
        task = self.task_of(episode)
        images = support.images()
        labels = support.labels(task)

        def adapted(network: UniDense, meta: MetaRouters | None) -> Method:
            seed = episode.number
            model = learn_task(
                network, meta, task.kind, images, labels, self.recipe, seed, self.data.micro_batch
            ).model()

            def predict(queries: Tensor) -> tuple[Tensor, list[Usage]]:
                output, usage = model(model.network.encode(queries))
                return task.kind.decode(output), usage

            return predict

        self._methods = {}  # frees the last episode's tuned weights first
        self._methods[UNIDENSE] = adapted(self.network if self.recipe.rest_scale else self.frozen(), self.meta)
        if self.untrained is not None:
            self._methods[NO_CHECKPOINT] = adapted(self.untrained, None)
        constant = task.kind.constant(labels)
        self._methods[CONSTANT] = lambda queries: (constant.expand(len(queries), -1, *queries.shape[-2:]), [])
        self._scored.append(EpisodeScores(task, episode, support.keys, list(self._methods), self.device))

    def _score(self, episode: Episode[Views], query: Views) -> None:
        task = self.task_of(episode)
        images = query.images()
        predictions = {}
        for method, predict in self._methods.items():
            predictions[method], usage = predict(images)
            if method == UNIDENSE:
                self.tally_usage(episode.title, usage, len(images))
        self._scored[-1].add(predictions, task.truth(query.files))
        if episode.number == 0 and episode.title not in self.examples:
            self.show(episode.title, task, images, query.labels(task), predictions[UNIDENSE])
