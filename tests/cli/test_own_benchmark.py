"""A user's own tasks through the three stages and the report. The first test runs examples/tasks.yaml."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import SHARED, all_stages, cli, finish, fit, logged, needs_shared, refusal, scores, spawn
from lab import photo, save
from PIL import Image

from unidense_pl.checkpoints import HEADER, read_checkpoint
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.models.heads import LightHead
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.stages.pretrain import MultiTaskPretrainModule


def on(shards, tiny, runs):
    return *tiny, "--data.shards", shards, "--data.classes", "null", "--runs", runs


def rows_of(path):
    with path.open() as stream:
        return list(csv.DictReader(stream))


def test_classes_are_scored_by_iou_and_values_in_their_own_unit(lab, tiny, tmp_path, capsys):
    options = on(lab / "shards", tiny, tmp_path)
    for fold in (1, 2):
        all_stages(*options, "--fold", fold)
    assert "depth has 4 training views, so its episodes have 3 shots" in capsys.readouterr().out
    header = read_checkpoint(tmp_path / "tiny/fold1/meta/final.ckpt")[HEADER]
    assert (header["base_tasks"], header["trained_on"]) == (["vehicles", "depth"], ["tasks.yaml"])
    assert "it must be from 1 to 2" in refusal("test", *options, "--fold", 3)

    views = rows_of(lab / "shards/views.csv")
    image_of = {row["key"]: Path(row["image"]) for row in views}
    rows = [row for path in sorted(tmp_path.rglob("scores.csv")) for row in rows_of(path)]
    value = {(row["task"], row["class"], row["method"], row["metric"]): float(row["value"]) for row in rows}

    def labels(images, folder):
        """At 32 pixels, from the middle of each."""
        maps = [np.asarray(Image.open(folder(image) / image.name)) for image in images]
        return np.stack([m[np.ix_(*((2 * np.arange(32) + 1) * side // 64 for side in m.shape))] for m in maps])

    tests = [Path(row["image"]) for row in views if row["split"] == "test"]
    masks = labels([path for path in tests if path.parent.name == "photos"], lambda _: lab / "masks")
    assert value["figure", "0", "constant", "miou"] == pytest.approx((masks == 0).mean())
    assert value["figure", "255", "constant", "miou"] == 0 and value["figure", "255", "unidense", "miou"] > 0.6

    def depths(images):
        found = labels(images, lambda image: image.parent.parent / "depth").astype(float)
        return found[found > 0]

    median = np.quantile(depths(map(image_of.get, rows[-1]["support"].split())), 0.5, method="lower")
    errors = depths(path for path in tests if path.parent.name == "rgb") - median
    assert value["depth", "", "constant", "mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)
    assert value["depth", "", "constant", "true_rmse"] == pytest.approx((errors**2).mean() ** 0.5, rel=1e-4)
    assert value["depth", "", "unidense", "mae"] < value["depth", "", "constant", "mae"]

    cli("test", *options, "--data.shots", 2)
    cli("report", tmp_path)
    table = (tmp_path / "report.tex").read_text()
    assert "& figure & depth " in table and "& mIoU & MAE " in table and "paper" not in table


@pytest.mark.parametrize("micro_batch", [1, 4, 16])
def test_tasks_on_other_images_share_a_pass_and_get_their_own_gradients(micro_batch, lab, tiny_vit):
    data = BenchmarkDataModule(str(lab / "shards"), batch_size=3, micro_batch=micro_batch)
    module = MultiTaskPretrainModule(MoEViTBackbone(tiny_vit), LightHead, information_weight=0, router_noise=False)
    module.take_tasks(data.benchmark)
    plain, batch = copy.deepcopy(module), next(data.stream().steps(0, range(3)))
    for task, views, scale in zip(plain.tasks, batch, plain.balance, strict=True):
        output, _ = plain(plain.network.encode(views.images()), task.name)
        loss = task.kind.loss(output, views.labels(task)).mean()
        (loss / (2 * scale**2) + torch.log(1 + scale**2)).backward()
    expected = {name: p.grad for name, p in plain.named_parameters()}
    torch.testing.assert_close(fit(module, data), expected, rtol=1e-3, atol=1e-5)


def test_any_name_stays_text_and_without_folds_all_tasks_are_trained_and_scored(lab, tiny, tmp_path, capsys):
    names = ["train", "v1.2", r"=$\x$ <b>", "no"]
    lines = ["images: photos", "labels: ids", "tasks:"]
    lines += [f"  {name}: {{classes: {number}}}" for name, number in zip(names, (0, 8, 10, 11), strict=True)]
    (lab / "names.yaml").write_text("\n".join(lines))
    cli("prepare", lab / "names.yaml", "--out", tmp_path / "shards", "--size", 32)
    all_stages(*on(tmp_path / "shards", tiny, tmp_path / "runs"))
    assert "scores of trained tasks on new images" in capsys.readouterr().out
    cli("report", tmp_path / "runs")
    assert {row["task"] for row in rows_of(next(tmp_path.rglob("scores.csv")))} == {
        "train",
        "v1.2",
        f"'{names[2]}",
        "no",
    }
    page = (tmp_path / "runs/report.html").read_text()
    assert "&lt;b&gt;" in page and "<th>Trained</th>" in page


def test_a_checkpoint_of_one_benchmark_is_tested_on_another(lab, tiny, trained, tmp_path):
    cli("test", *on(lab / "shards", tiny, tmp_path), "--checkpoint", trained / "meta/final.ckpt")
    assert (scores(tmp_path)["data"], scores(tmp_path)["trained_on"]) == ("tasks.yaml", "rendered rooms, not Taskonomy")


@pytest.mark.slow
def test_two_ranks_equal_one_with_several_sets_of_images(lab, tiny, tmp_path):
    command = "fit", "--config", "pretrain.yaml", *on(lab / "shards", tiny, tmp_path), "--model.router_noise=false"
    cli(*command, "--name=one")
    finish(spawn(*command, "--name=two", "--trainer.strategy=ddp", "--trainer.devices=2", "--data.workers=2"))
    for alone, shared in zip(*(logged(tmp_path / name / "fold1/pretrain") for name in ("one", "two")), strict=True):
        assert shared == pytest.approx(alone, rel=1e-3, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 40])
def test_two_or_forty_tasks_with_their_own_images_sizes_and_counts(count, tiny, tmp_path):
    for task in range(count):
        for number in range(6 + task % 7):
            image, kinds = photo(100 * task + number, (30 + 3 * task, 70 - task))
            save(tmp_path / f"{task}/images/{number}.png", image)
            save(tmp_path / f"{task}/labels/{number}.png", kinds)
    tasks = {f"t{n}": {"images": f"{n}/images", "labels": f"{n}/labels"} for n in range(count)}
    (tmp_path / "tasks.yaml").write_text(yaml.safe_dump({"tasks": tasks, "folds": [[name] for name in tasks]}))
    cli("prepare", tmp_path / "tasks.yaml", "--out", tmp_path / "shards", "--size", 32)
    all_stages(*on(tmp_path / "shards", tiny, tmp_path / "runs"), "--fold", count)
    cli("report", tmp_path / "runs")
    assert len(logged(tmp_path / f"runs/tiny/fold{count}/pretrain")[-1]) == 2 + (count - 1)
    assert {row["task"] for row in rows_of(tmp_path / "runs/report.csv")} == {f"t{count - 1}"}


@needs_shared
def test_the_seven_real_sets_as_seven_tasks(tiny, tmp_path):
    settings = {name: {"kind": "classes"} for name in ("street", "aerial", "blood_cells", "membranes", "tile_defects")}
    settings |= {name: {"kind": "values", "ignore": 0} for name in ("room_depth", "disparity")}
    settings["street"]["ignore"], settings["aerial"]["ignore"] = 11, ["#9B9B9B", "#000000"]
    for name, own in settings.items():
        own |= {part: str(SHARED / "data/fewshot" / name / "support" / part) for part in ("images", "labels")}
    (tmp_path / "tasks.yaml").write_text(yaml.safe_dump({"tasks": settings, "folds": [["blood_cells", "disparity"]]}))
    cli("prepare", tmp_path / "tasks.yaml", "--out", tmp_path / "shards", "--size", 32)
    all_stages(*on(tmp_path / "shards", tiny, tmp_path / "runs"))
    cli("report", tmp_path / "runs")
    score = {(row["task"], row["method"]): float(row["score"]) for row in rows_of(tmp_path / "runs/report.csv")}
    assert score["blood_cells", "tiny"] > score["blood_cells", "constant"] and score["disparity", "constant"] > 1
