"""The sharp head: what it learns, and its way through the commands."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import all_stages, changed, cli, finish, scores, snapshot, spawn, weights
from PIL import Image
from scenes import scene, write_set

import unidense_pl
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.batches import Views
from unidense_pl.models.sharp_head import WIDTH, SharpHead
from unidense_pl.models.vit import ViTBackbone
from unidense_pl.moe.router import RouterSet
from unidense_pl.stages.distillation import distil
from unidense_pl.stages.head_lessons import Lessons, crop, random_windows
from unidense_pl.stages.pretrain import MultiTaskPretrainModule
from unidense_pl.tasks.benchmark import BenchmarkTask
from unidense_pl.tasks.rules import BinaryMaps
from unidense_pl.tasks.task import Masks, Values

SHARP = "--config", "sharp.yaml", "--name", "tiny"


def head_of(path):
    return {name: tensor for name, tensor in weights(path).items() if name.startswith("network.head.")}


def mask_task(name, number, image_set=0):
    return BenchmarkTask(name, name, Masks(1), "ids", BinaryMaps((number,)), ("miou",), image_set=image_set)


def drawn_views(seeds, image_set=0):
    views = []
    for seed in seeds:
        image, ids = map(Image.fromarray, scene(seed))
        views.append({"rgb": np.array(image.resize((32, 32))), "ids": np.array(ids.resize((32, 32), Image.NEAREST))})
    return Views.stacked(list(map(str, seeds)), views, [False] * len(views), image_set)


def test_on_new_images_it_imitates_the_enlarged_backbone_and_predicts_the_base_tasks(tiny_vit):
    backbone = ViTBackbone(tiny_vit).eval()
    head = SharpHead(backbone)
    head.expect_channels(2)
    tasks = [mask_task("discs", 1), mask_task("squares", 2)]
    kinds = [task.kind for task in tasks]
    new = drawn_views(range(16, 24))
    images = new.images()

    @torch.no_grad()
    def features():
        return head(backbone(backbone.encode(images), [])[0], images)

    @torch.no_grad()
    def unexplained():
        """The share of the teacher's variance that no linear map of the features gives."""
        teacher = backbone(backbone.encode(F.interpolate(images, scale_factor=3, mode="bicubic")), [])[0][0]
        pooled = F.adaptive_avg_pool2d(features().fine[:, :WIDTH], 12)
        x, y = (maps.permute(0, 2, 3, 1).flatten(0, 2).double() for maps in (pooled, teacher))
        x, y = x - x.mean(0), y - y.mean(0)
        return float((x @ torch.linalg.lstsq(x, y).solution - y).square().mean() / y.square().mean())

    before = unexplained()
    untouched = snapshot(backbone)
    distil(head, Lessons(backbone, tasks, [drawn_views(range(16))]), kinds, steps=100)
    assert unexplained() < 0.85 * before
    assert not changed(untouched, snapshot(backbone)) and not any(p.requires_grad for p in head.parameters())

    readouts = [head.readout(1), head.readout(1)]
    head.hand_over(kinds, readouts)
    for task, readout in zip(tasks, readouts, strict=True):
        found, truth = readout(features()) > 0, new.labels(task) == 1
        assert (found & truth).sum() / (found | truth).sum() > 0.6


def test_a_values_readout_starts_as_the_heads_own_prediction(tiny_vit):
    backbone = ViTBackbone(tiny_vit).eval()
    head = SharpHead(backbone)
    head.expect_channels(5)
    readouts = [head.readout(2), head.readout(3)]
    head.hand_over([Masks(2), Values(3)], readouts)
    images = torch.rand(2, 3, 32, 32)
    features = head(backbone(backbone.encode(images), [])[0], images)
    assert torch.allclose(readouts[1](features), features.fine[:, WIDTH + 2 :], atol=1e-6)


def test_a_crop_has_only_the_labels_that_hold_for_it(tiny_vit):
    direction = replace(mask_task("direction", 1), kind=Values(1, odd_channels=(0,)))
    left_hand = replace(mask_task("left hand", 1), kind=Masks(1, flippable=False))
    views = drawn_views(range(2))
    views.files["ids"].fill_(1)
    lessons = Lessons(ViTBackbone(tiny_vit), [direction, left_hand, mask_task("elsewhere", 1, image_set=1)], [views])
    targets = torch.cat([lessons.draw().targets for _ in range(5)])
    seen = {tuple(pixel) for pixel in targets.nan_to_num(-1).movedim(1, -1).flatten(0, 2).tolist()}
    assert seen == {(1, 1, -1), (0, -1, -1)}  # upright and mirrored


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_window_shows_the_same_place_at_any_resolution_and_stays_inside(mirrored):
    windows = random_windows(50, mirrored)

    def places(side):
        ramp = (torch.arange(side) + 0.5) / side
        return torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(50, -1, -1, -1)

    fine, coarse = (crop(places(side), windows, (8, 8)) for side in (64, 24))
    assert torch.allclose(fine, coarse, atol=1e-5)
    steps = fine[:, 1].diff(dim=2) * (-8 if mirrored else 8)
    assert steps.min() > 0.549 and steps.max() < 1.001


def test_all_stages_keep_it_frozen_and_compare_with_the_light_head(tiny, trained, tmp_path):
    options = *tiny, *SHARP, "--runs", tmp_path, "--data.max_queries=2"
    all_stages(*options, pretrain=["--model.head.steps=10"])
    cli("fit", "--config=pretrain.yaml", *options, "--model.head.steps=10", "--name=short", "--trainer.max_steps=1")
    checkpoint = tmp_path / "tiny/fold1/meta/final.ckpt"
    assert not changed(head_of(checkpoint), head_of(tmp_path / "short/fold1/pretrain/final.ckpt"))

    light = "--checkpoint", trained / "meta/final.ckpt", "--runs", tmp_path / "light", "--data.max_queries=2"
    cli("test", *tiny, *light)
    own, usual = (
        [row["mean"] for row in scores(folder)["summary"] if row["method"] == "no checkpoint"]
        for folder in (tmp_path / "tiny", tmp_path / "light")
    )
    assert own and own == pytest.approx(usual)

    folder = write_set(tmp_path / "set", range(3))
    cli("adapt", folder, "--out", tmp_path / "task", "--checkpoint", checkpoint, "--size", 112)
    image, ids = scene(7)
    assert (unidense_pl.load(tmp_path / "task").predict(image) == 50 * ids).mean() > 0.9


def test_a_run_that_crashes_in_its_second_step_does_not_distil_again(tiny, tmp_path, monkeypatch):
    command = "fit", "--config=pretrain.yaml", *tiny, *SHARP, "--runs", tmp_path, "--model.head.steps=1"
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr(MultiTaskPretrainModule, "rate_scale", lambda module, _: 1 / (1 - module.global_step))
        cli(*command)
    monkeypatch.setattr("unidense_pl.stages.pretrain.distil", lambda *_: pytest.fail("distilled again"))
    cli(*command)
    assert (tmp_path / "tiny/fold1/pretrain/final.ckpt").exists()


def test_its_time_counts_towards_the_limit(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("unidense_pl.stages.pretrain.distil", lambda *_: time.sleep(2))
    with pytest.raises(SystemExit, match="143"):
        cli("fit", "--config=pretrain.yaml", *tiny, *SHARP, "--runs", tmp_path, "--trainer.max_time=00:00:00:02")
    assert "Stopped at step 1 of 4" in capsys.readouterr().out


def test_it_also_fits_the_unet(tiny_diffusion, shards, tmp_path):
    data = "--data.shards", shards, "--data.batch_size=1", "--data.val_views=1", "--runs", tmp_path
    model = "--model.backbone.source", tiny_diffusion, "--model.head.steps=2"
    cli("fit", "--config=pretrain.yaml", *SHARP, *data, *model, "--trainer.max_steps=1", "--trainer.strategy=auto")
    network = Checkpoint.open(tmp_path / "tiny/fold1/pretrain/final.ckpt", "pretrain").network()
    features, _ = network(network.encode(torch.rand(1, 3, 48, 80)), RouterSet(network.backbone.gates)())
    assert features.fine.shape[-2:] == (48, 80) and features.fine.isfinite().all()


@pytest.mark.slow
def test_two_ranks_train_with_one_head(tiny, tmp_path):
    command = "fit", "--config=pretrain.yaml", *tiny, *SHARP, "--runs", tmp_path, "--model.head.steps=5"
    command += ("--model.router_noise=false",)
    cli(*command)
    finish(spawn(*command, "--name=two", "--trainer.devices=2", "--trainer.strategy=ddp"))
    one, two = (weights(tmp_path / name / "fold1/pretrain/final.ckpt") for name in ("tiny", "two"))
    assert all(torch.allclose(one[name], two[name], atol=1e-3) for name in one if name.startswith("readouts"))
