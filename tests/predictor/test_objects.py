"""Objects: their labels in every form, their ids, tables and scores."""

import json
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import SHARED, cli, needs_shared, refusal
from PIL import Image
from scenes import cells, rows_of, write_cells
from scipy.ndimage import gaussian_filter
from skimage import draw, measure

import unidense_pl
from unidense_pl.labels.crowding import with_crowds
from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.objects import Objects, objects_of, zones_of
from unidense_pl.labels.pairs import gather_pairs
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.survey import read_support
from unidense_pl.predictor.object_table import object_columns


def understood(folder=None, kind=None, ignore=None, **lists):
    pairs = gather_pairs(folder, lists.get("images"), lists.get("labels"), objects=kind == "objects")
    return read_support(pairs, kind, ignore)


def kind_of(masks):
    return understood(images=[np.zeros(mask.shape, np.uint8) for mask in masks], labels=masks).encoding.kind


def same_objects(ours, theirs):
    pairs = np.unique(np.stack([ours.ravel(), theirs.ravel()]), axis=1)
    return pairs.shape[1] == len(np.unique(ours)) == len(np.unique(theirs))


def matches(ours, theirs):
    def iou(a, b):
        return ((ours == a) & (theirs == b)).sum() / ((ours == a) | (theirs == b)).sum()

    return sum(iou(a, b) > 0.5 for a in np.unique(ours)[1:] for b in np.unique(theirs)[1:])


@pytest.mark.parametrize("seed", range(5))
def test_zones_give_back_objects_that_touch(seed):
    ids = cells(seed)[1]
    classes = (ids > 0) + (ids % 2)
    found = objects_of(zones_of(ids, classes, rim=3).astype(np.uint8), rim=3)
    assert measure.label(ids > 0).max() < found.ids.max() == ids.max() == matches(found.ids, ids)
    assert (found.classes[found.ids] == classes).mean() > 0.99


def test_ids_are_told_from_classes():
    masks = [cells(seed)[1] for seed in range(6)]
    assert kind_of(masks) == "objects"
    running_on = [(mask + np.uint16(100 * number)) * (mask > 0) for number, mask in enumerate(masks)]
    assert kind_of(running_on) == "objects"
    assert kind_of([np.where(mask > 0, mask % 3 + 1, 0) for mask in masks]) == "classes"
    teeth = np.pad(np.arange(1, 13).repeat(8)[None].repeat(20, 0), 10)
    assert kind_of([np.where(teeth > 12 - n % 3, 0, np.roll(teeth, n, 0)) for n in range(6)]) == "classes"
    parts = [np.where(mask > 6 - number % 2, 0, mask) for number, mask in enumerate(masks)]
    assert kind_of(parts) == "classes"
    slope = np.arange(400, dtype=np.uint16).repeat(2)[None].repeat(20, 0)
    assert kind_of([slope + np.uint16(500 + 150 * number) for number in range(6)]) == "values"
    with pytest.raises(unidense_pl.UserError, match="--kind objects"):
        kind_of([mask * 7 for mask in running_on])


def write_form(folder, form, seed):
    image, ids = cells(seed)
    numbers = range(1, ids.max() + 1)
    files = {f"images/{seed}.png": image}
    if form == "colours":
        colours = np.random.default_rng(0).integers(1, 255, (99, 3), np.uint8)
        files[f"labels/{seed}.png"] = colours[ids] * (ids[..., None] > 0)
    elif form == "folders":
        files |= {f"labels/{seed}/{'odd' if n % 2 else 'even'}/{n}.png": ids == n for n in numbers}
    else:
        files = {f"{seed}/images/{seed}.png": image} | {f"{seed}/masks/m{n}.png": ids == n for n in numbers}
    for name, pixels in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


@pytest.mark.parametrize("form", ["colours", "folders", "a folder for each image"])
def test_other_forms_hold_the_same_objects(form, tmp_path):
    for seed in range(2):
        write_form(tmp_path, form, seed)
    support = understood(tmp_path, "objects")
    assert support.encoding.object_classes == (["even", "odd"] if form == "folders" else ["object"])
    assert all(same_objects(support.truth(seed)[..., 0], cells(seed)[1]) for seed in range(2))


def test_coco_keeps_objects_and_classes_and_a_box_is_unlabelled(tmp_path):
    Image.new("RGB", (60, 30)).save(tmp_path / "a.png")
    squares = [[[x, 5, x + 10, 5, x + 10, 15, x, 15]] for x in (5, 15, 25)]
    annotations = [{"category_id": 7 + n // 2, "segmentation": square} for n, square in enumerate(squares)]
    annotations.append({"category_id": 7, "bbox": [45, 5, 10, 10]})
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 30, "width": 60}],
        "categories": [{"id": 7, "name": "cell"}, {"id": 8, "name": "dust"}],
        "annotations": [annotation | {"image_id": 1} for annotation in annotations],
    }
    (tmp_path / "all.json").write_text(json.dumps(content))
    ids, zones = understood(tmp_path, "objects").truth(0)[10, [10, 20, 30, 40, 50]].T
    assert len(set(ids[:3]) - {0}) == 3 and not ids[3:].any()
    assert zones[:4].tolist() == [1, 1, 2, 0] and np.isnan(zones[4])


def test_a_void_value_is_asked_about_and_a_plain_mask_has_an_object_for_each_area():
    image, ids = cells(0)
    plain = understood(kind="objects", images=[image], labels=[(ids > 0).astype(np.uint8) * 255])
    assert same_objects(plain.truth(0)[..., 0], measure.label(ids > 0))
    ids[:3] = 255
    with pytest.raises(unidense_pl.UserError, match="--ignore=255"):
        understood(kind="objects", images=[image], labels=[ids])


def test_small_objects_among_large_ones_are_kept_if_the_labels_have_them():
    ids = np.zeros((60, 300), np.uint8)
    for number in range(1, 6):
        ids[5:50, 50 * number : 50 * number + 45] = number
    ids[10:18, 10:18] = 6
    support = understood(kind="objects", images=[ids], labels=[ids])
    assert support.encoding.objects(support.stored(0)[..., 0].astype(np.uint8)).ids.max() == 6


def test_masks_that_cannot_hold_ids_are_refused():
    image, ids = cells(0)
    smoothed = np.asarray(Image.fromarray((ids > 0) * np.uint8(250)).resize((144, 108), Image.BILINEAR))
    for label, cause in ((smoothed, "without smoothing"), (np.where(ids > 0, ids, 99), "background 0")):
        with pytest.raises(unidense_pl.UserError, match=cause):
            understood(kind="objects", images=[image], labels=[label])


def test_shapes_are_measured_as_scikit_image_does():
    ids = measure.label(gaussian_filter(np.random.default_rng(0).normal(size=(80, 100)), 2) > 0.05)
    encoding = ObjectEncoding([[0], [1], [2]], [1, 1, 1], names=["background", "cell", "rim"])
    scene = Scene.rgb(np.zeros(ids.shape, np.uint8))
    columns = object_columns(Objects(ids, np.ones(ids.max() + 1, int)), encoding, scene)
    theirs = {"length": "axis_major_length", "width": "axis_minor_length", "perimeter": "perimeter_crofton"}
    for column, name in (theirs | {"eccentricity": "eccentricity"}).items():
        assert columns[column] == pytest.approx([region[name] for region in measure.regionprops(ids)], abs=1e-6)


def test_places_in_degrees_keep_their_digits_and_the_table_outlasts_an_edited_summary(objects_task, tmp_path):
    image = cells(20)[0]
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-6, 0, -122.419, 0, -1e-6, 37.77)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 96, 72, 1, dtype="uint8", **place) as file:
        file.write(image[None])
    Image.fromarray(image).save(tmp_path / "b.png")
    for name in ("a.tif", "b.png"):
        cli("predict", objects_task, tmp_path / name, "--out", tmp_path / "out")
        (tmp_path / "out/summary.csv").write_text("mine")
    rows = [row for row in rows_of(tmp_path / "out/objects.csv") if row["image"] == "a.tif"]
    assert len(rows) == 12
    assert all(float(row["map x"]) == pytest.approx(-122.419 + 1e-6 * float(row["x"]), abs=1e-7) for row in rows)


def test_predict_gives_ids_and_measures_them_in_the_files_units(objects_task, tmp_path):
    image, truth = cells(20)
    micrometres = {"resolution": (2, 2), "metadata": {"unit": "um"}}
    tifffile.imwrite(tmp_path / "=a.tif", image, imagej=True, **micrometres)
    cli("predict", objects_task, tmp_path / "=a.tif", "--out", tmp_path / "out")
    ids = np.asarray(Image.open(tmp_path / "out/=a.png"))
    assert np.array_equal(ids, unidense_pl.load(objects_task).predict(image))
    assert matches(ids, truth) == ids.max() == truth.max()

    (summary,) = rows_of(tmp_path / "out/summary.csv")
    assert (summary["image"], summary["unit"], int(summary["objects"])) == ("'=a.tif", "um", ids.max())
    assert float(summary["area"]) == (ids > 0).sum() / 4
    objects = rows_of(tmp_path / "out/objects.csv")
    assert [int(row["id"]) for row in objects] == list(range(1, ids.max() + 1))
    for row in objects:
        inside = ids == int(row["id"])
        y, x = np.argwhere(inside).mean(0) + 0.5
        figures = [float(row[name]) for name in ("x", "y", "area", "mean of band 1")]
        assert figures == pytest.approx([x, y, inside.sum() / 4, image[inside].mean()], rel=1e-5)
        assert float(row["perimeter"]) == pytest.approx(2 * (np.pi * inside.sum() / 4) ** 0.5, rel=0.2)


def test_objects_are_joined_across_tiles(objects_task):
    parts = [cells(seed) for seed in (20, 21, 22)]
    image = np.hstack([image for image, _ in parts])
    truth = np.hstack([np.where(ids > 0, ids + 50 * number, 0) for number, (_, ids) in enumerate(parts)])
    ids = unidense_pl.load(objects_task).predict(image, scale=1, report=None)
    count = len(np.unique(truth)) - 1
    assert count - 1 <= matches(ids, truth) and ids.max() <= count + 1


def test_scores_count_matches_and_leave_out_what_is_unlabelled(objects_task, tmp_path):
    predictor = unidense_pl.load(objects_task)
    image, truth = cells(20)
    ids = predictor.predict(image)
    label = np.where(truth == 1, 2, truth) * (truth != 5)  # two as one, and one not at all
    scores = predictor.evaluate(images=[image], labels=[label], page=tmp_path / "page.html", report=None)
    found = matches(ids, label)
    assert [scores.overall[name] for name in ("matches", "true objects")] == [found, truth.max() - 2]
    assert scores.error == pytest.approx(1 - found / (ids.max() + truth.max() - 2 - found))
    scores = predictor.evaluate(images=[image], labels=[np.where(truth == 5, 99, truth)], ignore=99, report=None)
    assert scores.error == 0 and scores.overall["objects"] == truth.max() - 1


def test_polygons_go_back_into_adapt(objects_task, tmp_path):
    write_cells(tmp_path, [20, 21])
    cli("predict", objects_task, tmp_path / "images", "--out", tmp_path / "out", "--polygons")
    support = understood(kind="objects", images=tmp_path / "images", labels=tmp_path / "out/polygons")
    for index, seed in enumerate([20, 21]):
        ids = np.asarray(Image.open(tmp_path / f"out/{seed}.png"))
        drawn = support.truth(index)[..., 0]
        assert matches(drawn, ids) == ids.max()
        assert ((drawn > 0) & (ids > 0)).sum() > 0.97 * ((drawn > 0) | (ids > 0)).sum()
    assert "only classes have" in refusal("predict", objects_task, tmp_path, "--out", tmp_path / "x", "--probabilities")


def test_prepare_makes_a_task_of_their_zones(tmp_path):
    write_cells(tmp_path, range(24))
    entry = "{images: images, labels: labels%s}"
    (tmp_path / "tasks.yaml").write_text(f"tasks:\n  cells: {entry % ''}\n  mask: {entry % ', kind: objects'}\n")
    cli("prepare", tmp_path / "tasks.yaml", "--out", tmp_path / "shards", "--size", 32, "--workers", 1)
    assert (tmp_path / "shards/manifest.json").read_text().count('"rim"') == 2


@pytest.mark.slow
@needs_shared
def test_real_nuclei_are_counted(tmp_path):
    nuclei = SHARED / "data/objects/nuclei"
    scores = unidense_pl.adapt(nuclei / "support").evaluate(nuclei / "query")
    assert scores.error < 0.29
    assert scores.overall["objects"] == pytest.approx(scores.overall["true objects"], rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_crowded_copies_have_more_objects_that_touch_and_labels_that_fit_their_pixels(seed):
    ids = np.zeros((90, 120), np.uint16)
    for number, (row, column) in enumerate([(20, 25), (60, 60), (30, 95)], 1):
        ids[draw.disk((row, column), 6 + number)] = number
    images = [np.roll(np.uint8(ids * 70 + 10), shift, 1) for shift in (0, 9)]
    masks = [np.roll(ids, shift, 1) for shift in (0, 9)]
    for mask in masks:
        mask[:8] = 999
    support = understood(kind="objects", ignore=[(999,)], images=images, labels=masks)
    taught = with_crowds(support, 2, seed)
    assert len(taught) == 4 and sorted(taught.groups[2:]) == sorted(support.groups)
    for index in (2, 3):
        crowded, zones = taught.truth(index).transpose(2, 0, 1)
        grey = (255 * taught.image(index, ids.shape)[0, 0]).round().numpy()
        assert len(np.unique(crowded)) > 10 and measure.label(crowded > 0).max() <= 3
        assert ((grey > 10) == (crowded > 0)).all()
        assert all(len(np.unique(grey[crowded == number])) == 1 for number in np.unique(crowded))
        assert np.isnan(zones[:8]).all() and not np.isnan(zones[8:]).any()


@pytest.mark.parametrize("height", [701, 707, 733])
def test_a_crowded_copy_of_a_wide_tile_fills_its_view(height):
    ids = np.zeros((height, 2000), np.uint8)
    ids[300:320, 900:920] = 1
    support = understood(kind="objects", images=[ids * 200], labels=[ids])
    tile = support.scene(0).crop((slice(None), slice(None)), view=ids.shape)
    copy = with_crowds(replace(support, images=[tile]), 1, 0).scene(1)
    assert copy.view == copy.size and max(copy.size) < 2000
