"""`prepare tasks.yaml`: what it stores, how it splits, and how it refuses."""

import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, refusal
from lab import photo, save
from PIL import Image

from unidense_pl.data.batches import Views
from unidense_pl.data.own.splits import assign_splits
from unidense_pl.data.shards import Shards, Split
from unidense_pl.labels import duplicates


def prepared(folder, text, out="shards", size=32):
    (folder / "tasks.yaml").write_text(text)
    cli("prepare", folder / "tasks.yaml", "--out", folder / out, "--size", size)
    return folder / out


def listed(shards):
    with (shards / "views.csv").open() as stream:
        return list(csv.DictReader(stream))


def stored(shards, name):
    """Each view's image file, and its pixels, labels and truth as the stages get them."""
    opened, paths = Shards(str(shards)), {row["key"]: Path(row["image"]) for row in listed(shards)}
    task = opened.benchmark.task(name)
    for split in (Split(opened, name) for name in ("train", "val", "test")):
        for row in split.rows(task.image_set):
            views = Views.stacked([""], [split.read(row, task.files, 32)], [False], 0)
            maps = views.images(), views.labels(task), task.truth(views.files)
            yield paths[split.key(row)], *(part[0].numpy() for part in maps)


def small(path, method=Image.Resampling.NEAREST):
    return np.asarray(Image.open(path).resize((32, 32), method))


def test_images_and_labels_are_stored_as_the_files_have_them(lab):
    for path, image, labels, _ in stored(lab / "shards", "vehicles"):
        ids = small(lab / "ids" / path.name)
        assert np.allclose(255 * image.transpose(1, 2, 0), small(path, Image.Resampling.BILINEAR))
        assert np.array_equal(labels, np.where(ids == 11, np.nan, [ids == 8, ids == 10]), equal_nan=True)
    for path, _, labels, _ in stored(lab / "shards", "figure"):
        assert np.array_equal(255 * labels[0], small(lab / "masks" / path.name))
    assert len(listed(lab / "shards")) == 14 + 9  # tasks on the same images share them


def test_values_take_their_range_from_training_and_keep_the_truth_beyond_it(lab):
    rule = Shards(str(lab / "shards")).benchmark.task("depth").rule
    assert (rule.lows, rule.highs) == ((500,), (4000,))
    for path, _, _, truth in stored(lab / "shards", "depth"):
        depth = photo(int(path.stem), (40 + int(path.stem), 64))[1]
        values = np.unique(np.asarray(Image.open(path.parent.parent / "depth" / path.name))[depth > 0])
        assert np.array_equal(np.unique(truth[~np.isnan(truth)]), values) and np.isnan(truth).any()


def test_a_rerun_repairs_and_other_labels_or_folds_are_refused(lab, tmp_path):
    copy = shutil.copytree(lab, tmp_path / "moved")
    command = "prepare", copy / "tasks.yaml", "--out", copy / "shards", "--size", 32, "--shard-views", 4
    (copy / "shards/train-00001.tar").write_bytes(b"cut")
    cli(*command)
    for path in [*(lab / "shards").glob("*.tar"), lab / "shards/manifest.json"]:
        assert (copy / "shards" / path.name).read_bytes() == path.read_bytes()

    text = (copy / "tasks.yaml").read_text()
    (copy / "tasks.yaml").write_text(text.replace("[[figure], [depth]]", "[[depth], [figure]]"))
    assert "other files or settings" in refusal(*command)
    (copy / "tasks.yaml").write_text(text)
    mask = copy / "masks/shot 3.v2.png"
    save(mask, np.asarray(Image.open(mask))[::-1])
    assert "other files or settings" in refusal(*command)


def test_near_duplicates_stay_in_one_split_also_across_tasks(tmp_path):
    rng = np.random.default_rng(0)
    for seed in range(10):
        image, kinds = photo(seed, (96, 80))
        copies = [image, (0.7 * image + rng.normal(20, 4, image.shape)).astype(np.uint8), np.roll(image, 1, 1)]
        for number, pixels in enumerate([*copies, image[:, ::-1], image[::2, ::2]]):
            task = "ab"[number % 2]
            save(tmp_path / f"{task}/images/{number}-{seed}.jpg", pixels)
            save(tmp_path / f"{task}/labels/{number}-{seed}.png", kinds)
    shards = prepared(
        tmp_path, "tasks:\n" + "".join(f"  {t}: {{images: {t}/images, labels: {t}/labels}}\n" for t in "ab")
    )
    splits = defaultdict(set)
    for row in listed(shards):
        splits[Path(row["image"]).stem.split("-")[1]].add(row["split"])
    assert sorted(map(tuple, splits.values())) == [("test",), *[("train",)] * 8, ("val",)]


def test_a_fixed_cameras_images_are_still_split_and_the_user_is_told(tmp_path, capsys):
    for number in range(12):
        image, mask = photo(0, (96, 80))[0], np.zeros((80, 96), np.uint8)
        mask[20:34, 7 * number : 7 * number + 14] = 1
        save(tmp_path / f"images/{number}.png", np.where(mask[..., None], 255 - image, image))
        save(tmp_path / f"labels/{number}.png", mask)
    shards = prepared(tmp_path, "tasks: {parts: {images: images, labels: labels}}")
    assert {row["split"] for row in listed(shards)} == {"train", "val", "test"}
    assert "look alike" in capsys.readouterr().out


def test_groups_are_the_connected_parts_in_blocks_of_any_size(monkeypatch):
    rng = np.random.default_rng(0)
    scenes = rng.integers(0, 9, 40)
    signatures = np.stack([duplicates.signature(photo(scene)[0]) for scene in scenes])
    for pairs in (1, 130, 10**6):
        monkeypatch.setattr(duplicates, "BLOCK_PAIRS", pairs)
        groups = duplicates.duplicate_groups(signatures)
        assert np.array_equal(groups[:, None] == groups, scenes[:, None] == scenes)


@pytest.mark.parametrize("seed", range(20))
def test_a_task_and_its_rare_class_reach_every_split_and_no_group_is_cut(seed):
    rng = np.random.default_rng(seed)
    groups = np.concatenate([np.arange(6), rng.integers(0, rng.integers(6, 60), rng.integers(0, 150))])
    needs = [np.arange(len(groups)), np.arange(3)]
    splits = np.array(assign_splits(groups, {}, needs))
    assert all(set(splits[images]) == {"train", "val", "test"} for images in needs)
    assert all(len(set(splits[groups == group])) == 1 for group in groups)


def test_labelme_classes_keep_their_names_where_a_split_lacks_one(tmp_path):
    for seed, (split, names) in enumerate([("train", ["ant", "bee"]), ("val", ["bee"]), ("test", ["bee", "wasp"])]):
        save(tmp_path / split / "a.png", photo(seed, (32, 32))[0])
        boxes = {"ant": [[0, 0], [9, 9]], "bee": [[16, 16], [23, 27]], "wasp": [[0, 20], [5, 25]]}
        shapes = [{"label": name, "points": boxes[name], "shape_type": "rectangle"} for name in names]
        (tmp_path / split / "a.json").write_text(json.dumps({"shapes": shapes, "imageHeight": 32, "imageWidth": 32}))
    shards = prepared(tmp_path, "tasks: {bees: {images: '{split}', labels: '{split}', classes: bee}}")
    assert [labels.sum() for _, _, labels, _ in stored(shards, "bees")] == [8 * 12] * 3


def test_deep_images_normals_and_several_channels(tmp_path):
    vectors = np.array([[0, 0, 1], [0.6, 0, 0.8], [0, -0.8, 0.6], [0, 0, 0]], np.float32)
    for folder in ("normals", "flow"):
        (tmp_path / folder).mkdir()
    for seed in range(4):
        image, kinds = photo(seed, (32, 32))
        save(tmp_path / f"images/{seed}.png", image[..., 0] * np.uint16(16) + 3)
        np.save(tmp_path / f"normals/{seed}.npy", vectors[kinds])
        np.save(tmp_path / f"flow/{seed}.npy", 7 * vectors[kinds][..., :2])
    shards = prepared(tmp_path, "images: images\ntasks: {n: {labels: normals}, flow: {labels: flow}}")
    assert not any(task.kind.flippable for task in Shards(str(shards)).benchmark.tasks)
    for (path, image, normals, _), (*_, flow) in zip(stored(shards, "n"), stored(shards, "flow"), strict=True):
        kinds = photo(int(path.stem), (32, 32))[1]
        assert np.allclose(image[0], np.asarray(Image.open(path)) / 4095, atol=1e-6)
        expected = np.where(kinds[..., None] == 3, np.nan, vectors[kinds])
        assert np.allclose(2 * normals.transpose(1, 2, 0) - 1, expected, atol=1e-6, equal_nan=True)
        assert np.array_equal(flow.transpose(1, 2, 0), 7 * vectors[kinds][..., :2])


def test_a_class_that_only_an_unsampled_label_shows_is_found_and_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.data.own.labelled.SAMPLED_PAIRS", 2)
    for seed in range(9):
        ids = np.arange(64, dtype=np.uint8).reshape(8, 8).repeat(4, 0).repeat(4, 1) % 40
        save(tmp_path / f"images/{seed}.png", photo(seed, (32, 32))[0])
        save(tmp_path / f"labels/{seed}.png", np.where((ids == 20) & (seed != 7), 21, ids).astype(np.uint8))
    shards = Shards(str(prepared(tmp_path, "tasks: {t: {images: images, labels: labels, classes: [20, 39]}}")))
    task, splits = shards.benchmark.task("t"), [Split(shards, name) for name in ("train", "val", "test")]
    assert [sum(len(split.rows(class_bit=bit)) for split in splits) for bit in task.classes.values()] == [1, 9]


def test_what_would_spoil_a_test_is_said_at_once(lab, tmp_path, capsys):
    copy = shutil.copytree(lab, tmp_path / "lab")
    shutil.copy(copy / "indoors/train/rgb/20.png", copy / "photos/lonely.png")
    for part in ("rgb", "depth"):
        shutil.copy(copy / f"indoors/train/{part}/20.png", copy / f"indoors/test/{part}/again.png")
    prepared(copy, (lab / "tasks.yaml").read_text().replace("{labels: masks}", "{labels: ids}"), "new")
    said = capsys.readouterr().out
    assert "depth has 4 training images, so `test` needs --data.shots 4" in said
    assert "again.png, are near-duplicates of training images" in said
    assert "holds out figure, which is not unseen: vehicles has the same labels" in said
    assert "lonely.png" in said and "lonely.png" in (copy / "new/skipped.txt").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("folds:", "fold:", "`fold` is not a setting"),
        ("{labels: masks}", "{label: masks}", "task `figure`: `label` is not a setting"),
        ("{labels: masks}", "masks", "task `figure`: it must be followed by settings"),
        ("{labels: masks}", "{labels: maskz}", "maskz for its `labels`"),
        ("{labels: masks}", "{labels: [masks, ids]}", "`labels` takes one value"),
        ("{labels: masks}", "{labels: a/{split}}", "needs quotes"),
        ("{labels: masks}", "{labels: indoors/train/depth}", "task `figure`: no image in"),
        ("{labels: masks}", "{labels: masks, ignore: 255}", "only the class 0"),
        ("{labels: masks}", "{labels: masks, ignore: 0,255}", "`255` on line 4 has no value"),
        ("{labels: masks}", "{labels: masks, flip: never}", "`flip` is never"),
        ("images: photos", "", "task `figure`: it has no `images`"),
        ("  vehicles:", "  figure:", "`figure` is on line 4 and again on line 5"),
        ("  vehicles:", "\tvehicles:", "line 5"),
        ("bicycle: 10", "bicycle: 9", "has 9, which is no class of its labels. They hold 0, 8, 10, and ignore 11"),
        ("bicycle: 10", "bicycle: 8", "the class 8 twice"),
        ("ignore: 11", "ignore: #9B9B9B", "needs quotes"),
        ("ignore: 11", "ignore: void", "`ignore` takes numbers or colours"),
        ("ignore: 11", "kind: values", "lists `classes`, but its `kind` is values"),
        ("kind: values", "kind: depth", "`kind` is depth"),
        ("kind: values", "kind: normals", "or set `kind: values`"),
        ("{split}/depth", "{split}/depths", "{split} stands for train, val and test"),
        ("{split}/rgb", "train/rgb", "no image in"),
        ("{split}/", "val/", "2 images leave none for the val split"),
        ("[[figure], [depth]]", "[figure, depth]", "[[a, b]] is one fold"),
        ("[[figure], [depth]]", "[[figures]]", "fold 1 names `figures`"),
        ("[[figure], [depth]]", "[[depth], [depth]]", "again in fold 2"),
        ("[[figure], [depth]]", "[[figure, depth, vehicles]]", "none to train on"),
    ],
)
def test_a_mistake_gets_one_message_that_names_it(old, new, message, lab, tmp_path):
    text = (lab / "tasks.yaml").read_text()
    assert old in text
    (lab / "mistaken.yaml").write_text(text.replace(old, new))
    said = refusal("prepare", lab / "mistaken.yaml", "--out", tmp_path / "out")
    sentence = said.partition(" Found:\n")[0]  # a list of the folders may follow
    assert message in sentence and "mistaken.yaml" in sentence and "\n" not in sentence and " --" not in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_as_windows_saves_it(encoding, lab, tmp_path):
    (lab / "windows.yaml").write_text("name: tasks.yaml\n" + (lab / "tasks.yaml").read_text(), encoding, newline="\r\n")
    cli("prepare", lab / "windows.yaml", "--out", tmp_path, "--size", 32, "--shard-views", 4)
    assert (tmp_path / "manifest.json").read_bytes() == (lab / "shards/manifest.json").read_bytes()
