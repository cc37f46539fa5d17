"""Fitting the plan to the task, `--fast` and `--unlabelled`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import cli, refusal, save_tiny_vit
from safetensors.torch import load_file, save_file
from scenes import cells, scene, write_set
from scipy.ndimage import gaussian_filter

import unidense_pl
from unidense_pl.labels.pairs import gather_pairs
from unidense_pl.labels.survey import read_support
from unidense_pl.predictor.base_weights import SHALLOW_DEPTHS, Base
from unidense_pl.predictor.choice import chosen_trial
from unidense_pl.predictor.multiscale import Look, Plan, Viewer
from unidense_pl.predictor.refiner_length import best_length
from unidense_pl.predictor.teaching import with_predicted
from unidense_pl.predictor.trials import Trial


def support_of(pairs, kind):
    images, labels = zip(*pairs, strict=True)
    return read_support(gather_pairs(None, list(images), list(labels)), kind, [()])


def noise(count):
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 255, (32, 32, 3), np.uint8), rng.integers(0, 2, (32, 32), np.uint8)) for _ in range(count)]


@torch.no_grad()
def test_a_shallow_plan_leaves_the_later_blocks_out(tmp_path):
    whole = Base.plain(save_tiny_vit(tmp_path / "vit", depth=12)).network.backbone.at_depths(range(1, 13))
    image = torch.rand(1, 3, 32, 32)
    expected = whole(image, ())[0][::-1]
    whole.vit.blocks[6].register_forward_hook(lambda *_: pytest.fail("the seventh block ran"))
    maps, _ = whole.at_depths(SHALLOW_DEPTHS)(image, ())
    torch.testing.assert_close(maps, [expected[5], expected[3], expected[1]])


def made_up_trial(support, depths, misses):
    """Each look's output is the label plus its miss."""
    trial = Trial.__new__(Trial)
    trial.viewer = Viewer(None, Plan((32, 32), (Look((32, 32)),) * len(misses), (32, 32), None, depths))
    targets = [support.encoding.task.targets(support.label(index, (32, 32))) for index in range(len(support))]
    trial.outputs = {index: [target + miss for miss in misses] for index, target in enumerate(targets)}
    trial.seen = {}
    return trial


@pytest.mark.parametrize(("images", "miss", "depths"), [(5, 1.02, (6,)), (5, 1.03, (12,)), (3, 0.5, (12,))])
def test_the_cheaper_plan_must_tie_on_enough_images(images, miss, depths):
    support = support_of(noise(images), "classes")
    trials = [made_up_trial(support, (12,), [1]), made_up_trial(support, (6,), [miss])]
    assert chosen_trial(trials, support, tie=1.05).viewer.plan.depths == depths


@pytest.mark.parametrize(("misses", "looks"), [([1, 1, 1, 1], 2), ([1, -1, -1, 1], 4)])
def test_looks_are_dropped_unless_their_mean_is_better(misses, looks):
    support = support_of(noise(5), "classes")
    trial = chosen_trial([made_up_trial(support, (12,), misses)], support, tie=1.05)
    assert len(trial.viewer.plan.looks) == len(trial.outputs[0]) == looks


def test_a_fast_task_learns_from_unlabelled_images_and_exports(tiny_vit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("unidense_pl.hardware.has_bf16", lambda device: False)
    folder = write_set(tmp_path / "support", range(3))
    further = write_set(tmp_path / "further", range(3, 5)) / "images"
    (further / "broken.png").write_text("no image")
    command = "adapt", folder, "--out", tmp_path / "task", "--backbone", tiny_vit, "--fast"
    cli(*command, "--unlabelled", further)
    printed = capsys.readouterr().out
    assert "broken.png" in printed and "on 3 held-out images" in printed
    image, ids = scene(7)
    predicted = unidense_pl.load(tmp_path / "task").predict(image)
    assert (predicted == 50 * ids).mean() > 0.97
    cli("export", tmp_path / "task", "--out", tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["labels"], {"image": image})
    assert (exported == predicted).mean() >= 0.999
    assert "Leave out --fast" in refusal(*command, "--size", 224)
    assert "no image or folder" in refusal(*command, "--unlabelled", tmp_path / "nowhere")


@pytest.mark.parametrize("blind", ["base_weights.DINOV2_SMALL", "adapt.DINOV2_BASE"])
def test_high_effort_takes_the_backbone_that_sees_the_task(blind, tmp_path, monkeypatch):
    sources = {"base_weights.DINOV2_SMALL": save_tiny_vit(tmp_path / "small")}
    sources["adapt.DINOV2_BASE"] = save_tiny_vit(tmp_path / "large", embed_dim=48)
    for name, source in sources.items():
        monkeypatch.setattr(f"unidense_pl.predictor.{name}", source)
    weights = Path(sources.pop(blind).removeprefix("local-dir:"), "model.safetensors")
    save_file({name: 0 * tensor for name, tensor in load_file(weights).items()}, weights)
    folder = write_set(tmp_path / "support", range(5))
    cli("adapt", folder, "--out", tmp_path / "task", "--effort", "high", "--size", 96)
    predictor = unidense_pl.load(tmp_path / "task")
    assert [predictor.base["name"]] == list(sources.values())
    assert (predictor.predict(scene(7)[0]) == 50 * scene(7)[1]).mean() > 0.97


@pytest.mark.parametrize("learnable", [True, False])
def test_longer_training_is_taken_only_if_it_helps_on_images_that_it_has_not_seen(learnable, monkeypatch):
    """Either the pixels tell the labels, or the readout does and the pixels mislead on every third image."""
    monkeypatch.setattr("unidense_pl.predictor.refiner_training.MOST_STEPS", 2)
    fields = [gaussian_filter(np.random.default_rng(seed).normal(size=(64, 64)), 3) > 0 for seed in range(6)]
    shown = [field if learnable or index % 3 != 1 else ~field for index, field in enumerate(fields)]
    images = [np.uint8(60 + 120 * field) for field in shown]
    support = support_of(zip(images, map(np.uint8, fields), strict=True), "classes")
    truths = {index: support.encoding.task.targets(support.label(index, (64, 64))) for index in range(6)}
    held_out = {index: (0 if learnable else 0.3) * truth for index, truth in truths.items()}
    viewer = Viewer(None, Plan((128, 128), (Look((64, 64)),), (64, 64), (64, 64)))
    assert best_length([1, 10], viewer, support, held_out, True, 0, False) == (10 if learnable else 1)


def test_unlabelled_images_neither_flatter_the_estimate_nor_crowd_labels_out(tiny_vit, monkeypatch):
    monkeypatch.setattr("unidense_pl.predictor.trials.KEPT_IMAGES", 5)
    monkeypatch.setattr("unidense_pl.predictor.refiner_training.MOST_STEPS", 3)
    images, labels = map(list, zip(*noise(4), strict=True))
    options = {"images": images, "labels": labels, "backbone": tiny_vit, "size": 64}
    said = []
    taught = unidense_pl.adapt(**options, unlabelled=3 * images, report=said.append)
    plain = unidense_pl.adapt(**options, report=None)
    assert taught.estimate.error == plain.estimate.error
    assert any(line.startswith("NOTHING") for line in said)
    assert taught.familiarity.usual == plain.familiarity.usual
    with pytest.raises(unidense_pl.UserError, match="in a list"):
        unidense_pl.adapt(**options, unlabelled=images[0])


def test_high_effort_on_too_few_images_says_so_and_loads_no_second_backbone(tiny_vit, monkeypatch):
    monkeypatch.setattr("unidense_pl.predictor.base_weights.DINOV2_SMALL", tiny_vit)
    monkeypatch.setattr("unidense_pl.predictor.adapt.DINOV2_BASE", "local-dir:nowhere")
    monkeypatch.setattr("unidense_pl.predictor.refiner_training.MOST_STEPS", 3)
    images, labels = zip(*noise(3), strict=True)
    said = []
    unidense_pl.adapt(images=images, labels=labels, effort="high", size=64, report=said.append)
    assert any("changes nothing" in line for line in said)


def test_a_fast_task_of_directions_keeps_two_upright_looks(monkeypatch):
    monkeypatch.setattr("unidense_pl.predictor.refiner_training.MOST_STEPS", 3)
    heights = [gaussian_filter(np.random.default_rng(seed).normal(size=(72, 72)), 6) for seed in range(4)]
    heights = [np.float32(height / height.std()) for height in heights]
    images = [np.uint8((128 + 40 * height).clip(0, 255)) for height in heights]
    slopes = [np.gradient(height, axis=1) for height in heights]
    predictor = unidense_pl.adapt(images=images, labels=slopes, fast=True, report=None)
    assert [look.flipped for look in predictor.viewer.plan.looks] == [False, False]


def test_a_teacher_labels_whole_images_and_tiles_but_no_strangers(classes_task):
    teacher = unidense_pl.load(classes_task)
    support = support_of([(image, 50 * ids) for image, ids in map(scene, range(3))], "classes")
    image, ids = scene(1)
    stranger = np.broadcast_to(np.uint8([0, 255, 0]), image.shape)
    said = []
    taught = with_predicted(support, teacher, [image, stranger, np.tile(image, (2, 2, 1))], said.append)
    assert len(said) == 1 and "unlike" in said[0]
    assert len(taught) == 3 + 1 + 4 and len(set(taught.groups[2:])) == 6
    for index in range(3, len(taught)):
        assert (taught.label(index, ids.shape)[0, 0].numpy() == ids).mean() > 0.97


def test_a_teacher_gives_objects_their_zones(objects_task):
    teacher = unidense_pl.load(objects_task)
    support = support_of(map(cells, range(3)), "objects")
    image, ids = cells(8)
    taught = with_predicted(support, teacher, [image], None)
    expected = support_of([(image, ids)], "objects").label(0, ids.shape)
    assert taught.truth(3)[..., 0].max() == ids.max()
    assert (taught.label(3, ids.shape) == expected).float().mean() > 0.95
