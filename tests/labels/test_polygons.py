"""LabelMe and COCO files mean the same as masks."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from unidense_pl.errors import UserError
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.labels.support import read_support

Y, X = np.mgrid[:60, :80] + 0.5
BOX, DISC = (X > 10) & (X < 50) & (Y > 5) & (Y < 45), np.hypot(X - 45, Y - 35) < 12
CORNERS = [[10, 5], [50, 5], [50, 45], [10, 45]]


def read(folder, files, images=("a.jpg",), **options):
    for name in images:
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (80, 60)).save(folder / name)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), **options)
    return read_support(find_pairs(folder), None, None)


def labelme(*shapes):
    shapes = [{"label": label, "shape_type": form, "points": points} for label, form, points in shapes]
    return {"shapes": shapes, "imagePath": "..\\elsewhere\\a.jpg", "imageHeight": 60, "imageWidth": 80}


def coco(box, disc, first=3):
    annotations = [(first + 4, disc, DISC.sum()), (first, box, BOX.sum())]
    return {
        "images": [
            {"id": n, "file_name": f"train\\{name}.jpg", "height": 60, "width": 80} for n, name in enumerate("ab")
        ],
        "categories": [{"id": first, "name": "box"}, {"id": first + 4, "name": "диск"}],
        "annotations": [
            {"image_id": 0, "category_id": c, "segmentation": s, "area": int(a)} for c, s, a in annotations
        ],
    }


def runs(mask):
    return {"size": [60, 80], "counts": [len(list(run)) for _, run in itertools.groupby(mask.T.ravel())]}


@pytest.mark.parametrize("layout", [("a.jpg", "a.json"), ("images/a.jpg", "labels/a.json")])
@pytest.mark.parametrize("box", [("polygon", CORNERS), ("rectangle", [[50, 45], [10, 5]])])
def test_labelme_shapes_are_drawn_in_order(layout, box, tmp_path):
    content = labelme(("box ", *box), ("disc", "circle", [[45, 35], [57, 35]]))
    support = read(tmp_path, {layout[1]: content}, layout[:1], encoding="utf-8-sig")
    assert support.encoding.names == ["background", "box", "disc"]
    assert (support.stored(0)[..., 0] == np.where(DISC, 2, BOX)).mean() > 0.97


def test_labelme_shapes_can_cut_out_background_and_holes(tmp_path):
    shapes = ("box", "polygon", CORNERS), ("background", "point", [[20, 20]]), ("__ignore__", "point", [[40, 20]])
    support = read(tmp_path, {"a.json": labelme(*shapes)})
    assert support.encoding.names == ["background", "box"]
    np.testing.assert_equal(support.stored(0)[20, [20, 30, 40], 0], [0, 1, np.nan])


@pytest.mark.parametrize("form", ["runs", "compressed"])
@pytest.mark.parametrize("first", [0, 3])
def test_coco_polygons_and_runs_keep_their_ids_with_small_objects_on_top(form, first, tmp_path):
    compressed = rle.encode(np.asfortranarray(DISC, np.uint8))
    disc = runs(DISC) if form == "runs" else compressed | {"counts": compressed["counts"].decode()}
    content = coco([np.ravel(CORNERS).tolist()], disc, first)
    support = read(tmp_path, {"annotations.json": content}, ["images/a.jpg", "images/b.jpg"])
    background = 5 if first == 0 else 0
    assert np.array_equal(support.stored(0)[..., 0], np.where(DISC, first + 4, np.where(BOX, first, background)))
    assert (support.stored(1) == background).all()
    assert f"{first + 4} диск" in support.describe()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"shapes": [', "a.json: Expecting"),
        ({"shapes": []}, "a.json: it lacks 'imageHeight'"),
        (labelme(("box", "cuboid", CORNERS)), "'cuboid' is not a shape"),
        (labelme(("box", "polygon", CORNERS)) | {"imageWidth": 20}, "same shape"),
        (coco([], runs(DISC)), "a box at most"),
        (coco(runs(BOX), runs(DISC[:30])), "do not add up"),
    ],
)
def test_broken_annotations_are_named(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, {"a.json": content})
