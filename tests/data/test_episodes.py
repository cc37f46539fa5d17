from collections import Counter

import pytest

from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import EpisodeSource, problems
from unidense_pl.data.shards import Shards, Split
from unidense_pl.tasks.taskonomy import CLASSES, TASKONOMY


@pytest.fixture
def train(shards):
    return Split(Shards(str(shards)), "train")


def test_episodes_depend_on_their_index_alone_and_hold_their_class(train):
    def source():
        return EpisodeSource(
            [problems(task, CLASSES, train, train) for task in TASKONOMY.base_tasks(2)], train, train, 3, 2, 0
        )

    episodes = [source()(index) for index in range(64)]
    assert list(map(source(), range(63, -1, -1))) == episodes[::-1]
    assert Counter(episode.task for episode in episodes) == {task.name: 8 for task in TASKONOMY.base_tasks(2)}
    for episode in episodes:
        rows = episode.support.rows + episode.query.rows
        assert len(set(rows)) == 5
        if episode.task == "segment_semantic":
            maps = [train.read(row, [episode.task], 64)[episode.task] for row in rows]
            assert all((ids == CLASSES[episode.class_name]).any() for ids in maps)


def test_test_support_comes_from_training_buildings_and_grows_by_extension(shards):
    few, many = (BenchmarkDataModule(str(shards), 2, shots=n, draws=2).test_episodes() for n in (3, 30))
    assert [(e.task, e.number) for e in few] == [(t, d) for d in (0, 1) for t in ("depth_euclidean", "depth_zbuffer")]
    assert len({tuple(episode.support.rows) for episode in few}) == 4
    for small, large in zip(few, many, strict=True):
        assert (small.support.split, small.support.rows) == ("train", large.support.rows[:3])
        assert (small.query.split, small.query.rows) == ("test", list(range(13)))
