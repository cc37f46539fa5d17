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
from scenes import scene, write_set

import unidense_pl
from unidense_pl.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.predictor.taskfile import read_task


def test_classes_with_no_checkpoint(tmp_path, capsys):
    cli("adapt", write_set(tmp_path / "support", range(3)), "--out", tmp_path / "task")
    assert "3 pairs; 3 classes: 0 (" in capsys.readouterr().out
    cli("predict", tmp_path / "task", write_set(tmp_path / "query", [7]) / "images", "--out", tmp_path / "out")
    predicted = np.asarray(Image.open(tmp_path / "out/day 1/7.png"))
    assert (predicted == scene(7)[1] * 50).mean() > 0.97
    assert Image.open(tmp_path / "out/previews/day 1/7.png").size == (2 * 97, 70)
    assert (tmp_path / "task").stat().st_size < 5e6


@pytest.mark.parametrize("colours", [[(40, 200, 40)], [(40, 200, 40), (220, 220, 40), (200, 60, 220)]])
def test_a_class_that_one_support_image_shows_is_found_in_a_new_one(colours):
    def with_a_bar(seed, number):
        image, ids = map(np.array, scene(seed))
        if number < len(colours):
            image[52:68, 4:44], ids[52:68, 4:44] = colours[number], 3 + number
        return image, ids

    images, labels = zip(*(with_a_bar(seed, seed) for seed in range(5)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, report=None)
    for number in range(len(colours)):
        image, ids = with_a_bar(7, number)
        found, true = predictor.predict(image) == 3 + number, ids == 3 + number
        assert (found & true).sum() / (found | true).sum() > 0.8


@pytest.mark.slow
def test_among_many_rare_classes_the_refiner_is_no_worse_than_the_readout_alone():
    views = [photograph(furnish(rng), rng, 256) for rng in map(np.random.default_rng, range(100, 140))]
    images, labels = [view.colour for view in views], [view.classes.astype(np.uint8) for view in views]
    predictor = unidense_pl.adapt(images=images[:10], labels=labels[:10], ignore=0, size=336, report=None)
    refined = predictor.evaluate(images=images[10:], labels=labels[10:], report=None).overall
    predictor.viewer.refiner.trust.zero_()
    plain = predictor.evaluate(images=images[10:], labels=labels[10:], report=None).overall
    assert refined["mean IoU"] > 0.95 * plain["mean IoU"]


@pytest.mark.slow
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


def test_with_a_vits_checkpoint_only_the_task_is_stored(task):
    _, tensors = read_task(task)
    parts = {name.removeprefix("model.").split(".")[0] for name in tensors}
    assert parts == {"routers", "readout", "embedding", "refiner", "centroids", "familiar"}
    image, ids = scene(7)
    predicted = unidense_pl.load(task).predict(image)
    assert predicted.dtype == np.uint16 and np.abs(predicted - (ids * 900.0 + 100)).mean() < 150


def test_a_vits_checkpoint_is_read_at_the_plain_vits_blocks(task, tiny_vit):
    built_on = unidense_pl.load(task).viewer
    plain = unidense_pl.adapt(task.parent, kind="values", backbone=tiny_vit).viewer
    assert built_on.model.network.backbone.taps == plain.model.network.backbone.taps
    assert built_on.model.readout.fine.weight.shape == plain.model.readout.fine.weight.shape
    assert built_on.plan.looks == plain.plan.looks


@pytest.mark.slow
def test_with_a_unets_checkpoint_routers_are_tuned(tiny_diffusion, shards, tmp_path):
    options = "--config=light.yaml", "--config=smoke.yaml", "--data.shards", shards, "--runs", tmp_path
    cli("fit", "--config=pretrain.yaml", *options, "--model.backbone.source", tiny_diffusion)
    cli("fit", "--config=meta.yaml", *options)
    checkpoint = tmp_path / "smoke/fold1/meta/final.ckpt"
    cli("adapt", write_set(tmp_path / "set", range(1)), "--out", tmp_path / "task", "--checkpoint", checkpoint)
    tuned = read_task(tmp_path / "task")[1]["model.routers.weights.0"]
    assert not torch.equal(tuned, Checkpoint.open(checkpoint, "meta").part("meta")["routers.weights.0"])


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


def test_probabilities_sum_to_one_and_agree_with_the_labels(classes_task, task, tmp_path):
    images = write_set(tmp_path, [7]) / "images"
    for _ in range(2):
        cli("predict", classes_task, images, "--out", tmp_path / "out", "--probabilities")
    planes = tifffile.imread(tmp_path / "out/probabilities/day 1/7.tif")
    assert planes.shape == (3, 70, 97) and np.allclose(planes.sum(0), 1, atol=1e-5)
    assert np.array_equal(50 * planes.argmax(0), Image.open(tmp_path / "out/day 1/7.png"))
    assert np.array_equal(unidense_pl.load(classes_task).probabilities(scene(7)[0]), planes)
    assert "only classes" in refusal("predict", task, images, "--out", tmp_path / "out", "--probabilities")


def test_an_image_over_the_limit_is_refused_before_it_is_decoded(classes_task, tmp_path):
    Image.new("1", (10_000, 8_001)).save(tmp_path / "huge.png")
    assert "80 megapixels" in refusal("predict", classes_task, tmp_path / "huge.png", "--out", tmp_path / "out")


def test_a_16_bit_image_far_above_the_supports_white_is_refused(tiny_vit):
    image, ids = scene(0)
    predictor = unidense_pl.adapt(images=[image * np.uint16(16)], labels=[ids], backbone=tiny_vit, report=None)
    with pytest.raises(unidense_pl.UserError, match="white, 4095"):
        predictor.predict(image * np.uint16(256))


def test_one_shot_of_scribbles(tiny_vit):
    image, ids = scene(0)
    scribbles = np.where(np.arange(70)[:, None] % 10 < 2, ids, 255).astype(np.uint8)
    predictor = unidense_pl.adapt(images=[image], labels=[scribbles], ignore=255, backbone=tiny_vit, report=None)
    assert (predictor.predict(scene(7)[0]) == scene(7)[1]).mean() > 0.95


def test_normals_come_back_as_unit_vectors(tiny_vit):
    vectors = np.array([[0, 0, 1], [0.6, 0, 0.8], [0, -0.8, 0.6]])
    images, labels = zip(*((image, vectors[ids]) for image, ids in map(scene, range(3))), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, report=None)
    assert not any(look.flipped for look in predictor.viewer.plan.looks)
    predicted = predictor.predict(scene(7)[0])
    assert np.allclose(np.linalg.norm(predicted, axis=2), 1, atol=1e-5)
    angle = np.degrees(np.arccos((predicted * vectors[scene(7)[1]]).sum(2).clip(max=1))).mean()
    assert angle < 5
    scores = predictor.evaluate(images=[scene(7)[0]], labels=[vectors[scene(7)[1]]], report=None)
    assert scores.overall["mean angle in degrees"] == pytest.approx(angle, abs=0.02)


def test_no_flip_keeps_left_and_right_apart(tiny_vit):
    """Stripes that lean one way are one class, and their mirror image is the other."""

    def stripes(seed):
        y, x = np.mgrid[:96, :96]
        ids = np.random.default_rng(seed).integers(0, 2, (3, 3), np.uint8).repeat(32, 0).repeat(32, 1)
        return (127 + 100 * np.sin(0.7 * (x + np.where(ids, y, -y)) + seed)).astype(np.uint8), ids

    images, labels = zip(*map(stripes, range(4)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, flip=False, report=None)
    assert (predictor.predict(stripes(9)[0]) == stripes(9)[1]).mean() > 0.9


@pytest.mark.slow
def test_a_large_image_keeps_lines_that_the_backbone_cannot_see(tiny_vit):
    def scratched(seed):
        mask, rng = Image.new("L", (900, 700)), np.random.default_rng(seed)
        ImageDraw.Draw(mask).line(rng.integers(0, 700, 16).tolist(), 1, 3)
        return (rng.integers(120, 160, (700, 900)) - 90 * np.asarray(mask)).astype(np.uint8), np.asarray(mask)

    images, labels = zip(*map(scratched, range(2)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, size=128, report=None)
    predicted, truth = predictor.predict(scratched(9)[0]), scratched(9)[1]
    assert (predicted & truth).sum() / (predicted | truth).sum() > 0.75


def test_mistakes_are_refused_before_any_training(tmp_path, capsys):
    folder = write_set(tmp_path / "empty", [0], lambda ids: ids * 0)
    Image.fromarray(scene(1)[0]).save(folder / "images/alone.png")
    assert "needs 2" in refusal("adapt", folder, "--out", tmp_path / "task")
    assert "alone.png" in capsys.readouterr().out
    assert "2 or more to validate" in refusal("adapt", folder, "--out", tmp_path / "task", "--validate")
    assert "from 64 to 2048" in refusal("adapt", folder, "--out", tmp_path / "task", "--size", 5)


@pytest.mark.slow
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
