"""The usual names and trees pair by themselves, and unclear ones say how to choose."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from unidense_pl.errors import UserError
from unidense_pl.labels.pairs import find_pairs

CITY = "train/town/town_00000{}_000019_"
TREES = {  # an image, its label, and other files
    "cityscapes": [
        f"leftImg8bit/{CITY}leftImg8bit.png",
        f"gtFine/{CITY}gtFine_labelIds.png",
        f"gtFine/{CITY}gtFine_color.png",
        f"gtFine/{CITY}gtFine_instanceIds.png",
    ],
    "drive": ["images/2{}_training.tif", "1st_manual/2{}_manual1.gif", "mask/2{}_training_mask.gif"],
    "voc": [
        "JPEGImages/2007_00{}.jpg",
        "SegmentationClass/2007_00{}.png",
        "SegmentationObject/2007_00{}.png",
        "Annotations/2007_00{}.xml",
    ],
    "cellpose": ["well{}.tif", "well{}_masks.tif", "well{}_flows.tif", "well{}_seg.npy"],
    "cellpose with a filter": ["00{}_img.png", "00{}_masks.png", "00{}_flows.tif"],
    "prefixes": ["images/sat_{}.png", "labels/gt_{}.png"],
    "padding": ["images/t00{}.tif", "labels/man_seg{}.tif"],
    "a channel's number": ["imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"],
    "a word in the middle": ["images/a{}_rgb_v{}.png", "labels/a{}_sem_v{}.png"],
    "a folder for each part": ["tile {}/images/a.jpg", "tile {}/masks/a.png"],
    "photographs beside masks": ["{}.jpg", "{}.png"],
    "flat labels": ["images/day{}/x{}.png", "labels/x{}.png"],
    "unlabelled namesakes": ["images/day2/img_{}.png", "labels/day2/mask_{}.png", "images/img_{}.png"],
    "an unlabelled part": ["one/images/{}.png", "one/masks/{}.png", "two/images/{}.png"],
    "another kind of image": ["images/cat_{}.png", "labels/mask_cat_{}.png", "images/dog_{}.png"],
    "arrays beside images": ["images/{}.jpg", "labels/{}.png", "images/{}.npy"],
    "two plain folders": ["input/{}.png", "target/{}.png"],
}


def touch(folder, patterns, ids=range(4)):
    files = [[folder / pattern.format(n, n) for n in ids] for pattern in patterns]
    for path in np.ravel(files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return files


@pytest.mark.parametrize("count", [1, 4, 30])
@pytest.mark.parametrize("tree", TREES)
def test_usual_trees(tree, count, tmp_path):
    images, labels, *_ = touch(tmp_path, TREES[tree], range(1, count + 1))
    found = find_pairs(tmp_path)
    assert dict(zip(found.images, found.labels, strict=True)) == dict(zip(images, labels, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_any_fixed_words_around_any_ids_with_some_labels_missing(seed, tmp_path):
    rng = np.random.default_rng(seed)
    starts, ends = (rng.choice(["", "raw", "scan", "cam2", "ref", "v"], 2, replace=False) for _ in range(2))
    ids = [f"{word}-{n}" for word in ("oak", "elm") for n in rng.choice(999, 6, replace=False)]
    (images,) = touch(tmp_path, [f"images/{starts[0]}_{{}}_{ends[0]}.png"], ids)
    (labels,) = touch(tmp_path, [f"labels/{starts[1]}_{{}}_{ends[1]}.png"], ids[2:])
    found = find_pairs(tmp_path)
    assert dict(zip(found.images, found.labels, strict=True)) == dict(zip(images[2:], labels, strict=True))
    assert sorted(found.unpaired) == sorted(images[:2])


@pytest.mark.parametrize(
    "patterns",
    [
        ["images/{}.png", "labels/9{}.png"],
        ["images/day1_{}.png", "labels/day2_{}.png"],
        ["images/train/{}.png", "labels/val/{}.png"],
        ["{}.png"],
    ],
)
def test_other_samples_do_not_pair_and_the_message_shows_what_is_there(patterns, tmp_path):
    files = touch(tmp_path, patterns, range(1, 9))
    with pytest.raises(UserError, match="Found:") as error:
        find_pairs(tmp_path)
    assert all(some[0].name in str(error.value) for some in files) and str(error.value).count("\n") < 4


@pytest.mark.parametrize(
    "patterns",
    [
        ["images/{}.png", "1st manual/{}.png", "2nd manual/{}.png"],
        ["images/{}_rgb.png", "labels/{}_first_rater.png", "labels/{}_second_rater.png"],
    ],
)
def test_each_offered_choice_works_when_pasted(patterns, tmp_path):
    _, *choices = touch(tmp_path, patterns)
    with pytest.raises(UserError, match="Choose one") as error:
        find_pairs(tmp_path)
    offered = [shlex.split(words)[0] for words in re.findall(r"--labels ('[^']*'|\S+)", str(error.value))]
    assert sorted(find_pairs(tmp_path, None, Path(labels)).labels for labels in offered) == choices
