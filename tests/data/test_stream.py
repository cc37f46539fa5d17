"""Stage 1's stream, and the cache of shards from a URL."""

import random
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import refusal
from servers import Files, RangedFiles

from unidense_pl.data.loader import StreamLoader
from unidense_pl.data.shards import Shards, Split
from unidense_pl.data.stream import ImageSet, Stream
from unidense_pl.errors import UserError


def stream(location, batch_size=4, seed=3):
    sets = [ImageSet(0, {"rgb", "depth_zbuffer"}, flippable=True)]
    return Stream(Split(Shards(str(location)), "train"), sets, batch_size, 64, seed)


def keys(source, steps, first=0, lanes=None):
    return [views.keys for (views,) in islice(source.steps(first, lanes or range(source.batch_size)), steps)]


@pytest.mark.parametrize("batch_size", [1, 7, 16, 50])
def test_each_epoch_shows_every_view_once_in_a_new_order(shards, batch_size):
    source = stream(shards, batch_size)
    shown = [key for step in keys(source, 80 // batch_size + 1) for key in step]
    assert sorted(shown[:40]) == sorted(shown[40:80]) == sorted(map(source.split.key, range(40)))
    assert shown[:40] != shown[40:80] and keys(stream(shards, batch_size, seed=4), 5) != keys(source, 5)


def test_any_lanes_from_any_step_get_what_an_uninterrupted_reader_does(shards):
    rng = random.Random(0)
    for batch_size in (1, 2, 3, 5, 11, 43):
        source = stream(shards, batch_size, seed=batch_size)
        steps = 100 // batch_size + 3
        whole = keys(source, steps)
        for _ in range(6):
            first = rng.randrange(steps - 1)
            lanes = sorted(rng.sample(range(batch_size), rng.randint(1, batch_size)))
            assert keys(source, 2, first, lanes) == [[step[n] for n in lanes] for step in whole[first : first + 2]]


def test_workers_deliver_the_stored_pixels_in_the_order_of_the_lanes(shards):
    source = stream(shards, 5)
    rows = {source.split.key(row): row for row in range(40)}
    batches = [views for (views,) in islice(StreamLoader(source, lambda: 6, range(5), workers=2), 4)]
    assert [views.keys for views in batches] == keys(source, 4, first=6)
    assert 0 < torch.cat([views.flips for views in batches]).float().mean() < 1
    for views in batches:
        for key, depth, flip in zip(views.keys, views.files["depth_zbuffer"], views.flips, strict=True):
            stored = source.split.read(rows[key], ["depth_zbuffer"], 64)["depth_zbuffer"]
            assert np.array_equal(depth[0].numpy(), stored[:, ::-1] if flip else stored)


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
@pytest.mark.parametrize("server", [Files, RangedFiles])
def test_each_shard_is_fetched_once_for_all_epochs_and_readers(server, prefix, serve, shards):
    url = prefix + serve(server)
    assert keys(stream(url), 25) == keys(stream(url), 25) == keys(stream(shards), 25)
    assert list(serve.fetched.values()) == [1, 1, 1]


@pytest.mark.parametrize(("server", "requests", "copies"), [(Files, 1, 1), (RangedFiles, 3, 0)])
def test_single_views_take_ranges_where_the_server_has_them(server, requests, copies, serve, shards, shard_cache):
    remote, local = (Split(Shards(where), "val") for where in (serve(server), str(shards)))
    for row in range(3):
        assert np.array_equal(remote.read(row, ["rgb"], 64)["rgb"], local.read(row, ["rgb"], 64)["rgb"])
    assert (serve.fetched.total(), len(list(shard_cache.glob("*.tar")))) == (requests, copies)


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_never_kept(serve, shards, shard_cache, tmp_path):
    served = shutil.copytree(shards, tmp_path / "served")
    url = serve(Files, served)
    expected = keys(stream(url), 10)
    for path in shard_cache.glob("*.tar"):
        path.write_bytes(path.read_bytes()[:5000])
    assert keys(stream(url), 10) == expected

    shutil.rmtree(shard_cache)
    for path in served.glob("train-*.tar"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(UserError, match="is damaged at the view"):
        keys(stream(url), 10)
    assert not list(shard_cache.glob("*.tar"))


@pytest.mark.parametrize("server", [Files, RangedFiles])
def test_a_full_disk_only_slows_reading(server, serve, shards, shard_cache, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.warns(match="too full"):
        assert keys(stream(serve(server)), 10) == keys(stream(shards), 10)
    assert not list(shard_cache.glob("*.tar"))


def test_a_cache_that_cannot_be_made_is_named(serve, tiny, tmp_path):
    (tmp_path / "file").touch()
    options = "--data.shards", serve(Files), "--data.cache", tmp_path / "file/cache", "--runs", tmp_path
    assert "--data.cache" in refusal("fit", "--config", "pretrain.yaml", *tiny, *options)


def test_a_servers_passing_errors_are_outlasted(serve, shards, monkeypatch):
    monkeypatch.setattr("unidense_pl.data.store.RETRY_PAUSES", [0])
    failures = []

    class Flaky(RangedFiles):
        def do_GET(self):
            return self.send_error(failures.pop()) if failures else super().do_GET()

    remote, local = stream(serve(Flaky)), stream(shards)
    failures.append(503)
    assert np.array_equal(*(source.split.read(3, ["rgb"], 64)["rgb"] for source in (remote, local)))
    failures.append(503)
    assert keys(remote, 3) == keys(local, 3) and not failures


@pytest.mark.parametrize("suffix", [".json", ".npy", ".tar"])
def test_a_busy_server_at_the_start_is_outlasted_or_named(suffix, serve, shards, monkeypatch):
    monkeypatch.setattr("unidense_pl.data.store.RETRY_PAUSES", [0, 0])
    failures = [503] * 2

    class Busy(Files):
        def send_head(self):
            return self.send_error(failures.pop()) if failures and self.path.endswith(suffix) else super().send_head()

    url = serve(Busy)
    assert len(Split(Shards(url), "val").index) == 13 and not failures
    failures += [503] * 9
    with pytest.raises(UserError, match=r"cannot read .*503"):
        Split(Shards(url), "val")
