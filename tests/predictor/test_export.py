"""`export`, run in onnxruntime at sizes that it was not traced at."""

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, cli, refusal
from PIL import Image
from scenes import scene, write_set

import unidense_pl


def exported_and_own(task, path):
    cli("export", task, "--out", path)
    session, predictor = onnxruntime.InferenceSession(path), unidense_pl.load(task)
    for size in ((83, 61), (1500, 1100)):
        image = np.asarray(Image.fromarray(scene(7)[0]).resize(size))
        (exported,), own = session.run(["labels"], {"image": image}), predictor.predict(image, scale="fit")
        assert (exported.shape, exported.dtype) == (own.shape, own.dtype)
        yield exported, own


@pytest.fixture(autouse=True)
def fp32(monkeypatch):
    monkeypatch.setattr("unidense_pl.hardware.has_bf16", lambda device: False)


def test_classes_agree_and_the_file_holds_no_path(classes_task, tmp_path):
    for exported, own in exported_and_own(classes_task, tmp_path / "model.onnx"):
        assert len(np.unique(own)) == 3 and (exported == own).mean() >= 0.999
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert "not an earlier export" in refusal("export", classes_task, "--out", classes_task)


def test_values_through_routed_experts_agree(task, tmp_path):
    for exported, own in exported_and_own(task, tmp_path / "model.onnx"):
        assert np.abs(exported.astype(int) - own).max() <= 1e-3 * 1800


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classes", "values"])
def test_the_default_backbone_agrees(kind, tmp_path):
    folder = write_set(tmp_path, range(3), lambda ids: ids if kind == "classes" else ids * np.float32(2) + 1, ".tif")
    cli("adapt", folder, "--out", tmp_path / "task", "--kind", kind)
    for exported, own in exported_and_own(tmp_path / "task", tmp_path / "model.onnx"):
        print(f"{kind}: {(exported == own).mean():.4%} equal, at most {np.abs(exported - own * 1.0).max():.2g} apart")
        assert (exported == own).mean() >= 0.999 if kind == "classes" else np.abs(exported - own).max() <= 1e-3 * 4


def test_all_bands_of_any_type_go_in(tiny_vit, tmp_path):
    def bands(seed):
        image, ids = scene(seed)
        noise = np.random.default_rng(seed).normal(0, 30, (*ids.shape, 6))
        return np.dstack([noise, image[..., ::2] - 500.0]).astype(np.int16), ids

    images, labels = zip(*map(bands, range(3)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, size=112, report=None)
    predictor.save(tmp_path / "task")
    cli("export", tmp_path / "task", "--out", tmp_path / "model.onnx")
    image, ids = bands(7)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image.astype(np.float32)})
    assert (exported == predictor.predict(image)).mean() >= 0.999 and (exported == ids).mean() > 0.97
