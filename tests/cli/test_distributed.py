"""Two real processes over gloo, against one process on the same global work."""

import socket
import sys

import pytest
import torch
from helpers import cli, finish, logged, scores, spawn, weights
from servers import Files, RangedFiles

from unidense_pl.checkpoints import read_checkpoint

TWO_RANKS = "--trainer.strategy=ddp", "--trainer.devices=2"
RECORD_RANKS = """
import torch
from lightning.pytorch import Callback

class RecordRanks(Callback):
    def __init__(self):
        self.episodes = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.episodes += [episode.support.keys for episode in batch]

    def on_train_end(self, trainer, module):
        path = f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt"
        torch.save((self.episodes, module.meta.state_dict()), path)
"""


def two_devices(*arguments, **options):
    finish(spawn(*arguments, *TWO_RANKS, **options))


def two_nodes(*arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = *arguments, "--trainer.strategy=ddp", "--trainer.devices=1", "--trainer.num_nodes=2"
    nodes = [spawn(*arguments, command=[*torchrun, f"--node-rank={n}", "-m", "unidense_pl"], **options) for n in (0, 1)]
    for node in nodes:
        finish(node)


LAUNCHES = pytest.mark.parametrize("launch", [two_devices, pytest.param(two_nodes, marks=pytest.mark.slow)])


@LAUNCHES
def test_stage_1_steps_equal_one_process_and_a_node_fetches_each_shard_once(launch, tiny, tmp_path, serve):
    # Three images and five validation views, so that the ranks' shares are uneven.
    command = "fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--model.router_noise=false"
    command += "--trainer.max_steps=3", "--trainer.val_check_interval=2", "--model.information_weight=1"
    cli(*command, "--name=one")
    remote = "--data.shards", serve(Files), "--data.cache", tmp_path / "cache"
    launch(*command, *remote, "--name=two", "--data.micro_batch=1", "--data.workers=2")
    cli(*command, *remote, "--name=a later job")
    assert serve.fetched == dict.fromkeys(["val-00000.tar", *(f"train-0000{n}.tar" for n in range(3))], 1)

    folders = [tmp_path / name / "fold1/pretrain" for name in ("one", "two")]
    for alone, shared in zip(*map(logged, folders), strict=True):
        assert shared == pytest.approx(alone, rel=1e-3, abs=1e-6)
    one, two = (read_checkpoint(folder / "last.ckpt") for folder in folders)
    # Adam's first moments are the gradients themselves; its step would hide a wrong scale.
    torch.testing.assert_close(*(c["optimizer_states"][0]["state"] for c in (one, two)), rtol=1e-2, atol=1e-5)
    differences = torch.cat([(one["state_dict"][name] - t).abs().flatten() for name, t in two["state_dict"].items()])
    assert differences.quantile(0.99) < 1e-5


@LAUNCHES
def test_after_stage_2_ranks_with_different_episodes_hold_the_same_routers(launch, tiny, trained, tmp_path):
    (tmp_path / "record.py").write_text(RECORD_RANKS)
    command = "fit", "--config", "meta.yaml", *tiny, "--runs", tmp_path, "--trainer.callbacks=record.RecordRanks"
    launch(*command, "--checkpoint", trained / "pretrain/final.ckpt", cwd=tmp_path)

    folder = tmp_path / "tiny/fold1/meta"
    (episodes0, state0), (episodes1, state1) = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
    assert len({tuple(keys) for keys in episodes0 + episodes1}) == 4
    torch.testing.assert_close(state0, state1, rtol=0, atol=0)
    alone = weights(trained / "meta/final.ckpt")
    torch.testing.assert_close(state0["routers.weights.0"], alone["meta.routers.weights.0"], rtol=0, atol=1e-5)
    assert logged(folder)[-1] == pytest.approx(logged(trained / "meta")[-1], rel=1e-3)


@LAUNCHES
def test_scores_equal_one_process_with_fewer_shards_than_workers(launch, tiny, trained, tmp_path, serve):
    command = "test", *tiny, "--checkpoint", trained / "meta/final.ckpt"
    cli(*command, "--runs", tmp_path / "one")
    remote = "--data.shards", serve(RangedFiles), "--data.cache", tmp_path / "cache"
    launch(*command, "--runs", tmp_path / "two", "--data.workers=2", *remote)

    one, two = scores(tmp_path / "one"), scores(tmp_path / "two")
    assert [(e["support"], e["queries"]) for e in two["episodes"]] == [
        (e["support"], e["queries"]) for e in one["episodes"]
    ]
    assert two["episodes"][-1]["queries"] == 13  # every view of the test building, once
    assert [row["mean"] for row in two["summary"]] == pytest.approx([row["mean"] for row in one["summary"]], abs=1e-3)


@pytest.mark.slow
def test_a_rank_may_have_nothing_to_validate_or_test(tiny, trained, tmp_path):
    two_devices(
        "fit",
        "--config",
        "pretrain.yaml",
        *tiny,
        "--runs",
        tmp_path,
        "--data.val_views=1",
        "--trainer.val_check_interval=2",
    )
    assert [row["step"] for row in logged(tmp_path / "tiny/fold1/pretrain") if "val/loss" in row] == [2, 4]
    options = "--checkpoint", trained / "meta/final.ckpt", "--trainer.strategy=ddp", "--trainer.devices=4"
    finish(spawn("test", *tiny, "--runs", tmp_path, *options))
    assert len(scores(tmp_path)["episodes"]) == 3
