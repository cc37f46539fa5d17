"""What `adapt` says of its own result, and `suggest`."""

import numpy as np
import pytest
import torch
from helpers import cli, refusal
from PIL import Image
from scenes import cells, scene

import unidense_pl
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.survey import read_support
from unidense_pl.predictor.self_check import SHARPNESSES, _losses_by_sharpness


@pytest.fixture
def learn(tiny_vit):
    def run(images, labels, **options):
        said = []
        given = {"images": images, "labels": labels, "backbone": tiny_vit, "size": 96, "report": said.append}
        return unidense_pl.adapt(**given, **options), "\n".join(said)

    return run


def discs(seeds):
    pairs = list(map(cells, seeds))
    return [image for image, _ in pairs], [(ids > 0).astype(np.uint8) for _, ids in pairs]


def test_the_estimate_is_near_the_truth_and_a_wrong_label_is_named(learn):
    images, labels = discs(range(8))
    predictor, said = learn(images, labels)
    queries, truths = discs(range(20, 24))
    scores = predictor.evaluate(images=queries, labels=truths, report=None)
    assert predictor.estimate.error == pytest.approx(scores.error, abs=0.03)
    assert scores.constant == pytest.approx(1 - (1 - np.mean(truths)) / 2)
    assert "A constant's is 0.5" in said and "NOTHING" not in said and "disagree" not in said
    labels[3] = np.roll(labels[3], 12, 0)
    assert learn(images, labels)[1].endswith("check them: image 3")


def test_shuffled_labels_teach_nothing(learn):
    images, labels = discs(range(8))
    assert "NOTHING WAS LEARNED" in learn(images, labels[1:] + labels[:1])[1]


@pytest.mark.slow
def test_frames_of_one_scene_are_held_out_together(learn):
    """Each scene's value is arbitrary, so only a leak could predict it."""
    rng = np.random.default_rng(0)
    images = []
    labels = []
    for colour, value in (((200, 40, 40), 10), ((120, 120, 40), 90), ((40, 200, 40), 20)):
        shades = np.kron(rng.uniform(0.7, 1, (8, 8, 1)), np.ones((8, 8, 1)))
        for _ in range(3):
            images.append((shades * colour + rng.integers(0, 5, (64, 64, 3))).astype(np.uint8))
            labels.append(value + rng.random((64, 64), np.float32))
    predictor, _ = learn(images, labels, kind="values", validate=True)
    assert predictor.validation.error > 25 and predictor.estimate.error > 25
    assert "only for more of that scene" in learn(images[:3], labels[:3], kind="values")[1]


def test_near_duplicates_share_a_group():
    images, labels = discs([0, 1, 0, 2, 1])
    images[2] = images[2] // 2
    assert read_support(Pairs(images, labels), None, None).groups == [0, 1, 0, 2, 1]


def test_calibration_undoes_overconfidence():
    logits = 2 * torch.randn(1, 3, 90, 90)
    label = torch.distributions.Categorical(logits=logits.permute(0, 2, 3, 1)).sample()[:, None].float()
    assert SHARPNESSES[_losses_by_sharpness(2 * logits, label).argmin()] == pytest.approx(0.5)


def test_suggestions_cover_each_kind_of_image_and_add_to_a_task(classes_task, tiny_vit, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for seed in range(6):
        Image.fromarray(scene(seed)[0]).save(tmp_path / f"scene-{seed}.png")
    for seed in range(2):
        Image.fromarray(rng.integers(0, 60, (70, 90, 3), np.uint8) + np.uint8([0, 190, 0])).save(
            tmp_path / f"green-{seed}.png"
        )
    (tmp_path / "broken.png").write_text("no image")
    cli("suggest", tmp_path, "--count", 2, "--backbone", tiny_vit)
    printed = capsys.readouterr()
    assert [line.split("/")[-1][:5] for line in printed.out.splitlines()] == ["scene", "green"]
    assert "broken.png" in printed.err
    chosen = unidense_pl.suggest(tmp_path, 99, task=unidense_pl.load(classes_task), report=None)
    assert chosen[0].name.startswith("green") and len(set(chosen)) == len(chosen) == 8
    assert "needs --task" in refusal("suggest", tmp_path, "--checkpoint", classes_task)
