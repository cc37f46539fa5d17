"""Lightning's habits: callbacks that watch metrics, clipping, and classes from outside the package."""

import json
import shutil
import sys

import pytest
import torch
import yaml
from helpers import ROOT, all_stages, cli, finish, logged, refusal, scores, spawn, weights
from scenes import write_set

from unidense_pl.checkpoints import HEADER, Checkpoint, read_checkpoint

OWN_HEAD = """
from unidense_pl.models.heads import LightHead

class WideHead(LightHead):
    def __init__(self, backbone, factor: int = 1, **unused):
        super().__init__(backbone, width=16 * factor)
"""


def callback(name, **arguments):
    return f"--trainer.callbacks+={json.dumps({'class_path': name, 'init_args': arguments})}"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("stage", ["pretrain", "meta"])
def test_early_stopping_finishes_the_run_for_good(stage, tiny, trained, tmp_path, capsys):
    command = ["fit", "--config", stage, *tiny, "--runs", tmp_path, "--trainer.max_steps=50"]
    command += [
        "--trainer.val_check_interval=1",
        callback("EarlyStopping", monitor="val/loss", min_delta=9, patience=2),
    ]
    command += ["--checkpoint", trained / "pretrain/final.ckpt"] if stage == "meta" else []
    cli(*command)
    assert "Stopped early, at step 3 of 50" in capsys.readouterr().out
    folder = tmp_path / "tiny/fold1" / stage
    (folder / "final.ckpt").unlink()  # as if it had been killed at the last moment
    cli(*command)
    assert read_checkpoint(folder / "final.ckpt")[HEADER]["step"] == logged(folder)[-1]["step"] == 3


def test_early_stopping_on_a_metric_that_does_not_exist_is_refused_before_training(tiny, tmp_path):
    options = *tiny, "--runs", tmp_path, callback("EarlyStopping", monitor="val_loss")
    assert "val/loss" in refusal("fit", "--config", "pretrain", *options)
    assert not list(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.parametrize("weights_only", [False, True])
def test_model_checkpoint_keeps_the_best_of_one_task(weights_only, tiny, tmp_path):
    keep = callback("ModelCheckpoint", monitor="val/loss/reshading", save_weights_only=weights_only)
    cli("fit", "--config", "pretrain", *tiny, "--runs", tmp_path, "--trainer.val_check_interval=2", keep)
    folder = tmp_path / "tiny/fold1/pretrain"
    best = min((row for row in logged(folder) if "val/loss" in row), key=lambda row: row["val/loss/reshading"])
    (path,) = (folder / "checkpoints").iterdir()
    assert Checkpoint.open(path, "pretrain").header["step"] == best["step"]


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped(algorithm, tiny, tmp_path):
    command = "fit", "--config", "pretrain", *tiny, "--runs", tmp_path, "--trainer.max_steps=1"
    command += "--trainer.precision=bf16-mixed", "--trainer.limit_val_batches=0"
    cli(*command, "--trainer.gradient_clip_val=0.01", "--trainer.gradient_clip_algorithm", algorithm)
    folder = tmp_path / "tiny/fold1/pretrain"
    states = read_checkpoint(folder / "last.ckpt")["optimizer_states"][0]["state"].values()
    applied = 10 * torch.cat([state["exp_avg"].flatten() for state in states])  # Adam's first mean is a tenth of it
    assert float(applied.double().norm(2 if algorithm == "norm" else torch.inf)) == pytest.approx(0.01, rel=1e-3)
    assert logged(folder)[0]["train/gradient_norm"] > 0.1
    assert "gradient_clip_val was 0.01, now None" in refusal(*command)


@pytest.mark.slow
def test_the_example_backbone_goes_through_all_stages_and_is_imported_only_when_named(tiny, here):
    shutil.copy(ROOT / "examples/moe_resnet.py", here)
    cli("fit", "--config", "pretrain.yaml", *tiny, "--model.backbone", "moe_resnet.MoEResNet")
    cli("fit", "--config", "meta.yaml", *tiny, "--import", "moe_resnet")
    cli("test", *tiny, "--import", "moe_resnet")
    cli("report")
    angle = {row["method"]: row["mean"] for row in scores(here)["summary"] if row["metric"] == "true_angle"}
    assert angle["unidense"] < angle["constant"]
    folder = write_set(here / "support", range(2))
    cli("adapt", folder, "--out", "task", "--checkpoint", "runs/tiny/fold1/meta/final.ckpt", "--import", "moe_resnet")

    with (here / "moe_resnet.py").open("a") as stream:
        stream.write("open('imported', 'w')\n")
    command = "predict", "task", folder / "images", "--out", "out"
    output, _ = spawn(*command).communicate()
    assert "add `--import moe_resnet`" in output and "Traceback" not in output and not (here / "imported").exists()
    assert "Wrote 2 predictions" in finish(spawn(*command, "--import", "moe_resnet"))
    assert "cannot import moe_resnot" in refusal(*command, "--import", "moe_resnot")


def test_an_overlay_that_names_a_head_serves_the_later_stages_too(tiny, here):
    (here / "own_head.py").write_text(OWN_HEAD)
    head = {"class_path": "own_head.WideHead", "init_args": {"factor": 3}}
    overlay = {"stages": {"pretrain": {"model": {"init_args": {"head": head}}}}}
    (here / "mine.yaml").write_text(yaml.safe_dump(overlay))
    all_stages(*tiny, "--config", "mine.yaml")
    assert weights("runs/tiny/fold1/meta/final.ckpt")["network.head.expand.weight"].shape[1] == 48
    finish(spawn("test", *tiny, "--config", "mine.yaml", "--data.shots=2"))


def test_a_backbone_without_experts_is_refused(tiny, tmp_path):
    options = "--runs", tmp_path, "--model.backbone", "unidense_pl.models.vit.ViTBackbone"
    assert "has no MoE layer" in refusal("fit", "--config", "pretrain.yaml", *tiny, *options)
