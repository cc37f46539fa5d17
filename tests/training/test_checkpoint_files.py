"""Checkpoints that are written while training goes on."""

import threading

import pytest
import torch
from helpers import changed, cli, weights

from unidense_pl.checkpoints import HEADER, read_checkpoint, write_checkpoint
from unidense_pl.errors import UserError
from unidense_pl.training.checkpoint_files import IN_BACKGROUND, CheckpointFiles


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_file_holds_the_values_of_its_moment(device, tmp_path, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(
        "unidense_pl.training.checkpoint_files.write_checkpoint", lambda *a: go.wait(30) and write_checkpoint(*a)
    )
    files, weight = CheckpointFiles(), torch.zeros(3, device=device)
    for name in ("first", "second"):
        files.save_checkpoint({HEADER: {}, "state_dict": {"weight": weight}}, tmp_path / name, IN_BACKGROUND)
        weight += 1
    assert not list(tmp_path.iterdir())
    go.set()
    files.teardown()
    assert [weights(tmp_path / name)["weight"].tolist() for name in ("first", "second")] == [[0] * 3, [1] * 3]


def test_a_failed_write_is_not_lost(tmp_path):
    (tmp_path / "file").touch()
    files = CheckpointFiles()
    files.save_checkpoint({HEADER: {}, "state_dict": {}}, tmp_path / "file/last.ckpt", IN_BACKGROUND)
    with pytest.raises(UserError, match="cannot write"):
        files.wait()


def test_a_run_that_saves_in_the_background_leaves_the_same_files(tiny, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.training.checkpointing._storage_options", lambda _: IN_BACKGROUND)
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--save_minutes=0")
    for name in ("last", "best", "final"):
        ours, expected = (read_checkpoint(run / f"pretrain/{name}.ckpt") for run in (tmp_path / "tiny/fold1", trained))
        assert ours[HEADER] == expected[HEADER] and not changed(expected["state_dict"], ours["state_dict"])
