"""`evaluate` and `adapt --validate`, against scores computed by hand."""

import re

import numpy as np
import pytest
from helpers import cli, refusal
from PIL import Image
from scenes import scene, write_set

import unidense_pl


def test_class_scores_pool_all_pixels_and_an_absent_class_is_not_applicable(classes_task, tmp_path, capsys):
    predictor, images = unidense_pl.load(classes_task), [scene(seed)[0] for seed in (7, 8)]
    labels = [np.roll(scene(seed)[1] == 1, 5, 1).astype(np.uint8) * 50 for seed in (7, 8)]
    labels[0][:9] = 200
    scores = predictor.evaluate(images=images, labels=labels, ignore=200, report=None)
    predicted, truth = (np.hstack(maps) for maps in (list(map(predictor.predict, images)), labels))
    predicted, truth = predicted[truth != 200], truth[truth != 200]
    ious = [((predicted == c) & (truth == c)).sum() / ((predicted == c) | (truth == c)).sum() for c in (0, 50)]
    assert [row["IoU"] for row in scores.rows.values()] == [*map(pytest.approx, ious), None]
    assert scores.overall["mean IoU"] == pytest.approx(np.mean(ious))
    assert re.search(r"^100 +n/a", str(scores), re.MULTILINE)


def test_values_are_scored_in_their_unit_without_their_holes(task):
    predictor, (image, ids) = unidense_pl.load(task), scene(7)
    label = np.where(ids == 2, np.nan, ids * 800.0)
    scores = predictor.evaluate(images=[image], labels=[label], report=None)
    assert scores.overall["mean absolute error"] == pytest.approx(np.nanmean(abs(predictor.predict(image) - label)))


def test_the_page_ranks_images_shows_names_as_text_and_replaces_only_itself(classes_task, tmp_path, capsys):
    folder = write_set(tmp_path, [5, 6, 7])
    for part in ("images", "labels"):
        (folder / part / "day 1/6.png").rename(folder / part / "<b>&.png")
    Image.fromarray(scene(6)[1][:, ::-1] * 50).save(folder / "labels/<b>&.png")
    for _ in range(2):
        cli("evaluate", classes_task, folder, "--out", tmp_path / "page.html")
    assert "3 images: mean IoU" in capsys.readouterr().out
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r"<h3>(.*?):", page)[0].endswith("&lt;b&gt;&amp;.png")
    assert page.count('<img src="data:') == page.count("<img") == 12
    assert "not an earlier evaluation" in refusal("evaluate", classes_task, folder, "--out", classes_task)


def test_a_class_that_was_never_learned_counts_as_missed(classes_task):
    image, ids = scene(7)
    scores = unidense_pl.load(classes_task).evaluate(images=[image], labels=[ids * 50 + (ids == 2) * 77], report=None)
    assert scores.rows["177 (never learned)"]["IoU"] == 0


def test_validation_scores_images_that_were_not_learned_from(tiny_vit):
    """The two images give the same colours opposite classes, so only a leak could score well."""
    images, labels = [scene(0)[0], scene(1)[0]], [scene(0)[1], (scene(1)[1] + 1) % 3]
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, validate=True, report=None)
    assert predictor.validation.images == 2 and predictor.validation.overall["mean IoU"] < 0.05
