import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import changed, cli, finish, refusal, spawn, weights
from lightning.pytorch import Callback
from PIL import Image

from unidense_pl.checkpoints import HEADER, read_checkpoint, write_checkpoint
from unidense_pl.language.encoders import ImageEncoder, TextEncoder

pytestmark = pytest.mark.xdist_group("language")
SETS = "pairs objects instances pair-instances classes captions questions statements depth denoising".split()  # noqa: SIM905


class StopAtFive(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 5


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def eager(boosted, tmp_path_factory):
    """A checkpoint whose names fit about half of all pixels."""
    content, path = read_checkpoint(boosted / "final.ckpt"), tmp_path_factory.mktemp("eager") / "eager.ckpt"
    content["state_dict"]["network.alignment.threshold"] = torch.tensor(0.0)
    content["state_dict"]["network.alignment.image.bias"] = torch.zeros(512)
    content["state_dict"]["network.alignment.image.weight"] = torch.randn(512, 32, generator=torch.manual_seed(0))
    write_checkpoint(path, content)
    return path


def test_tasks_take_turns_and_a_stopped_run_resumes_to_the_same_bytes(boost, boosted, tmp_path):
    assert [list(line)[3] for line in logged(boosted)[:20]] == [f"train/loss/{title}" for title in SETS] * 2
    with pytest.raises(SystemExit, match="143"):
        cli("fit", *boost, "--runs", tmp_path, f"--trainer.callbacks={__name__}.StopAtFive")
    cli("fit", *boost, "--runs", tmp_path)
    assert not changed(weights(boosted / "final.ckpt"), weights(tmp_path / "boost/uniboost/final.ckpt"))
    assert "data checksums" in refusal("fit", *boost, "--runs", tmp_path, "--data.only", "[pairs]")


def test_a_head_rests_while_other_tasks_have_their_turns(boosted):
    (optimizer,) = read_checkpoint(boosted / "last.ckpt")["optimizer_states"]
    steps = {int(state["step"]) for state in optimizer["state"].values()}
    assert 2 in steps and max(steps) > 15  # a set's own head, and the encoder


def test_frozen_encoders_stay_as_they_were_in_bf16(boost, boosted, encoders, tmp_path):
    frozen = "--model.image_lr=0", "--model.text_lr=0", "--trainer.precision=bf16-mixed", "--trainer.max_steps=10"
    cli("fit", *boost, *frozen, "--runs", tmp_path, "--data.held_out", "[chair]")
    saved = read_checkpoint(tmp_path / "boost/uniboost/final.ckpt")
    tuned = weights(boosted / "final.ckpt")
    for part, encoder in {"text": TextEncoder(encoders["t5"]), "image": ImageEncoder(encoders["mae"])}.items():
        before = {f"network.{part}.{name}": tensor for name, tensor in encoder.state_dict().items()}
        assert not changed(before, saved["state_dict"]) and changed(before, tuned)
    assert not any("chair" in name for name in saved[HEADER]["names"])
    assert "chair" not in saved[HEADER]["architecture"]["answers"]


def test_an_overlays_sets_inherit_nothing_and_need_no_validation(boost, tmp_path):
    (tmp_path / "own.yaml").write_text(
        "data: {sets: {objects: {kind: classes, images: train/classes, splits: [train]}}}"
    )
    cli("fit", *boost, "--config", tmp_path / "own.yaml", "--trainer.max_steps=2", "--runs", tmp_path)
    assert read_checkpoint(tmp_path / "boost/uniboost/final.ckpt")[HEADER]["tasks"] == ["classification"]


@pytest.mark.slow
def test_two_ranks_train_every_task(boost, boosted, tmp_path):
    finish(spawn("fit", *boost, "--runs", tmp_path, "--trainer.strategy=ddp", "--trainer.devices=2"))
    two, one = logged(tmp_path / "boost/uniboost"), logged(boosted)
    assert [list(line) for line in two] == [list(line) for line in one]
    assert two[-1]["val/loss"] == pytest.approx(one[-1]["val/loss"], rel=0.1)  # batch norm sees other batches


def test_scores_agree_with_the_masks_that_segment_writes(boost, eager, named, tmp_path):
    cli("test", *boost, "--checkpoint", eager, "--runs", tmp_path)
    (path,) = tmp_path.rglob("test-*.json")
    results = json.loads(path.read_text())["results"]
    assert list(results) == SETS and "IoU of red chair (unseen)" in results["pairs"]["scores"]

    cli("segment", eager, named / "test/images", "--classes", "floor", "--out", tmp_path / "out")
    found, truth = (
        np.stack([Image.open(file) for file in sorted(folder.glob("*.png"))])
        for folder in (tmp_path / "out", named / "test/masks")
    )
    overlap = ((found == 1) & (truth == 2)).sum() / ((found == 1) | (truth == 2)).sum()
    assert 0.02 < overlap == pytest.approx(results["objects"]["scores"]["IoU of floor (seen)"]["model"], abs=0.02)
    assert "did not hold out" in refusal("test", *boost, "--checkpoint", eager, "--fold", "coco-1")


def test_segment_encodes_names_once_and_leaves_the_rest_background(eager, named, tmp_path, monkeypatch, capsys):
    images, calls, encode = tmp_path / "images", [], TextEncoder.forward
    shutil.copytree(named / "test/images", images)
    Image.open(next(images.iterdir())).resize((70, 45)).save(images / "wide.jpg")
    (images / "broken.png").write_text("no image")
    monkeypatch.setattr(TextEncoder, "forward", lambda self, texts: calls.append(texts) or encode(self, texts))

    def masks(names):
        assert "broken.png" in refusal("segment", eager, images, "--classes", names, "--out", tmp_path / names)
        return np.asarray(Image.open(tmp_path / names / "wide.png"))

    both, wall, floor = masks("Wall, floor"), masks("wall"), masks("floor")
    assert calls == [["wall", "floor"], ["wall"], ["floor"]] and "2 floor (#" in capsys.readouterr().out
    assert both.shape == (45, 70) and 0 < (both == 0).mean() < 1
    assert ((both == 0) == (wall + floor == 0)).mean() > 0.98


def test_predict_gives_the_values_and_restored_images_that_test_scores(boost, boosted, named, tmp_path):
    checkpoint = boosted / "final.ckpt"
    cli("test", *boost, "--data.only", "[depth,denoising]", "--checkpoint", checkpoint, "--runs", tmp_path)
    results = json.loads(next(tmp_path.rglob("test-*.json")).read_text())["results"]
    scale = read_checkpoint(checkpoint)[HEADER]["scales"]["depth"]
    rise = np.log if scale["logarithmic"] else np.asarray
    low, high = rise(scale["low"][0]), rise(scale["high"][0])
    heads = {
        "depth": ("images", "depth", lambda depth: ((rise(depth) - low) / (high - low)).clip(0, 1)),
        "denoising": ("noisy", "images", lambda colours: colours / 255),
    }
    for head, (images, labels, scaled) in heads.items():
        cli("predict", checkpoint, named / "test" / images, "--head", head, "--out", tmp_path / head)
        found, truth = (
            scaled(np.stack([Image.open(file) for file in sorted(folder.glob("*.png"))]).astype(float))
            for folder in (tmp_path / head, named / "test" / labels)
        )
        scored = results[head]["scores"]["RMSE, for a range of 1"]["model"]
        assert np.sqrt(((found - truth) ** 2).mean()) == pytest.approx(scored, rel=0.05)
    assert "depth" in refusal("predict", checkpoint, named / "test/images", "--head", "deep", "--out", tmp_path / "x")


@pytest.mark.parametrize("size", [(70, 45), (9, 5)])
def test_an_image_of_any_size_is_restored_pixel_for_pixel(size, boosted, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    cli("predict", boosted / "final.ckpt", tmp_path / "a.png", "--head", "denoising", "--out", tmp_path / "out")
    assert abs(np.asarray(Image.open(tmp_path / "out/a.png"), int) - noise).mean() < 10  # the head has hardly begun


@pytest.mark.parametrize("options", [["--question", "What is on the left"], ["--classes", "bed,lamp"]])
def test_describe_prints_a_line_for_each_image(options, boosted, named, capsys):
    cli("describe", boosted / "final.ckpt", *options, named / "train/images")
    paths, texts = zip(*(line.split("\t") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert list(paths) == sorted(map(str, (named / "train/images").iterdir()))
    answers = read_checkpoint(boosted / "final.ckpt")[HEADER]["architecture"]["answers"]
    assert set(texts) <= set(answers if "--question" in options else ["bed", "lamp"])


def test_describe_gives_each_image_the_caption_that_it_was_taught(boost, tmp_path, capsys):
    taught = {"blue.png": "a blue wall", "red.png": "the floor is red"}
    (tmp_path / "images").mkdir()
    for name in taught:
        Image.new("RGB", (32, 32), name.removesuffix(".png")).save(tmp_path / "images" / name)
    images = [{"id": number, "file_name": name} for number, name in enumerate(taught)]
    captions = [{"image_id": number, "caption": text} for number, text in enumerate(taught.values())]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    (tmp_path / "own.yaml").write_text(
        "data: {sets: {captions: {kind: captions, images: images, labels: captions.json, splits: [train]}}}"
    )
    options = "--config", tmp_path / "own.yaml", "--data.root", tmp_path, "--trainer.max_steps=80", "--model.lr=0.01"
    cli("fit", *boost, *options, "--model.text_lr=0", "--runs", tmp_path)
    capsys.readouterr()
    cli("describe", tmp_path / "boost/uniboost/final.ckpt", tmp_path / "images")
    assert capsys.readouterr().out.splitlines() == [f"{tmp_path}/images/{n}\t{text}" for n, text in taught.items()]


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ("", "name 1 of --classes is empty"),
        ("bed,,wall", "name 2 of --classes is empty"),
        ("bed, Bed", "'bed' twice"),
        ("bed,椅子", "lacks letters of '椅子'"),
        ("bed,background", "whatever no name fits"),
        ("bed " * 70, "too long"),
        (",".join(map(str, range(256))), "at most 255"),
    ],
)
def test_names_that_cannot_work_get_one_message(classes, cause, boosted, named, tmp_path):
    arguments = boosted / "final.ckpt", named / "test/images", "--classes", classes, "--out", tmp_path / "out"
    assert cause in refusal("segment", *arguments) and not (tmp_path / "out").exists()


def test_other_mistakes_get_one_message(boost, boosted, named, tmp_path):
    images = named / "test/images"
    assert "render --named" in refusal("fit", *boost, "--data.root", tmp_path / "none", "--runs", tmp_path)
    assert "unidense-pl fit" in refusal("test", *boost, "--runs", tmp_path)
    assert "as a text encoder" in refusal("fit", *boost, "--model.text_encoder", tmp_path, "--runs", tmp_path)
    assert "is empty" in refusal("describe", boosted / "final.ckpt", images, "--question", " ")
    assert "a folder of them after" in refusal("segment", boosted / "final.ckpt", "--classes=a", "--out", tmp_path)
    assert "a --head" in refusal("predict", boosted / "final.ckpt", images, "--out", tmp_path)
    assert "UniBoost checkpoint" in refusal("test", "--checkpoint", boosted / "final.ckpt")
    cli("fit", *boost, "--data.only", "[pairs]", "--trainer.max_steps=1", "--runs", tmp_path)
    assert "not trained for captioning" in refusal("describe", tmp_path / "boost/uniboost/final.ckpt", images)


def test_unidense_does_without_the_extra_and_uniboost_names_it(named):
    program = """
import sys

import unidense_pl.predictor.adapt, unidense_pl.cli.dispatch
from unidense_pl.cli.main import main
sys.modules["transformers"] = None  # only now, since torchmetrics imports it wherever it is installed
assert not any("language" in name for name in sys.modules if name.startswith("unidense_pl"))
segment = ["segment", sys.argv[1], "--classes=a", "--out=b"]
for arguments in (["describe", "a", sys.argv[1]], segment, ["fit", "--config", "uniboost.yaml"]):
    try:
        main(arguments)
    except SystemExit as stop:
        print(stop.code)
"""
    lines = subprocess.check_output([sys.executable, "-c", program, named / "test/images"], text=True).splitlines()
    assert len(lines) == 3 and all('pip install ".[language]"' in line for line in lines)
