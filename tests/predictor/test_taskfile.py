"""Task files of each released version open, and predict what they did."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scenes import scene

import unidense_pl
from unidense_pl.checkpoints import digest
from unidense_pl.models.heads import LightHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.moe.router import RouterSet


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


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(unidense_pl.UserError, match="Upgrade"):
        unidense_pl.load(write(tmp_path / "task", {}, version=3))
