"""LabelMe, COCO, YOLO and GeoJSON files mean the same as masks."""

import itertools
import json

import numpy as np
import pytest
from maps import write_map
from PIL import Image
from pycocotools import mask as rle
from rasterio.warp import transform

from unidense_pl.errors import UserError
from unidense_pl.labels.pairs import find_pairs, gather_pairs
from unidense_pl.labels.survey import read_support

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


def compressed(mask):
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    return encoded | {"counts": encoded["counts"].decode()}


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
@pytest.mark.parametrize("first", [0, 3, 2**24 + 1, 10**12])
def test_coco_polygons_and_runs_keep_their_ids_with_small_objects_on_top(form, first, tmp_path):
    disc = runs(DISC) if form == "runs" else compressed(DISC)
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
        (coco([], []), "a box at most"),
        (coco([[10, 5, 50, 5, 50, 45, 10]], runs(DISC)), "odd number"),
        (coco([[0.1, 0.1, 0.6, 0.1, 0.6, 0.7]], runs(DISC)), "needs pixels"),
        (coco(runs(BOX), compressed(DISC[:, :50]) | {"size": [60, 80]}), "do not add up"),
        (coco(runs(BOX), runs(DISC[:30])), "do not add up"),
    ],
)
def test_broken_annotations_are_named(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, {"a.json": content})


@pytest.mark.parametrize("seed", range(10))
def test_compressed_runs_of_any_mask(seed, tmp_path):
    rng = np.random.default_rng(seed)
    mask = rng.random((60, 80)) < rng.choice([0.002, 0.1, 0.9])
    content = coco([], compressed(mask))
    assert np.array_equal(read(tmp_path, {"a.json": content}).stored(0)[..., 0], 7 * mask)


@pytest.mark.parametrize("box", [[CORNERS], CORNERS, np.ravel(CORNERS).tolist()], ids=["nested", "points", "flat"])
def test_a_polygon_in_any_nesting_and_a_small_object_without_an_area(box, tmp_path):
    content = coco(box, runs(DISC))
    for annotation in content["annotations"]:
        del annotation["area"]
    assert np.array_equal(read(tmp_path, {"a.json": content}).stored(0)[..., 0], np.where(DISC, 7, 3 * BOX))


def test_what_is_left_out_of_a_coco_file_is_said(tmp_path):
    content = coco([np.ravel(CORNERS).tolist()], runs(DISC))
    content["annotations"] += [
        {"id": 11, "image_id": 0, "category_id": 3, "segmentation": [[4, 4]], "bbox": [4, 4, 0, 0]},
        {"id": 12, "image_id": 0, "category_id": 3, "bbox": [60, 50, 10, 8]},
        {"id": 13, "image_id": 5, "category_id": 3, "segmentation": runs(BOX)},
    ]
    support = read(tmp_path, {"a.json": content}, ["a.jpg", "b.jpg", "c.jpg"])
    assert np.isnan(support.stored(0)).sum() == 80 and np.isnan(support.stored(0)[50:58, 60:70]).all()
    pairs = gather_pairs(tmp_path, None, None)
    assert [image.name for image in pairs.images] == ["a.jpg"]
    said = "\n".join(pairs.report())
    assert all(
        word in said for word in ("annotation 11", "annotation 12", "annotation 13", "b.jpg", "c.jpg", "--empty")
    )
    declared = read_support(gather_pairs(tmp_path, None, None, empty=True), None, None)
    assert len(declared) == 2 and not declared.stored(1).any()  # c.jpg is not in the export at all


def test_names_that_differ_in_case_or_unicode_form_are_one_class(tmp_path):
    shapes = (
        ("Caf\u00e9", "polygon", CORNERS),
        ("cafe\u0301 ", "point", [[70, 50]]),
        ("BACKGROUND", "point", [[20, 20]]),
    )
    assert read(tmp_path, {"a.json": labelme(*shapes)}).encoding.names == ["background", "caf\u00e9"]
    content = coco(runs(BOX), runs(DISC))
    content["categories"][1]["name"] = "Box"
    assert np.array_equal(read(tmp_path, {"a.json": content}).stored(0)[..., 0], 3 * (BOX | DISC))


def test_yolo_polygons_take_their_names_from_the_usual_file(tmp_path):
    line = " ".join(map(str, np.divide(CORNERS, (80, 60)).ravel()))
    files = {"labels/a.txt": f"0 {line}\r\n\r\n", "labels/README.txt": "Labels", "data.yaml": "names: [box, disc]"}
    support = read(tmp_path, files, ["images/a.jpg"])
    assert support.encoding.titles == ["0 box", "2 background"]
    assert np.array_equal(support.stored(0)[..., 0], np.where(BOX, 0, 2))
    for text, message in (("0 0.5 0.5 0.2 0.2", "boxes, and no outlines"), ("0 10 5 50 5 50 45", "not shares")):
        with pytest.raises(UserError, match=message):
            read(tmp_path, {"labels/a.txt": text}, [])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("# two of them\nbox\ndisc", ["box", "disc"]),
        ("classes\nbox\ndisc", ["box", "disc"]),
        ("id;name\n0;box\n1;disc", ["box", "disc"]),
        ("labels\ndisc", ["labels", "disc"]),
        ("10 cents\n20 cents", ["10 cents", "20 cents"]),
    ],
)
def test_yolo_names_keep_their_places(text, names, tmp_path):
    line = " ".join(map(str, np.divide(CORNERS, (80, 60)).ravel()))
    files = {"labels/a.txt": f"0 {line}", "labels/b.txt": f"1 {line}", "classes.txt": text}
    assert read(tmp_path, files, ["images/a.jpg", "images/b.jpg"]).encoding.names[:2] == names


@pytest.mark.parametrize("crs", ["degrees", "named", "unnamed"])
def test_geojson_lands_on_each_image_that_it_touches(crs, tmp_path):
    for number, east in enumerate((500_000, 500_010, 600_000)):
        write_map(tmp_path / f"images/{number}.tif", np.zeros((60, 80), np.uint8), corner=(east, 5_000_000))

    def ring(corners):
        x, y = np.transpose(corners) * [[0.5], [-0.5]] + [[500_000], [5_000_000]]
        return np.transpose(transform("EPSG:32633", "EPSG:4326", x, y) if crs == "degrees" else (x, y)).tolist()

    hole = [[30, 10], [40, 10], [40, 20], [30, 20]]
    geometry = {"type": "MultiPolygon", "coordinates": [[ring(CORNERS), ring(hole)]]}
    content = {"type": "FeatureCollection", "features": [{"geometry": geometry, "properties": {"Class": "roof"}}]}
    if crs == "named":
        content["crs"] = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    (tmp_path / "roofs.geojson").write_text(json.dumps(content))
    pairs = gather_pairs(tmp_path, None, None)
    support = read_support(pairs, None, None)
    roof = BOX & ~((X > 30) & (X < 40) & (Y > 10) & (Y < 20))
    assert support.encoding.names == ["background", "roof"] and [image.name for image in pairs.blank] == ["2.tif"]
    assert np.array_equal(support.stored(0)[..., 0], roof)
    assert np.array_equal(support.stored(1)[:, :60, 0], roof[:, 20:])


def test_geojson_layers_are_classes_and_pixel_shapes_are_not_drawn_on_every_image(tmp_path):
    def layer(ring):
        return json.dumps({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}})

    write_map(tmp_path / "images/tile_2.tif", np.zeros((60, 80), np.uint8))
    for name, east in (("water", 500_000), ("forest", 500_020)):
        (tmp_path / f"{name}.geojson").write_text(
            layer(np.add(np.multiply(CORNERS, (0.1, -0.1)), (east, 5e6)).tolist())
        )
    assert read_support(find_pairs(tmp_path), None, None).encoding.names == ["background", "forest", "water"]
    (tmp_path / "slides").mkdir()
    with pytest.raises(UserError, match="matching name"):
        read(tmp_path / "slides", {"annotations.geojson": layer(CORNERS)}, ["a.jpg", "b.jpg"])
    assert np.array_equal(read(tmp_path / "slides", {"a.geojson": layer(CORNERS)}, []).stored(0)[..., 0], BOX)
