"""The LightningDataModule: shards as batches for stage 1 and as episodes for stages 2 and 3."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from unidense_pl.data.batches import Step, read_views
from unidense_pl.data.episodes import (
    Episode,
    EpisodeSource,
    Request,
    problems,
    scoring_episode,
    spread_evenly,
    training_batch,
)
from unidense_pl.data.loader import StreamedData
from unidense_pl.data.shards import Shards, Split
from unidense_pl.data.taskonomy.files import PAPER_TEST_BUILDING
from unidense_pl.errors import UserError
from unidense_pl.tasks.taskonomy import CLASSES, base_tasks, novel_tasks


class TaskonomyDataModule(StreamedData):
    """Prepared Taskonomy or rendered rooms. Counts are global: ranks share them out.

    Args:
        shards: Where `prepare` wrote, as a path or a URL.
        fold: 1 to 5.
        size: Side of the images. By default that of the checkpoint, or in stage 1 that of the shards.
        batch_size: Images in a stage 1 step, over all ranks.
        micro_batch: The most images in one pass, apart from stage 2's queries. It changes memory, not results.
        episodes: Length of stage 2.
        episodes_per_update: Episodes whose gradients are averaged into one stage 2 step, over all ranks.
        shots: Support images in an episode.
        queries: Query images in a stage 2 episode.
        classes: The segmentation classes that episodes use. By default all twelve.
        val_views: The most views in a stage 1 validation.
        val_episodes: Episodes in a stage 2 validation.
        split: What `test` scores: the paper's test building, or the validation buildings.
        draws: Support sets that `test` draws for each task and class.
        max_queries: The most query images that `test` scores for each. By default all.
        workers: Loader processes for each rank. By default, by the cores that it has.
        seed: For every random choice of views.
    """

    def __init__(
        self,
        shards: str = "data/shards",
        fold: int = 1,
        size: int | None = None,
        batch_size: int = 16,
        micro_batch: int = 16,
        episodes: int = 3000,
        episodes_per_update: int = 8,
        shots: int = 10,
        queries: int = 4,
        classes: list[str] | None = None,
        val_views: int = 512,
        val_episodes: int = 16,
        split: Literal["test", "val"] = "test",
        draws: int = 1,
        max_queries: int | None = None,
        workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(**{name: value for name, value in locals().items() if name != "self"})
        if classes is not None and (not classes or set(classes) - set(CLASSES)):
            raise UserError(f"data.classes is {classes}, and must name some of: {', '.join(CLASSES)}.")
        self.location = shards
        self.fold = fold
        self.requested_size = size
        self.seed = seed
        self.batch_size = batch_size
        self.micro_batch = micro_batch
        self.episodes = episodes
        self.episodes_per_update = episodes_per_update
        self.shots = shots
        self.queries = queries
        self.classes = classes or list(CLASSES)
        self.val_views = val_views
        self.val_episodes = val_episodes
        self.split = split
        self.draws = draws
        self.max_queries = max_queries
        self._splits: dict[str, Split] = {}

    @cached_property
    def shards(self) -> Shards:
        return Shards(self.location)

    @property
    def size(self) -> int:
        return self.requested_size or self.shards.manifest["size"]

    @property
    def rendered(self) -> bool:
        return self.shards.manifest["rendered"]

    @property
    def buildings(self) -> list[str]:
        """Those that `test` scores."""
        return (
            [PAPER_TEST_BUILDING] if self.split == "test" else list(self.shards.manifest["splits"]["val"]["buildings"])
        )

    def open(self, name: str) -> Split:
        if name not in self._splits:
            self._splits[name] = Split(self.shards, name)
        if not len(self._splits[name].index):
            raise UserError(
                f"{self.location} has no views of the {name} buildings. Download them, and prepare into a new folder."
            )
        return self._splits[name]

    def check(self, stage: str) -> None:
        """Raise now what would otherwise stop that stage later: missing shards, or too few views."""
        if stage == "test":
            self.test_episodes()
            return
        for split in map(self.open, ("train", "val")):
            if stage == "meta":
                self._episode_source(split)

    def steps_per_epoch(self, episodic: bool) -> float:
        if episodic:
            return self.episodes / self.episodes_per_update
        return len(self.open("train").index) / self.batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        trainer, episodic = self._context()
        train = self.open("train")
        if episodic:
            episode = self._episode_source(train)
            each = self.episodes_per_update
            mine = self.share("episodes_per_update", each)
            return self._loader(
                lambda: (
                    [episode(index) for index in range(step * each, (step + 1) * each)[mine]]
                    for step in count(trainer.global_step)
                )
            )
        mine = self.share("batch_size", self.batch_size)
        return self._loader(
            lambda: (
                training_batch(train, self._base_kinds(), step, self.batch_size, self.seed)
                .take(mine)
                .chunks(self.micro_batch)
                for step in count(trainer.global_step)
            )
        )

    def val_dataloader(self) -> DataLoader[Any]:
        trainer, episodic = self._context()
        val = self.open("val")
        mine = slice(trainer.global_rank, None, trainer.world_size)
        if episodic:
            episode = self._episode_source(val)
            return self._loader(lambda: ([episode(index)] for index in range(self.val_episodes)[mine]))
        request = Request.unflipped(val, spread_evenly(val.rows(), self.val_views), self._base_kinds()).take(mine)
        return self._loader(lambda: ([chunk] for chunk in request.chunks(self.micro_batch)))

    def test_episodes(self) -> list[Episode[Request]]:
        train = self.open("train")
        queries = self.open(self.split)
        return [
            scoring_episode(problem, train, queries, self.shots, draw, self.max_queries, self.seed)
            for draw in range(self.draws)
            for task in novel_tasks(self.fold)
            for problem in problems(task, self.classes, train, queries, self.buildings)
        ]

    def test_dataloader(self) -> DataLoader[Any]:
        """Ranks share out whole episodes, so each query is scored once and by one adapted model."""
        trainer, _ = self._context()
        episodes = self.test_episodes()[trainer.global_rank :: trainer.world_size]

        def pieces() -> Iterator[Step]:
            for episode in episodes:
                assert episode.query is not None
                yield [episode._replace(query=None)]
                for chunk in episode.query.chunks(self.micro_batch):
                    yield [episode._replace(support=None, query=chunk)]

        return self._loader(pieces)

    def _context(self) -> tuple[Trainer, bool]:
        assert self.trainer is not None
        return self.trainer, bool(self.trainer.lightning_module.episodic)

    def _base_kinds(self) -> set[str]:
        return {kind for task in base_tasks(self.fold) for kind in task.kinds}

    def _episode_source(self, queries: Split) -> EpisodeSource:
        train = self.open("train")
        tasks = [problems(task, self.classes, train, queries) for task in base_tasks(self.fold)]
        return EpisodeSource(tasks, train, queries, self.shots, self.queries, self.seed)

    def _loader(self, steps: Callable[[], Iterator[Step]]) -> DataLoader[Any]:
        return self.stream(partial(read_views, self._splits, self.size), steps)
