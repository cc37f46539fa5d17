"""The sharp head: what it learns without labels, and its way through the commands."""

import time

import pytest
import torch
import torch.nn.functional as F
from helpers import all_stages, changed, cli, finish, refusal, scores, snapshot, spawn, weights
from scenes import scene, write_set

import unidense_pl
from unidense_pl.models.sharp_head import SharpHead
from unidense_pl.models.vit import ViTBackbone
from unidense_pl.stages.distillation import _crop, _random_windows, distil
from unidense_pl.stages.pretrain import MultiTaskPretrainModule

SHARP = "--config", "sharp.yaml", "--name", "tiny"


def head_of(path):
    return {name: tensor for name, tensor in weights(path).items() if name.startswith("network.head.")}


def test_it_learns_what_the_backbone_makes_of_new_enlarged_images(tiny_vit):
    backbone = ViTBackbone(tiny_vit).eval()
    head = SharpHead(backbone, steps=60)
    pictures = [torch.from_numpy(scene(seed)[0]).permute(2, 0, 1)[None] / 255 for seed in range(24)]
    images = torch.cat([F.interpolate(picture, (32, 32), mode="area") for picture in pictures])

    @torch.no_grad()
    def unexplained():
        """On eight other images, the share of the teacher's variance that no linear map of the features gives."""
        new = images[16:]
        teacher = backbone(backbone.encode(F.interpolate(new, scale_factor=3, mode="bicubic")), [])[0][0]
        features = F.adaptive_avg_pool2d(head(backbone(backbone.encode(new), [])[0], new).fine, 12)
        x, y = (maps.permute(0, 2, 3, 1).flatten(0, 2).double() for maps in (features, teacher))
        x, y = x - x.mean(0), y - y.mean(0)
        return float((x @ torch.linalg.lstsq(x, y).solution - y).square().mean() / y.square().mean())

    before = unexplained()
    untouched = snapshot(backbone)
    distil(head, backbone, images[:16])
    assert unexplained() < 0.85 * before
    assert not changed(untouched, snapshot(backbone)) and not any(p.requires_grad for p in head.parameters())


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_window_shows_the_same_place_at_any_resolution_and_stays_inside(mirrored):
    windows = _random_windows(50, mirrored)

    def places(side):
        ramp = (torch.arange(side) + 0.5) / side
        return torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(50, -1, -1, -1)

    fine, coarse = (_crop(places(side), windows, (8, 8)) for side in (64, 24))
    assert torch.allclose(fine, coarse, atol=1e-5)
    steps = fine[:, 1].diff(dim=2) * (-8 if mirrored else 8)
    assert steps.min() > 0.649 and steps.max() < 1.001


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
    assert own and own == pytest.approx(usual, rel=0.1)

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


def test_a_backbone_that_cannot_teach_is_refused(tiny, tiny_diffusion, shards, tmp_path):
    literal = *tiny, *SHARP, "--model.backbone.grouped=false", "--runs", tmp_path
    assert "grouped false" in refusal("fit", "--config=pretrain.yaml", *literal)
    options = "--model.backbone.source", tiny_diffusion, "--data.shards", shards, "--runs", tmp_path
    assert "needs a ViT" in refusal("fit", "--config=pretrain.yaml", *SHARP, *options)


@pytest.mark.slow
def test_two_ranks_train_with_one_head(tiny, tmp_path):
    command = "fit", "--config=pretrain.yaml", *tiny, *SHARP, "--runs", tmp_path, "--model.head.steps=5"
    command += ("--model.router_noise=false",)
    cli(*command)
    finish(spawn(*command, "--name=two", "--trainer.devices=2", "--trainer.strategy=ddp"))
    one, two = (weights(tmp_path / name / "fold1/pretrain/final.ckpt") for name in ("tiny", "two"))
    assert all(torch.allclose(one[name], two[name], atol=1e-3) for name in one if name.startswith("readouts"))
