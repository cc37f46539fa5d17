"""What `predict` adds to masks: the summary, polygons and cutouts."""

import json

import numpy as np
import pytest
import rasterio
from helpers import cli, refusal
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scenes import rows_of, scene, write_set
from scipy.ndimage import gaussian_filter

from unidense_pl.labels.annotations.formats import read_drawings
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.raster import Place, Raster
from unidense_pl.predictor.measurements import Ruler
from unidense_pl.predictor.polygons import areas_of, labelme


@pytest.fixture(scope="module")
def shapes_task(tiny_vit, tmp_path_factory):
    """From scenes that differ enough to be no near-duplicates."""
    folder = tmp_path_factory.mktemp("shapes")
    for seed in range(4):
        for part, pixels in zip(("images", "labels"), scene(seed), strict=True):
            (folder / part).mkdir(exist_ok=True)
            Image.fromarray(np.roll(pixels, (17 * seed, 23 * seed), (0, 1))).save(folder / part / f"{seed}.png")
    cli("adapt", folder, "--out", folder / "task", "--backbone", tiny_vit)
    return folder / "task"


@pytest.fixture
def images(tmp_path):
    return write_set(tmp_path, [5, 6]) / "images"


def test_the_summary_measures_classes_and_has_a_stranger_first(shapes_task, images, tmp_path, capsys):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (70, 90, 3), np.uint8)).save(images / "noise.png")
    cli("predict", shapes_task, images, "--out", tmp_path / "out")
    assert f"check their predictions: {images / 'noise.png'}\n" in capsys.readouterr().out
    rows = rows_of(tmp_path / "out/summary.csv")
    assert rows[0]["image"] == "noise.png" and [row["unfamiliar"] for row in rows] == ["1", "0", "0"]
    for row in rows:
        mask = np.asarray(Image.open(tmp_path / "out" / row["image"]))
        assert [float(row[f"area of {n}"]) for n in range(3)] == [(mask == n).sum() for n in range(3)]
        assert float(row["share of 1"]) == pytest.approx((mask == 1).mean(), rel=1e-5)
    assert float(rows[0]["confidence"]) < float(rows[1]["confidence"]) <= 1


def test_the_summary_has_the_values_statistics(task, images, tmp_path):
    cli("predict", task, images, "--out", tmp_path / "out")
    for row in rows_of(tmp_path / "out/summary.csv"):
        values = np.asarray(Image.open(tmp_path / "out" / row["image"]))
        figures = [float(row[name]) for name in ("mean", "deviation", "least", "most")]
        assert figures == pytest.approx([values.mean(), values.std(), values.min(), values.max()], rel=1e-5)
    assert "only classes and objects" in refusal("predict", task, images, "--out", tmp_path / "out", "--polygons")


def test_tables_cover_earlier_calls_and_nothing_that_a_user_wrote_is_lost(shapes_task, images, tmp_path, capsys):
    out = tmp_path / "out"
    first, second = sorted(images.rglob("*.png"))
    for image in (first, second, first):
        cli("predict", shapes_task, image, "--out", out, "--polygons")
    assert sorted(row["image"] for row in rows_of(out / "summary.csv")) == ["5.png", "6.png"]
    assert not (out / "earlier").exists()
    (out / "6.png").unlink()
    cli("predict", shapes_task, first, "--out", out)
    assert len(rows_of(out / "summary.csv")) == 1 and (out / "polygons/5.json").exists()

    for number in (1, 2):
        for name in ("summary.csv", "polygons/5.json"):
            (out / name).write_text(f"mine {number}")
        cli("predict", shapes_task, first, "--out", out, "--polygons")
    kept = "earlier/summary-1.csv", "earlier/summary-2.csv", "polygons/5.json"
    assert [(out / name).read_text() for name in kept] == ["mine 1", "mine 2", "mine 2"]
    assert "kept and not written anew" in capsys.readouterr().out and rows_of(out / "summary.csv")


@pytest.mark.parametrize("seed", range(4))
def test_polygons_drawn_again_are_the_mask_with_its_holes(seed, tmp_path):
    noise = np.random.default_rng(seed).normal(size=(4, 120, 160))
    mask = gaussian_filter(noise, (0, 3 + 2 * seed, 3 + 2 * seed)).argmax(0)
    if seed % 2:  # rings within rings, which are wide or thin
        mask = np.digitize(gaussian_filter(noise[0], 6), [-0.05, -0.01, 0.04] if seed == 1 else [-0.006, 0.006]) % 2
    ids = np.array([0, 2, 10, 128])
    encoding = ClassEncoding(ids[:, None].tolist(), [1.0] * 4)
    file = tmp_path / "a.json"
    file.write_text(json.dumps(labelme(areas_of(encoding, mask, None, None), tmp_path / "a.png", file)))
    drawn = read_drawings([file], tmp_path).drawings[0].draw().pixels[..., 0]
    for number, own in enumerate(ids[: mask.max() + 1]):
        assert ((drawn == own) & (mask == number)).sum() > 0.97 * ((drawn == own) | (mask == number)).sum()


def test_a_map_gets_geojson_that_lies_on_its_pixels(shapes_task, tmp_path):
    image = scene(5)[0]
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 500_000, 0, -2, 5_000_000)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 95, 70, 3, dtype="uint8", **place) as file:
        file.write(image.transpose(2, 0, 1))
    cli("predict", shapes_task, tmp_path / "a.tif", "--out", tmp_path / "out", "--polygons")
    mask = open_raster(tmp_path / "out/a.tif").array
    (drawing,) = read_drawings([tmp_path / "out/polygons/a.geojson"], tmp_path).drawings
    assert np.array_equal(drawing.on(open_raster(tmp_path / "a.tif")).draw().pixels, mask)
    (row,) = rows_of(tmp_path / "out/summary.csv")
    assert row["unit"] == "m" and float(row["area of 1"]) == pytest.approx(4 * (mask == 1).sum(), rel=0.01)


def test_a_cutout_has_the_images_colours_and_a_soft_edge(shapes_task, images, tmp_path):
    cli("predict", shapes_task, images, "--out", tmp_path / "out", "--cutout")
    image, ids = scene(5)
    cutout = np.asarray(Image.open(tmp_path / "out/cutouts/day 1/5.png"))
    alpha = cutout[..., 3]
    assert np.array_equal(cutout[alpha > 0, :3], image[alpha > 0]) and not cutout[alpha == 0].any()
    assert ((alpha > 127) == (ids > 0)).mean() > 0.97 and len(np.unique(alpha)) > 10

    path = tmp_path / "out/cutouts/day 1/5.png"
    text = PngInfo()
    text.add_text("Software", Image.open(path).info["Software"])
    Image.fromarray(cutout[::-1]).save(path, pnginfo=text)
    assert "was changed after" in refusal("predict", shapes_task, images, "--out", tmp_path / "out", "--cutout")


def test_mercators_areas_are_those_on_the_ground():
    berlin = Place(rasterio.CRS.from_epsg(3857), rasterio.Affine(1, 0, 1_492_000, 0, -1, 6_894_700))
    ruler = Ruler.of(Raster("a", np.zeros((4, 4, 1)), place=berlin, pixel_size=(1, 1)))
    assert ruler.area(100) == pytest.approx(100 * np.cos(np.radians(52.52)) ** 2, rel=0.01)
