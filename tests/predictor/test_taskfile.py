"""Task files of each released version open, and predict what they did."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scenes import scene

import unidense_pl
from unidense_pl.adaptation.fewshot import task_model
from unidense_pl.checkpoints import Checkpoint, digest
from unidense_pl.models.heads import LightHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.moe.router import RouterSet
from unidense_pl.predictor.taskfile import read_task


def write(path, tensors, **record):
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        path,
        {"unidense": json.dumps({"format": "unidense-pl task", **record})},
    )
    return path


def test_version_1_saw_the_whole_image_through_the_light_head(tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.hardware.has_bf16", lambda device: False)
    vit = MoEViTBackbone(tiny_vit)
    network, routers = UniDense(vit, LightHead(vit)), RouterSet(vit.gates)
    readout = network.head.readout(1)
    torch.nn.init.constant_(readout.fine.bias, 0.5)
    parts = {"network.head": network.head, "routers": routers, "readout": readout}
    path = write(
        tmp_path / "task",
        {f"{part}.{name}": tensor for part, module in parts.items() for name, tensor in module.state_dict().items()},
        version=1,
        base={"name": tiny_vit, "sha256": digest(vit.state_dict()), "architecture": network.architecture()},
        encoding={"low": [2.0], "high": [6.0], "dtype": "float32", "kind": "values"},
        size=[64, 88],
        white=None,
    )
    image = scene(0)[0][:64, :88]
    output = readout(network(network.encode(torch.tensor(image).permute(2, 0, 1)[None] / 255), routers())[0])
    expected = 2 + 4 * output[0, 0].detach().clamp(0, 1).numpy()
    assert expected.std() > 0.05
    unidense_pl.load(path).save(tmp_path / "again")
    for task in (path, tmp_path / "again"):
        np.testing.assert_allclose(unidense_pl.load(task).predict(image), expected, atol=1e-4)


def test_an_earlier_task_on_a_checkpoint_still_reads_its_head(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.hardware.has_bf16", lambda device: False)
    checkpoint = Checkpoint.open(trained / "meta/final.ckpt", "meta")
    network = checkpoint.network()
    model = task_model(network, checkpoint.meta_routers(network), channels=1)
    torch.nn.init.constant_(model.readout.fine.bias, 0.5)
    own = {name: t for name, t in model.state_dict().items() if not name.startswith(("network.", "projections."))}
    path = write(
        tmp_path / "task",
        {f"model.{name}": tensor for name, tensor in own.items()},
        version=2,
        base={"name": str(checkpoint.path), "sha256": checkpoint.header["sha256"]},
        encoding={"low": [2.0], "high": [6.0], "dtype": "float32", "kind": "values"},
        plan={"size": [64, 88], "views": [{"size": [64, 88]}], "coarse": [64, 88], "grid": None},
        white=None,
        ignore=None,
    )
    image = scene(0)[0][:64, :88]
    output, _ = model(network.encode(torch.tensor(image).permute(2, 0, 1)[None] / 255))
    expected = 2 + 4 * output[0, 0].detach().clamp(0, 1).numpy()
    assert expected.std() > 0.05
    unidense_pl.load(path).save(tmp_path / "again")
    for task in (path, tmp_path / "again"):
        np.testing.assert_allclose(unidense_pl.load(task).predict(image), expected, atol=1e-4)


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(unidense_pl.UserError, match="Upgrade"):
        unidense_pl.load(write(tmp_path / "task", {}, version=4))


def test_version_2_resized_every_image_and_read_its_first_three_bands(classes_task, tmp_path, capsys):
    record, tensors = read_task(classes_task)
    del tensors["centroids"], tensors["familiar"]
    kept = {key: record[key] for key in ("base", "encoding", "plan", "ignore")}
    old = unidense_pl.load(write(tmp_path / "task", tensors, version=2, white=None, **kept))
    wide = np.hstack([scene(7)[0]] * 3)
    expected = unidense_pl.load(classes_task).predict(wide, scale="fit")
    assert np.array_equal(old.predict(wide), expected)
    assert np.array_equal(old.predict(np.dstack([wide, wide[..., :2]])), expected)
    assert "only the first" in capsys.readouterr().out
    with pytest.raises(unidense_pl.UserError, match="Adapt again"):
        old.predict(wide, scale=1)
