"""The LightningDataModule: shards as batches for stage 1 and as episodes for stages 2 and 3."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import batched, count
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from unidense_pl.data.batches import Views, read_views
from unidense_pl.data.episodes import Episode, EpisodeSource, Request, problems, scoring_episode, spread_evenly
from unidense_pl.data.loader import StreamedData, StreamLoader
from unidense_pl.data.shards import Shards, Split
from unidense_pl.data.stream import ImageSet, Stream, image_sets
from unidense_pl.errors import UserError
from unidense_pl.tasks.benchmark import Benchmark

Step = Sequence[Request | Episode[Request]]


class BenchmarkDataModule(StreamedData):
    """A prepared benchmark. Counts are global: ranks share them out.

    Args:
        shards: Where `prepare` wrote, as a path or a URL.
        fold: The benchmark's fold, counted from 1.
        size: Side of the images. By default that of the checkpoint, or in stage 1 that of the shards.
        batch_size: Images for each task in a stage 1 step, over all ranks.
        micro_batch: The most images in one pass, apart from stage 2's queries. It changes memory, not results.
        episodes: Length of stage 2.
        episodes_per_update: Episodes whose gradients are averaged into one stage 2 step, over all ranks.
        shots: Support images in an episode.
        queries: Query images in a stage 2 episode.
        classes: Of the classes that episodes take one at a time, those to use. By default all.
        val_views: The most views for each task in a stage 1 validation.
        val_episodes: Episodes in a stage 2 validation.
        split: The split that `test` scores.
        draws: Support sets that `test` draws for each task and class.
        max_queries: The most query images that `test` scores for each. By default all.
        workers: Loader processes for each rank. By default, by the cores that it has.
        cache: The folder in which a node keeps shards from a URL. By default in the user's cache folder.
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
        val_views: int | None = 512,
        val_episodes: int = 16,
        split: Literal["test", "val"] = "test",
        draws: int = 1,
        max_queries: int | None = None,
        workers: int | None = None,
        cache: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(**{name: value for name, value in locals().items() if name != "self"})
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
        self.classes = classes
        self.cache = cache
        self.val_views = val_views
        self.val_episodes = val_episodes
        self.split = split
        self.draws = draws
        self.max_queries = max_queries
        self._splits: dict[str, Split] = {}

    @cached_property
    def shards(self) -> Shards:
        return Shards(self.location, self.cache)

    @property
    def benchmark(self) -> Benchmark:
        return self.shards.benchmark

    @property
    def size(self) -> int:
        return self.requested_size or self.shards.manifest["size"]

    @property
    def rendered(self) -> bool:
        return self.shards.manifest["rendered"]

    @property
    def note(self) -> str:
        return self.benchmark.data_note(self.rendered)

    @property
    def buildings(self) -> list[str]:
        """Those that `test` scores, if the benchmark has buildings."""
        if self.split == "test":
            return list(self.benchmark.test_buildings)
        return list(self.shards.manifest["splits"]["val"].get("buildings", ()))

    def open(self, name: str) -> Split:
        if name not in self._splits:
            self._splits[name] = Split(self.shards, name)
        if not len(self._splits[name].index):
            raise UserError(
                f"{self.location} has no views of the {name} buildings. Download them, and prepare into a new folder."
            )
        return self._splits[name]

    def check(self, stage: str) -> list[str]:
        """Raise now what would stop that stage later, such as a missing shard. Returns notes for the user."""
        known = self.benchmark.class_names()
        if self.classes is not None and not (self.classes and set(self.classes) <= set(known)):
            choice = f"name some of: {', '.join(known)}" if known else "be null, since no task lists classes"
            raise UserError(f"data.classes is {self.classes}, and for {self.benchmark.name} it must {choice}.")
        if stage == "test":
            self.test_episodes()
            return []
        train = self.open("train")
        val = self.open("val")
        if stage == "pretrain":
            return []
        self.episode_source(val)
        return self.episode_source(train).notes

    def steps_per_epoch(self, episodic: bool) -> float:
        """In stage 1, an epoch shows every view of the largest set of images once."""
        if episodic:
            return self.episodes / self.episodes_per_update
        train = self.open("train")
        return max(len(train.rows(image_set.number)) for image_set in self._base_sets()) / self.batch_size

    def stream(self) -> Stream:
        return Stream(self.open("train"), self._base_sets(), self.batch_size, self.size, self.seed)

    def training_views(self, most: int) -> list[Views]:
        """For each set of the base tasks' images an equal share of `most`, evenly spread."""
        train = self.open("train")
        sets = self._base_sets()
        views = []
        for image_set in sets:
            rows = spread_evenly(train.rows(image_set.number), max(1, most // len(sets)))
            request = Request.unflipped(train, rows, image_set.files, image_set.number)
            views.append(read_views(self._splits, self.size, request))
        return views

    def episode_source(self, queries: Split) -> EpisodeSource:
        train = self.open("train")
        tasks = [problems(task, self.classes or (), train, queries) for task in self.benchmark.base_tasks(self.fold)]
        return EpisodeSource(tasks, train, queries, self.shots, self.queries, self.seed)

    def test_episodes(self) -> list[Episode[Request]]:
        train = self.open("train")
        queries = self.open(self.split)
        return [
            scoring_episode(problem, train, queries, self.shots, draw, self.max_queries, self.seed)
            for draw in range(self.draws)
            for task in self.benchmark.test_tasks(self.fold)
            for problem in problems(task, self.classes or (), train, queries, self.buildings)
        ]

    def train_dataloader(self) -> Iterable[Any]:
        trainer, episodic = self._context()
        if not episodic:
            lanes = range(self.batch_size)[self.share("batch_size", self.batch_size)]
            return StreamLoader(self.stream(), lambda: trainer.global_step, lanes, self.worker_count())
        episode = self.episode_source(self.open("train"))
        each = self.episodes_per_update
        mine = range(each)[self.share("episodes_per_update", each)]

        def steps() -> Iterator[Step]:
            for step in count(trainer.global_step):
                yield [episode(step * each + place) for place in mine]

        return self._loader(steps)

    def val_dataloader(self) -> DataLoader[Any]:
        trainer, episodic = self._context()
        val = self.open("val")
        mine = slice(trainer.global_rank, None, trainer.world_size)
        if episodic:
            episode = self.episode_source(val)
            return self._loader(lambda: ([episode(index)] for index in range(self.val_episodes)[mine]))
        chunks = []
        for image_set in self._base_sets():
            rows = spread_evenly(val.rows(image_set.number), self.val_views)
            request = Request.unflipped(val, rows, image_set.files, image_set.number)
            chunks += request.take(mine).chunks(self.micro_batch)
        return self._loader(lambda: ([chunk] for chunk in chunks))

    def test_dataloader(self) -> DataLoader[Any]:
        trainer, _ = self._context()
        module: Any = trainer.lightning_module
        groups = list(batched(module.waiting_episodes(), module.episodes_side_by_side()))

        def pieces() -> Iterator[Step]:
            for group in groups:
                yield [episode._replace(query=None) for episode in group]
                for episode in group:
                    for chunk in episode.query.chunks(self.micro_batch):
                        yield [episode._replace(support=None, query=chunk)]

        return self._loader(pieces)

    def _context(self) -> tuple[Trainer, bool]:
        assert self.trainer is not None
        return self.trainer, bool(self.trainer.lightning_module.episodic)

    def _base_sets(self) -> list[ImageSet]:
        return image_sets(self.benchmark.base_tasks(self.fold))

    def _loader(self, steps: Callable[[], Iterator[Step]]) -> DataLoader[Any]:
        return self.planned(partial(read_views, self._splits, self.size), steps)
