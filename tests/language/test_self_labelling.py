"""`adapt --classes`: a task from a segmenter's masks, and from those that a user has corrected."""

import json

import numpy as np
import pytest
import torch
from helpers import cli, refusal
from PIL import Image

import unidense_pl
from unidense_pl.language.corrections import read_corrections
from unidense_pl.language.pretrained import PretrainedSegmenter
from unidense_pl.language.self_labelling import Guess, _sure_parts
from unidense_pl.predictor.output_files import write_picture

pytestmark = pytest.mark.xdist_group("language")
NAMES = "--classes", "red,green,blue"


@pytest.fixture
def tiny(encoders, tiny_vit, monkeypatch):
    """Options for a segmenter that finds the bright parts of each channel."""

    def by_colour(self, image):
        return 20 * torch.cat([torch.full_like(image[:, :1], 0.5), image], 1)

    monkeypatch.setattr(PretrainedSegmenter, "_logits", by_colour)
    return "--encoders", encoders["siglip"], "--backbone", tiny_vit


def blocks(seed):
    """Ids of the background, red and green, and their picture."""
    ids = np.kron(np.random.default_rng(seed).integers(3, size=(3, 3)), np.ones((16, 16), int))
    return ids, (250 * np.eye(4)[ids][..., 1:]).astype(np.uint8)


@pytest.fixture
def masks(tiny, tmp_path):
    (tmp_path / "set/images").mkdir(parents=True)
    for seed in range(3):
        Image.fromarray(blocks(seed)[1]).save(tmp_path / f"set/images/{seed}.png")
    cli("segment", tmp_path / "set/images", *NAMES, "--out", tmp_path / "masks", "--polygons", *tiny)
    return tmp_path / "masks"


def corrections(tiny, labels, images):
    said = []
    encoding = unidense_pl.segmenter(NAMES[1], encoders=tiny[1], backbone=tiny[3]).encoding
    found = read_corrections(images, labels, encoding, said.append)
    return {image.stem: label.pixels[..., 0] for image, label in found.items()}, said


def test_the_task_has_segments_ids_and_learns_from_a_correction(masks, tiny, tmp_path, capsys):
    ids, picture = blocks(7)
    white = np.full_like(picture, 250)
    Image.fromarray(white).save(tmp_path / "set/images/white.png")
    Image.fromarray(np.zeros_like(ids, np.uint8)).save(masks / "white.png")  # the segmenter would call it red
    Image.fromarray(picture).save(tmp_path / "set/no image.png")
    cli("adapt", tmp_path / "set", *NAMES, "--labels", masks, "--out", tmp_path / "task", "--size", 64, *tiny)
    said = capsys.readouterr().out
    assert "never predict them: blue" in said and "model-labelled" in said and "4 pairs" in said
    task = unidense_pl.load(tmp_path / "task")
    cli("predict", tmp_path / "task", tmp_path / "set/images/0.png", "--out", tmp_path / "out")
    ours, theirs = (np.asarray(Image.open(folder / "0.png").convert("RGB")) for folder in (tmp_path / "out", masks))
    assert (ours == theirs).all(2).mean() > 0.9
    assert task.encoding.names == ["background", "red", "green"]
    assert (task.predict(picture) == ids).mean() > 0.9 and (task.predict(white) == 0).mean() > 0.9


@pytest.mark.parametrize("saved", ["palette", "new palette", "RGB", "RGBA", "ids", "off by two"])
def test_a_mask_is_read_however_an_editor_saves_it(saved, masks, tiny, tmp_path):
    mask = Image.open(masks / "1.png")
    mask.paste(3, (0, 0, 9, 9))
    wanted = np.asarray(mask)
    forms = {"palette": mask, "new palette": mask.remap_palette([3, 2, 1, 0]), "ids": Image.fromarray(wanted)}
    forms["off by two"] = mask.convert("RGB").point(lambda level: level + 2)
    (forms.get(saved) or mask.convert(saved)).save(masks / "1.png")
    found, said = corrections(tiny, masks, tmp_path / "set/images")
    assert list(found) == ["1"] and np.array_equal(found["1"], wanted) and len(said) == 1


def test_polygons_are_read_by_their_names(masks, tiny, tmp_path):
    path = masks / "polygons/0.json"
    content = json.loads(path.read_text())
    content["shapes"].append({"label": "Blue", "shape_type": "rectangle", "points": [[0, 0], [8, 8]]})
    path.write_text(json.dumps(content))
    found, _ = corrections(tiny, masks, tmp_path / "set/images")
    assert list(found) == ["0"]
    assert (found["0"][:8, :8] == 3).all() and (found["0"] == blocks(0)[0])[10:].mean() > 0.95
    path.write_text(path.read_text().replace("Blue", "teal"))
    options = *NAMES, "--labels", masks / "polygons", "--out", tmp_path / "task", *tiny
    assert "has the class 'teal'" in refusal("adapt", tmp_path / "set", *options)


def test_doubtful_pixels_have_no_label_but_no_name_is_lost():
    ids = np.repeat([[0], [1], [2]], 100, 1)
    chances = np.stack([np.linspace(0.6, 1, 100), np.linspace(0.3, 0.7, 100), np.linspace(0.2, 0.4, 100)])
    (label,) = _sure_parts([Guess("a", ids, chances)], {0: "background", 1: "common", 2: "faint"})
    assert [(label.pixels == number).sum() for number in range(3)] == [50, 50, 10]


def test_an_export_corrects_only_the_images_that_it_annotates(masks, tiny, tmp_path):
    images = [{"id": n, "file_name": f"{n}.png", "width": 48, "height": 48} for n in range(3)]
    annotations = [{"id": 1, "image_id": 2, "category_id": 1, "segmentation": [[0, 0, 20, 0, 20, 20]]}]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "green"}]}
    (tmp_path / "coco.json").write_text(json.dumps(content))
    found, _ = corrections(tiny, tmp_path / "coco.json", tmp_path / "set/images")
    assert list(found) == ["2"] and set(found["2"].ravel()) == {0, 2}


def test_a_tasks_own_predictions_can_be_corrected_too(masks, tiny, tmp_path):
    write_picture(masks / "previews/1.png", np.zeros((4, 4, 3), np.uint8), task="0123456789abcdef0123")
    Image.new("L", (48, 48), 2).save(masks / "1.png")
    found, _ = corrections(tiny, masks, tmp_path / "set/images")
    assert (found["1"] == 2).all()


def test_masks_in_a_folder_among_the_images_are_no_images(masks, tiny, tmp_path, monkeypatch):
    inside = masks.rename(tmp_path / "set/images/masks")
    Image.new("RGB", (48, 48)).save(inside / "1.png")
    monkeypatch.setattr("unidense_pl.language.self_labelling.adapt", lambda images, **_: pytest.fail(str(len(images))))
    with pytest.raises(pytest.fail.Exception, match=r"^3$"):
        cli("adapt", tmp_path / "set/images", *NAMES, "--labels", inside, "--out", tmp_path / "task", *tiny)


def test_masks_of_other_ids_and_images_of_one_class_are_refused(masks, tiny, tmp_path):
    options = *NAMES, "--out", tmp_path / "task", *tiny
    assert "as `segment` left it" in refusal("adapt", tmp_path / "set", "--labels", masks, *options)
    Image.fromarray(np.pad(np.full((6, 6), 255, np.uint8), 21)).save(masks / "1.png")
    reordered = "--labels", masks, *options, "--classes"
    assert "with other --classes" in refusal("adapt", tmp_path / "set", *reordered, "blue,red,green")
    assert "has 255" in refusal("adapt", tmp_path / "set", *reordered, "red,green,blue,white")
    assert "has 255, which is no class's" in refusal("adapt", tmp_path / "set", "--labels", masks, *options)
    Image.new("RGB", (48, 48)).save(tmp_path / "black.png")
    assert "only background" in refusal("adapt", tmp_path / "black.png", *options)
    assert not (tmp_path / "task").exists()
