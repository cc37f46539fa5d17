"""A stored file that has been damaged is refused, or gives what it gave before."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import changed, cli, refusal
from safetensors.torch import save_file

import unidense_pl
from unidense_pl.checkpoints import HEADER, Checkpoint, read_checkpoint
from unidense_pl.data.shards import Shards, Split
from unidense_pl.errors import UserError
from unidense_pl.predictor.taskfile import read_task

ENDS = 8000  # bytes at each end of a file, where its headers and lists are


def survivors(path, opened):
    """What `opened` gives for those of 200 damaged forms of the file that it does not refuse."""
    content, rng, results = path.read_bytes(), random.Random(0), []
    for _ in range(200):
        damaged = bytearray(content)
        place = rng.choice([rng.randrange(len(content)), rng.randrange(ENDS), len(content) - 1 - rng.randrange(ENDS)])
        damaged[place] ^= 1 << rng.randrange(8)
        path.unlink()  # an earlier form may still be mapped
        path.write_bytes(content[:place] if rng.random() < 0.25 else damaged)
        try:
            results.append(opened())
        except UserError as error:
            assert path.name in str(error)
    return results


def test_a_task_file(classes_task, tmp_path):
    path = shutil.copyfile(classes_task, tmp_path / "task")
    identity = unidense_pl.load(path).identity
    assert set(survivors(path, lambda: unidense_pl.load(path).identity)) <= {identity}


def test_a_checkpoint_with_its_optimizer(trained, tmp_path):
    expected = read_checkpoint(trained / "pretrain/last.ckpt")
    path = shutil.copyfile(trained / "pretrain/last.ckpt", tmp_path / "last.ckpt")
    for content in survivors(path, lambda: read_checkpoint(path)):
        assert content[HEADER] == expected[HEADER] and not changed(expected["state_dict"], content["state_dict"])
        states = (own["optimizer_states"][0]["state"] for own in (content, expected))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_checkpoints_weights_alone(trained, tmp_path):
    expected = Checkpoint.open(trained / "pretrain/final.ckpt", "pretrain")
    path = shutil.copyfile(expected.path, tmp_path / "final.ckpt")
    for checkpoint in survivors(path, lambda: Checkpoint.open(path, "pretrain")):
        assert checkpoint.header == expected.header and not changed(expected.state, checkpoint.state)


def test_a_shard(shards, tmp_path):
    folder = shutil.copytree(shards, tmp_path / "shards")

    def pixels():
        split = Split(Shards(str(folder)), "val")
        return np.stack([split.decode(view, ["rgb"], 64)["rgb"] for view in split.samples(range(13), ["rgb"], 13)])

    expected = pixels()
    assert all(np.array_equal(expected, other) for other in survivors(next(folder.glob("val-*.tar")), pixels))


def test_weights_that_were_edited_do_not_pass_for_the_recorded_ones(tiny, trained, tmp_path):
    content = read_checkpoint(trained / "pretrain/final.ckpt")
    content["state_dict"]["balance"] = content["state_dict"]["balance"] + 1
    torch.save(content, tmp_path / "edited.ckpt")
    options = "--checkpoint", tmp_path / "edited.ckpt", "--runs", tmp_path
    assert "do not have the sha256" in refusal("fit", "--config", "meta.yaml", *tiny, *options)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _, tensors: tensors.clear(), "lacks the tensor"),
        (lambda _, tensors: tensors.pop("model.readout.fine.bias"), "lacks the tensor model.readout.fine.bias"),
        (lambda _, tensors: tensors["model.readout.fine.bias"].fill_(torch.nan), "not finite"),
        (lambda _, tensors: tensors.update({"model.readout.fine.bias": torch.ones(9)}), "is damaged"),
        (lambda record, _: record["plan"].update(size=[10**6, 10**6]), "1000000 x 1000000 pixels"),
        (lambda record, _: record["plan"]["views"][0].update(size=[-8, 8]), "8 x -8 pixels"),
        (lambda record, _: record["plan"].update(views=record["plan"]["views"] * 999), "999 looks"),
        (lambda record, _: record["base"]["architecture"]["head"]["arguments"].update(width=10**9), "width"),
        (lambda record, _: record.pop("encoding"), "encoding"),
    ],
)
def test_a_task_file_without_a_checksum_is_checked_by_its_content(spoil, cause, classes_task, tmp_path):
    record, tensors = read_task(classes_task)
    record |= {"version": 2, "white": None}
    spoil(record, tensors)
    save_file(tensors, tmp_path / "task", {"unidense": json.dumps(record)})
    assert cause in refusal("predict", tmp_path / "task", classes_task.parent / "images", "--out", tmp_path / "out")


def test_a_damaged_task_file_can_be_made_anew(classes_task, tiny_vit, tmp_path):
    (tmp_path / "task").write_bytes(classes_task.read_bytes()[:-4] + b"\1\2\3\4")
    assert "checksum" in refusal("export", tmp_path / "task", "--out", tmp_path / "model.onnx")
    unidense_pl.load(classes_task).save(tmp_path / "task")
    cli("predict", tmp_path / "task", classes_task.parent / "images", "--out", tmp_path / "out")
    assert (tmp_path / "task").read_bytes() == classes_task.read_bytes()
