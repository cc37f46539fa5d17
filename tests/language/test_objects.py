"""Boxes and instance masks, and NLVR2's pairs of images."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import cli, refusal
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from unidense_pl.errors import UserError
from unidense_pl.language.average_precision import annotations_of, precisions
from unidense_pl.language.batches import Draw, read_batch
from unidense_pl.language.boxes import MASK_THRESHOLD, Found, box_loss, boxes_of, find_objects
from unidense_pl.language.room_labels import PLACES
from unidense_pl.language.rooms import FIRST_PAIR, PAIRS
from unidense_pl.language.sources import Source, read_set

pytestmark = pytest.mark.xdist_group("language")


@pytest.fixture
def instances(named):
    return read_set("own", Source("objects", "{split}/images", "{split}/instances.json"), named, "train")


def perfect(maps, count):
    """A box head's output and the names' logits that agree with an image's maps."""
    reaches = (maps[1:] / maps.shape[-1]).nan_to_num(0.01)
    logits = torch.where(maps[0] == torch.arange(count)[:, None, None], 9.0, -9.0)
    return F.pad(reaches, (0, 0, 0, 0, 0, 1), value=9.0), logits


def test_the_labels_themselves_decode_to_every_box_and_mask(instances):
    annotations = []
    for row in range(len(instances)):
        found = find_objects(*perfect(instances.maps(row, (32, 32))[0], len(instances.names)))
        annotations += annotations_of(found, row, (32, 32))
    assert len(annotations) == 3 * len(instances)  # in each, two of one name
    for shape in ("bbox", "segm"):
        assert np.allclose(list(precisions(instances, annotations, shape).values()), 1)
    assert np.allclose(list(precisions(instances, [], "bbox").values()), 0)


@pytest.mark.parametrize("size", [(37, 90), (5, 4)])
def test_a_mask_is_its_cells_enlarged(size):
    chances = F.pad(torch.rand(3, 4, 5), (2, 3, 1, 4)) * torch.tensor([1, 0.6, 0])[:, None, None]
    masks = np.stack(list(Found(None, None, None, chances).masks(size)))
    assert np.array_equal(masks, F.interpolate(chances[None], size, mode="bilinear")[0] > MASK_THRESHOLD)


def test_the_average_precision_is_that_of_cocos_own_tools(instances, named):
    rng = np.random.default_rng(0)
    truth = COCO(named / "train/instances.json")
    guesses = [
        own | {"bbox": (own["bbox"] + rng.normal(0, 1, 4)).clip(0.5).tolist(), "score": rng.random()}
        for own in truth.dataset["annotations"] * 2
    ]
    theirs = COCOeval(truth, truth.loadRes([dict(guess) for guess in guesses]), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    at_half, mean = np.mean(list(precisions(instances, guesses, "bbox").values()), 0)
    assert 0.1 < at_half < 1 and (mean, at_half) == pytest.approx(tuple(theirs.stats[:2]))


@pytest.mark.parametrize("seed", range(4))
def test_boxes_stay_around_their_objects_under_crops_and_scales(seed, instances):
    maps = read_batch({"own": instances}, 64, Draw("own", [seed], [seed], cropped=True)).maps[0]
    known = ~maps[1].isnan()
    boxes = (64 * boxes_of(maps[1:] / 64))[known]
    neighbours = (torch.cdist(boxes, boxes) < 2).sum(1)
    assert 0.9 < (1 / neighbours).sum() < 3.5  # the pixels of each of up to three objects agree on its box
    places = known.nonzero().flip(1) + 0.5
    assert ((boxes[:, :2] <= places + 1e-3) & (places <= boxes[:, 2:] + 1e-3)).all()
    assert torch.equal(known, maps[0] >= 0)


def test_the_loss_is_least_at_the_truth_and_a_crowd_teaches_no_box(instances, named, tmp_path, capsys):
    maps = instances.maps(0, (32, 32))
    output, reaches = perfect(maps[0], 1)[0][None], maps[:, 1:] / 32
    assert box_loss(output, reaches) < 0.01 and box_loss(1.5 * output, reaches) > 0.5
    content = json.loads((named / "train/instances.json").read_text())
    for annotation in content["annotations"]:
        annotation["iscrowd"] = 1
    source = Source("objects", "train/images", str(tmp_path / "crowds.json"), splits=["train"])
    content["images"].append({"id": 99, "file_name": "lost.png", "width": 32, "height": 32})
    (tmp_path / "crowds.json").write_text(json.dumps(content))
    crowded = read_set("own", source, named, "train").maps(0, (32, 32))
    assert torch.equal(crowded[:, 0], maps[:, 0]) and box_loss(output, crowded[:, 1:]) == 0
    assert "no partner: lost.png" in capsys.readouterr().err


def test_detect_writes_a_coco_file_of_what_it_was_taught_and_keeps_a_changed_one(boost, tmp_path):
    (tmp_path / "images").mkdir()
    picture = Image.new("RGB", (64, 48))
    boxes = [[4, 6, 20, 30], [36, 12, 24, 24]]
    annotations = []
    for left, top, width, height in boxes:
        picture.paste("red", (left, top, left + width, top + height))
        outline = [left, top, left + width, top, left + width, top + height, left, top + height]
        annotations.append({"image_id": 5, "category_id": 7, "bbox": [left, top, width, height]})
        annotations[-1]["segmentation"] = [outline]
    picture.save(tmp_path / "images/a.png")
    images = [{"id": 5, "file_name": "a.png", "width": 64, "height": 48}]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "Brick"}]}
    (tmp_path / "coco.json").write_text(json.dumps(content))
    (tmp_path / "own.yaml").write_text(
        "data: {sets: {own: {kind: objects, images: images, labels: coco.json, splits: [train]}}}"
    )
    options = "--config", tmp_path / "own.yaml", "--data.root", tmp_path, "--trainer.max_steps=80", "--model.lr=0.01"
    cli(
        "fit", *boost, *options, "--model.text_lr=0", "--data.least_images=1", "--data.batch_size=1", "--runs", tmp_path
    )

    detect = "detect", tmp_path / "boost/uniboost/final.ckpt", tmp_path / "images", "--out", tmp_path / "out"
    for _ in range(2):
        cli(*detect)
    found = COCO(tmp_path / "out/objects.json")
    objects = sorted(found.dataset["annotations"], key=lambda own: own["bbox"])
    assert found.cats[1]["name"] == "brick" and (tmp_path / "out/previews/a.png").is_file()
    np.testing.assert_allclose([own["bbox"] for own in objects], boxes, atol=3)
    np.testing.assert_allclose([found.annToMask(own).sum() for own in objects], [600, 576], rtol=0.2)
    (tmp_path / "images/a.png").rename(tmp_path / "images/b.png")
    assert "other images' objects" in refusal(*detect)
    (tmp_path / "out/objects.json").write_text("corrected")
    assert "so it is kept" in refusal(*detect) and (tmp_path / "out/objects.json").read_text() == "corrected"


def test_statements_are_read_from_nlvr2s_lines_and_are_true_of_their_images(named, tmp_path):
    shutil.copytree(named / "test/two-images", tmp_path / "images/17")  # as its training images are in folders
    source = Source("statements", "images", str(named / "test/statements.json"), splits=["test"])
    statements = read_set("own", source, tmp_path, "test")
    scenes = [np.asarray(Image.open(file)) for file in sorted((named / "test/images").iterdir())]
    masks = [np.unique(Image.open(file)) for file in sorted((named / "test/masks").iterdir())]
    batch = read_batch({"own": statements}, 32, Draw("own", list(range(len(statements)))))
    pictures = (255 * batch.images).round().permute(0, 2, 3, 1).numpy()
    rows = [next(n for n, scene in enumerate(scenes) if np.array_equal(scene, picture)) for picture in pictures]
    for text, owner in zip(batch.texts, batch.owners, strict=True):
        subject, place = text.words.removesuffix(".").split(" in ")
        sides = (masks[row][masks[row] >= FIRST_PAIR] - FIRST_PAIR for row in rows[2 * owner : 2 * owner + 2])
        shown = [any(subject.split()[-1] in PAIRS[number] for number in side) for side in sides]
        assert text.answers == (str(PLACES[place](*shown)).lower(),)
    assert len(batch.texts) == 4 * len(scenes)

    (tmp_path / "images/17/test-2-0-img1.png").unlink()
    with pytest.raises(UserError, match=r"test-2-0-img1\.png, which is not there"):
        read_set("own", source, tmp_path, "test")
