import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from unidense_pl.errors import UserError
from unidense_pl.language.batches import Draw, Turns, read_batch
from unidense_pl.language.data import UniBoostData
from unidense_pl.language.names import Vocabulary, fold_names, read_names, typed_names
from unidense_pl.language.rooms import UNSEEN
from unidense_pl.language.sets import Text
from unidense_pl.language.sources import Source, read_set

pytestmark = pytest.mark.xdist_group("language")
VOC = "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
VOC += "pottedplant sheep sofa train tvmonitor"
EVERYTHING = slice(None)


def save(path, pixels, palette=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    if palette:
        image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    image.save(path)


def test_folds_are_those_of_the_literature():
    assert fold_names("pascal-0") == ["airplane", "bicycle", "bird", "boat", "bottle"]
    assert fold_names("coco-0")[:5] == ["person", "airplane", "boat", "parking meter", "dog"]
    assert fold_names("coco-3")[-3:] == ["sink", "vase", "toothbrush"]
    assert len({name for n in range(4) for name in fold_names(f"coco-{n}")}) == 80
    for n in range(4):
        held_out = Vocabulary(fold_names(f"pascal-{n}"))
        assert [id for id, name in enumerate(VOC.split()) if name in held_out] == list(range(5 * n + 1, 5 * n + 6))


def test_a_name_is_mentioned_in_any_spelling_and_only_as_a_word():
    held_out = Vocabulary(["Couch", "person", "bus"])
    assert all(map(held_out.mentioned, ["two sofas", "people", "a woman", "a person's hat", "red buses", "couches"]))
    assert not any(map(held_out.mentioned, ["a busy street", "personal"])) and not Vocabulary([]).mentioned("a")
    assert "sofa, lounge" in held_out and "bus stop" not in held_out


@pytest.mark.parametrize("text", ["red chair,wall", " Red  Chair , wall,", "red_chair\uff0cWALL", "'red chair','wall'"])
def test_names_as_people_type_them(text):
    assert typed_names(text) == ["red chair", "wall"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '["Wall", "tv_stand"]'),
        ("a.json", '\ufeff{"1": "tv stand", "0": "wall"}'),
        ("a.txt", "\ufeffwall\r\ntv stand \r\n\r\n"),
        ("a.txt", "Idx\tRatio\tName\n0\t0.15\twall\n1\t0.01\ttv stand\n"),
        ("a.txt", "1: tv stand\n0\twall"),
        ("a.txt", "# the classes, in order\n\nwall  # and partitions\n// furniture\ntv stand"),
        ("a.txt", "class_name\nwall\ntv stand"),
        ("a.txt", "Classes:\n\nwall\ntv stand"),
        ("a.txt", "__ignore__\nwall\ntv stand"),
        ("a.json", '["__ignore__", "wall", "tv stand"]'),
        ("a.json", '{"tv stand": 1, "wall": 0}'),
        ("a.csv", "id;name\n1;tv stand\n0;wall"),
        ("a.csv", "1;tv stand;#ff0000\n0;wall;#00FF00"),
        ("a.csv", '"name","count","id"\n"tv stand",7,1\n"wall",9,0'),
        ("a.csv", "label,name\n1,tv stand\n0,wall"),
        ("a.csv", "name,r,g,b\nwall,0,0,0\ntv stand,64,0,128"),
        ("a.txt", "tv stand 1\nwall 0"),
        ("a.csv", "tv stand,1\nwall,0"),
        ("a.txt", "# label:color_rgb:parts:actions\nwall:0,0,0::\ntv stand:128,0,0::"),
        ("a.txt", "# ids\n# and names\n0. wall\n\n1. tv stand"),
    ],
)
def test_lists_of_names_as_people_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == {"0": "wall", "1": "tv stand"}


@pytest.mark.parametrize(
    "names",
    [
        ["zone 1", "zone 2"],
        ["3 way valve", "pipe", "tap"],
        ["#1", "#2"],
        ["tv", "c#"],
        ["sky", "boeing 737", "airbus 320"],
        ["mig 29", "su 27"],
    ],
)
def test_numbers_and_signs_inside_names_are_kept(names, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert list(read_names(tmp_path / "names.txt").items()) == [(str(n), name) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stage 1\ngrade 2", "may be an id or part of the name"),
        ("label\nbottle", "may be a heading or a class"),
        ("0 wall\n1 floor\nfurniture\n2 bed", "'furniture' has none"),
        ("64 128 64\tanimal\n64 0 128\tcar", "both have the id 64"),
    ],
)
def test_a_list_that_can_be_read_in_two_ways_is_refused(text, cause, tmp_path):
    (tmp_path / "names.txt").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_names(tmp_path / "names.txt")


def test_vqa_accuracy_is_the_official_mean_over_nine_of_ten_people():
    for count, expected in {1: 0.3, 2: 0.6, 3: 0.9, 4: 1, 10: 1}.items():
        assert Text("?", ("a",) * count + ("b",) * (10 - count)).credit()["a"] == pytest.approx(expected)
    assert Text("?", ("a",)).credit() == {"a": 1}


def test_sets_take_turns_and_small_ones_are_repeated():
    turns = Turns({"small": 3, "even": 12, "large": 24}, 12, 4, 0)
    draws = [turns(step, EVERYTHING) for step in range(len(turns.epoch))]
    assert [draw.title for draw in draws] == ["small", "even", "large", "large"] * 3
    shown = Counter((draw.title, row) for draw in draws for row in draw.rows)
    assert len(shown) == 39 and all(count == (4 if title == "small" else 1) for (title, _), count in shown.items())
    assert {draw.title for draw in draws if draw.cropped} == {"small"}
    assert turns(5, slice(1, None, 2))[1:3] == (draws[5].rows[1::2], draws[5].seeds[1::2])


@pytest.fixture
def voc(tmp_path):
    """An image has a bird, a sofa, a void outline and background, each as bright as its id is large."""
    ids = np.kron([[3, 18], [255, 0]], np.ones((20, 20)))
    for name in "abc":
        save(tmp_path / f"JPEGImages/{name}.jpg", ids)
        save(tmp_path / f"SegmentationClass/{name}.png", ids, palette=True)
    for name, text in {"train": "a\nb\n", "val": "c\n", "names": VOC.replace(" ", "\n")}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    return Source("segments", "JPEGImages", "SegmentationClass", "names.txt", subset="{split}.txt")


def test_a_fold_leaves_no_held_out_name_or_pixel(voc, tmp_path):
    data = UniBoostData({"voc": voc}, str(tmp_path), fold="pascal-0")
    for source, count in ((data.train_sets["voc"], 2), (data.val_sets["voc"], 1)):
        assert len(source) == count and source.names == ["sofa"]
        expected = torch.tensor([[torch.nan, source.names.index("sofa")], [torch.nan, -1]])
        torch.testing.assert_close(source.maps(0, (2, 2))[0, 0], expected, equal_nan=True)
    tested = data.test_sets({})["voc"]
    assert tested.images[0].stem == "c" and tested.maps(0, (2, 2))[0, 0, 0, 0] == tested.names.index("bird")


def test_crops_and_scales_keep_labels_on_their_pixels(voc, tmp_path):
    source = read_set("voc", voc, tmp_path, "train")
    batch = read_batch({"voc": source}, 40, Draw("voc", [0] * 30, list(range(30)), cropped=True))
    brightness, sofa = 255 * batch.images[:, :1], batch.maps == source.names.index("sofa")
    assert (brightness[sofa] - 18).abs().quantile(0.9) < 3
    assert 16**2 <= sofa.sum((1, 2, 3)).min() < 19**2 and 20**2 < sofa.sum((1, 2, 3)).max() <= 24**2


def test_coco_instances_and_texts_that_name_a_held_out_class(tmp_path):
    save(tmp_path / "train/COCO_train2014_000000000007.jpg", np.zeros((8, 8)))
    images = [{"id": 7, "file_name": "COCO_train2014_000000000007.jpg", "height": 8, "width": 8}]
    squares = {1: [0, 0, 4, 0, 4, 4, 0, 4], 17: [4, 4, 8, 4, 8, 8, 4, 8]}
    pairs = {1: ("Who is it?", "people"), 2: ("Is it a dog?", "no"), 3: ("What is it?", "Cat")}
    files = {
        "instances": {
            "images": images,
            "categories": [{"id": 1, "name": "person"}, {"id": 17, "name": "cat"}],
            "annotations": [{"image_id": 7, "category_id": n, "segmentation": [s]} for n, s in squares.items()],
        },
        "captions": {"images": images, "annotations": [{"image_id": 7, "caption": c} for c in ("Dogs.", "A cat. ")]},
        "questions": {"questions": [{"image_id": 7, "question_id": n, "question": q} for n, (q, _) in pairs.items()]},
        "answers": {"annotations": [{"question_id": n, "answers": [{"answer": a}]} for n, (_, a) in pairs.items()]},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    sources = {
        "instances": Source("segments", "train", "instances.json", splits=["train"]),
        "captions": Source("captions", "train", "captions.json", splits=["train"]),
        "questions": Source("questions", "train", "answers.json", questions="questions.json", splits=["train"]),
    }
    sets = UniBoostData(sources, str(tmp_path), fold="coco-0").train_sets
    assert sets["instances"].names == ["cat"]
    torch.testing.assert_close(
        sets["instances"].maps(0, (2, 2))[0, 0], torch.tensor([[torch.nan, -1], [-1, 0]]), equal_nan=True
    )
    assert sets["captions"].texts(0) == [Text("a cat")] and sets["questions"].texts(0) == [
        Text("what is it?", ("cat",))
    ]

    for name in files:
        path, source = tmp_path / f"{name}.json", sources.get(name, sources["questions"])
        whole = path.read_text()
        for damaged in (whole[:-9], "", "[]", whole.replace('"annotations"', '"a"').replace('"questions"', '"q"')):
            path.write_text(damaged)
            with pytest.raises(UserError, match=path.name):
                read_set(name, source, tmp_path, "train")
        path.write_text(whole)


def test_an_id_without_a_name_and_a_set_without_splits_are_refused(voc, tmp_path):
    (tmp_path / "names.txt").write_text("background\nbird")
    with pytest.raises(UserError, match=r"a\.png has the id 3"):
        read_set("voc", voc, tmp_path, "train")
    voc.subset = "train.txt"
    with pytest.raises(UserError, match="scored on its training images"):
        read_set("voc", voc, tmp_path, "train")


def test_changed_labels_change_the_checksum_and_a_mistyped_held_out_name_is_refused(voc, tmp_path):
    def checksum(**options):
        return UniBoostData({"voc": voc}, str(tmp_path), **options).checksums()["voc"]

    found = [checksum(), checksum(held_out=["Couch"])]
    (tmp_path / "names.txt").write_text("3 sofa\n18 bird")
    found.append(checksum())
    save(tmp_path / "SegmentationClass/a.png", np.full((40, 40), 3))
    assert len({*found, checksum()}) == 4
    with pytest.raises(UserError, match="'sopha', which no training label names"):
        checksum(held_out=["sopha"])
    save(tmp_path / "SegmentationClass/a.png", np.full((40, 20), 3))
    with pytest.raises(UserError, match="same shape"):
        checksum()


def test_a_large_noisy_image_keeps_its_noise(tmp_path):
    save(tmp_path / "noisy/a.png", np.random.default_rng(0).normal(128, 20, (300, 400)))
    save(tmp_path / "clean/a.png", np.full((300, 400), 128))
    source = read_set("", Source("restoration", "noisy", "clean", splits=["train"]), tmp_path, "train")
    batch = read_batch({"": source}, 32, Draw("", [0], [0]))
    assert 255 * (batch.images - batch.maps).std() == pytest.approx(20, rel=0.1)


def test_named_rooms_have_distractors_and_keep_new_pairs_out_of_training(named):
    names, new = read_names(named / "test/pairs.json"), {" ".join(pair) for pair in UNSEEN}
    assert not new & set(read_names(named / "train/pairs.json").values())
    for split in ("train", "test"):
        captions = json.loads((named / split / "captions.json").read_text())["annotations"]
        for number, path in enumerate(sorted((named / split / "masks").iterdir())):
            shown = {names[str(key)] for key in np.unique(Image.open(path))} - {"background"}
            assert len(shown) == 3 and all(len(set(words)) == 2 for words in zip(*map(str.split, shown), strict=True))
            assert all(name in captions[number]["caption"] for name in shown)
            assert bool(shown & new) == (split == "test" and number % 2 == 0)
