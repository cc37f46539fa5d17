"""`adapt` and `predict`, through the command line and from Python."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from helpers import SHARED, cli, needs_shared, refusal
from PIL import Image, ImageDraw

import unidense_pl
from unidense_pl.adaptation.taskfile import read_task
from unidense_pl.checkpoints import Checkpoint, read_checkpoint, write_checkpoint


def scene(seed):
    """A red disc and a blue square on noise, and their mask."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (90 + seed, 70))
    x, y = rng.integers(0, 12, 2)
    ImageDraw.Draw(image).ellipse((x, y, x + 36, y + 40), 1)
    ImageDraw.Draw(image).rectangle((50 + y, 20 + x, 75 + y, 50 + x), 2)
    ids = np.asarray(image)
    colours = np.array([[120, 120, 120], [220, 40, 40], [40, 40, 220]])[ids] + rng.integers(-20, 20, (*ids.shape, 3))
    return colours.astype(np.uint8), ids


def write_set(folder, seeds, encode=lambda ids: ids * 50, suffix=".png"):
    for seed in seeds:
        image, ids = scene(seed)
        for part, name, pixels in (("images", f"{seed}.png", image), ("labels", f"{seed}{suffix}", encode(ids))):
            (folder / part / "day 1").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part / "day 1" / name)
    return folder


@pytest.fixture(scope="module")
def task(tmp_path_factory, trained):
    folder = write_set(tmp_path_factory.mktemp("task"), range(3), lambda ids: ids.astype(np.uint16) * 900 + 100)
    cli("adapt", folder, "--out", folder / "task", "--kind", "values", "--checkpoint", trained / "meta/final.ckpt")
    return folder / "task"


def test_classes_with_no_checkpoint(tmp_path, capsys):
    cli("adapt", write_set(tmp_path / "support", range(3)), "--out", tmp_path / "task")
    assert "3 pairs; 3 classes: 0 (" in capsys.readouterr().out
    cli("predict", tmp_path / "task", write_set(tmp_path / "query", [7]) / "images", "--out", tmp_path / "out")
    predicted = np.asarray(Image.open(tmp_path / "out/day 1/7.png"))
    assert (predicted == scene(7)[1] * 50).mean() > 0.97
    assert Image.open(tmp_path / "out/previews/day 1/7.png").size == (2 * 97, 70)
    assert (tmp_path / "task").stat().st_size < 5e6


def test_float_values_from_python_survive_saving_and_repeat(tmp_path):
    images, labels = zip(*((image, ids * np.float32(2.5) - 1) for image, ids in map(scene, range(3))), strict=True)
    first, second = (unidense_pl.adapt(images=images, labels=labels, kind="values", report=None) for _ in range(2))
    image, ids = scene(7)
    predicted = first.predict(image)
    assert np.abs(predicted - (ids * 2.5 - 1)).mean() < 0.25
    first.save(tmp_path / "task")
    assert np.array_equal(unidense_pl.load(tmp_path / "task").predict(Image.fromarray(image)), predicted)
    assert np.array_equal(second.predict(image), predicted)
    for same in (image.astype(int), torch.from_numpy(image), image.astype(np.uint16) * 16, image / 255):
        assert np.abs(first.predict(same) - predicted).mean() < 0.01

    Image.fromarray(image).save(tmp_path / "a.png")
    for _ in range(2):
        cli("predict", tmp_path / "task", tmp_path / "a.png", "--out", tmp_path / "out")
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.tif"), predicted)


def test_a_backbone_from_a_folder_and_palette_masks(tiny_vit, tmp_path):
    for path in (write_set(tmp_path, range(3), lambda ids: ids) / "labels").rglob("*.png"):
        (image := Image.open(path)).putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        image.save(path)
    cli("adapt", tmp_path, "--out", tmp_path / "task", "--backbone", tiny_vit)
    cli("predict", tmp_path / "task", tmp_path / "images", "--out", tmp_path / "out")
    predicted = Image.open(tmp_path / "out/day 1/1.png")
    assert predicted.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
    assert (np.asarray(predicted) == scene(1)[1]).mean() > 0.97


def test_with_a_checkpoint_routers_are_tuned_and_only_the_task_is_stored(task, trained):
    _, tensors = read_task(task)
    assert {name.split(".")[0] for name in tensors} == {"routers", "readout", "embedding"}
    start = Checkpoint.open(trained / "meta/final.ckpt", "meta").part("meta")
    assert not torch.equal(tensors["routers.weights.0"], start["routers.weights.0"])
    image, ids = scene(7)
    predicted = unidense_pl.load(task).predict(image)
    assert predicted.dtype == np.uint16 and np.abs(predicted - (ids * 900.0 + 100)).mean() < 150


def test_a_task_refuses_other_base_weights(task, trained, tmp_path):
    content = read_checkpoint(trained / "meta/final.ckpt")
    content["state_dict"]["network.head.expand.bias"] += 1
    write_checkpoint(tmp_path / "other.ckpt", content)
    command = "predict", task, task.parent / "images", "--out", tmp_path / "out", "--checkpoint"
    assert "other weights" in refusal(*command, tmp_path / "other.ckpt")
    cli(*command, shutil.copy(trained / "meta/last.ckpt", tmp_path / "moved.ckpt"))
    assert len(list((tmp_path / "out/day 1").iterdir())) == 3


def test_nothing_of_the_users_is_overwritten(task):
    folder = task.parent
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "not an earlier prediction" in refusal("predict", task, folder / "images", "--out", folder / "labels")
    assert "mix with the images" in refusal("predict", task, folder / "images", "--out", folder / "images")
    image = folder / "images/day 1/0.png"
    assert "not an earlier prediction" in refusal("predict", task, image, "--out", image.parent)
    assert "not a task file" in refusal("adapt", folder, "--out", image)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_predict_goes_on_past_a_broken_file(task, tmp_path):
    images = write_set(tmp_path, [1, 2]) / "images"
    (images / "broken.png").write_bytes((images / "day 1/1.png").read_bytes()[:200])
    for _ in range(2):  # the second run must not take the first one's output for input
        assert "broken.png" in refusal("predict", task, images, "--out", images / "out")
    assert sorted(path.name for path in (images / "out").rglob("*.png")) == ["1.png", "1.png", "2.png", "2.png"]


@needs_shared
@pytest.mark.parametrize(
    ("name", "flags", "probe"),
    [("street", ["--ignore", 11], 0.4199), ("room_depth", ["--ignore", 0], 552.0)],
)
def test_real_sets_are_no_worse_than_a_linear_probe(name, flags, probe, tmp_path):
    folder = SHARED / "data/fewshot" / name
    cli("adapt", folder / "support", "--out", tmp_path / "task", *flags)
    cli("predict", tmp_path / "task", folder / "query/images", "--out", tmp_path / "out")
    error = subprocess.check_output([sys.executable, SHARED / "tools/score.py", folder, tmp_path / "out"])
    assert float(error) <= probe
