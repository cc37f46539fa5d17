"""Larger scenes, maps, further bands, soft labels and directions, through `adapt` and `predict`."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import cli, refusal
from maps import write_map
from PIL import Image
from scenes import scene
from scipy.ndimage import gaussian_filter

import unidense_pl
from unidense_pl.labels.rasters import raster
from unidense_pl.predictor.scale import Scale, choose_view


def tile(seed):
    image, ids = scene(seed)
    return image[:, :90], ids[:, :90]


def mosaic(side, first=20):
    tiles = [[tile(first + side * row + column) for column in range(side)] for row in range(side)]
    return [np.vstack([np.hstack([pair[part] for pair in row]) for row in tiles]) for part in (0, 1)]


@pytest.fixture(scope="module")
def map_task(tmp_path_factory, tiny_vit):
    folder = tmp_path_factory.mktemp("maps")
    for seed in range(3):
        for part, pixels in zip(("images", "labels"), tile(seed), strict=True):
            write_map(folder / part / f"{seed}.tif", pixels)
    cli("adapt", folder, "--out", folder / "task", "--backbone", tiny_vit, "--size", 112)
    return folder / "task"


def test_a_scene_is_tiled_and_a_sharper_photograph_is_resized_by_how_they_look(capsys):
    images, labels = zip(*map(tile, range(3)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, size=112, report=None)
    image, ids = mosaic(3)
    assert (predictor.predict(image) == ids).mean() > 0.97
    assert "tiles of 90 x 70" in capsys.readouterr().out
    assert np.array_equal(predictor.predict(image, scale=1), predictor.predict(image))
    image, ids = (pixels.repeat(3, 0).repeat(3, 1) for pixels in tile(7))
    assert np.array_equal(predictor.predict(image), predictor.predict(image, scale="fit"))
    assert "resized" in capsys.readouterr().out


@pytest.mark.parametrize("zoom", [1, 2])
def test_a_map_keeps_its_place_and_holes_and_its_pixel_size_sets_the_scale(zoom, map_task, tmp_path, capsys):
    image, ids = (pixels.repeat(zoom, 0).repeat(zoom, 1) for pixels in mosaic(3))
    image[:100, :150] = 0
    source = write_map(tmp_path / "images/a.tif", image, pixel=0.5 / zoom, nodata=0)
    cli("predict", map_task, source, "--out", tmp_path / "out", "--probabilities")
    assert f"tiles of {90 * zoom} x {70 * zoom}" in capsys.readouterr().out
    for name in ("a.tif", "probabilities/a.tif"):
        with rasterio.open(source) as given, rasterio.open(tmp_path / "out" / name) as result:
            assert (result.crs, result.transform, result.shape) == (given.crs, given.transform, given.shape)
            assert np.array_equal(result.dataset_mask(), given.dataset_mask())
            planes = result.read(masked=True)
        assert ((planes[0] if name == "a.tif" else planes.argmax(0)) == ids)[100:].mean() > 0.97
    predicted = tifffile.imread(tmp_path / "out/a.tif")
    predictor = unidense_pl.load(map_task)
    assert np.array_equal(predictor.predict(source, report=None), predicted)
    scores = predictor.evaluate(images=[source], labels=[ids], report=None)
    assert scores.overall["pixel accuracy"] == pytest.approx((predicted == ids)[image.any(2)].mean())


@pytest.mark.parametrize("size", [(40, 50), (30, 270), (1, 1)])
def test_a_part_of_a_view_keeps_its_scale(size, classes_task, map_task, tmp_path):
    image, ids = (pixels[10 : 10 + size[0], : size[1]] for pixels in mosaic(3))
    assert (unidense_pl.load(map_task).predict(write_map(tmp_path / "a.tif", image)) == ids).mean() > 0.95
    assert (unidense_pl.load(classes_task).predict(image, scale=1) == 50 * ids).mean() > 0.9


def test_a_world_file_places_a_png_and_an_absurd_pixel_size_is_refused(map_task, tmp_path):
    Image.fromarray(tile(7)[0]).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    cli("predict", map_task, tmp_path / "a.png", "--out", tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as result:
        assert result.bounds == (100, 60, 280, 200)
    coarse = write_map(tmp_path / "b.tif", tile(7)[0], pixel=30)
    assert "60 times the size" in refusal("predict", map_task, coarse, "--out", tmp_path / "out")
    cli("predict", map_task, coarse, "--out", tmp_path / "out", "--scale", "fit")
    assert "--scale takes" in refusal("predict", map_task, coarse, "--out", tmp_path / "out", "--scale", 0)


def test_a_scene_that_is_read_in_windows_gives_what_it_does_whole(map_task, tiny_vit, tmp_path, monkeypatch):
    image, ids = mosaic(4)
    source = write_map(tmp_path / "images/a.tif", image, tiled=True, blockxsize=64, blockysize=64)
    write_map(tmp_path / "labels/a.tif", ids)
    whole = unidense_pl.load(map_task).predict(source, report=None)
    monkeypatch.setattr(raster, "MAX_PIXELS", 50_000)
    monkeypatch.setattr("unidense_pl.labels.survey.PIECE_SIDE", 200)
    cli("predict", map_task, source, "--out", tmp_path / "out")
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.tif"), whole)
    predictor = unidense_pl.adapt(tmp_path, backbone=tiny_vit, size=112, tile=90, report=None)
    assert predictor.evaluate(tmp_path, report=None).overall["mean IoU"] > 0.9


@pytest.mark.slow
def test_a_large_labelled_scene_is_learned_in_tiles_that_show_its_rare_class(tiny_vit):
    def roads(seed, side):
        rng = np.random.default_rng(seed)
        ids = np.zeros((side, side), np.uint8)
        ids[rng.integers(0, side, side // 60)[:, None].clip(max=side - 3) + np.arange(3)] = 1
        ids[side // 3 : side // 3 + 30, 100:130] = 2
        return np.array([[90, 90, 90], [200, 200, 200], [200, 40, 40]], np.uint8)[ids], ids

    said = []
    image, ids = roads(0, 2000)
    predictor = unidense_pl.adapt(images=[image], labels=[ids], backbone=tiny_vit, size=112, report=said.append)
    assert "tiles of 896 x 896" in said[-1]
    image, ids = roads(1, 1500)
    assert predictor.evaluate(images=[image], labels=[ids], report=None).overall["mean IoU"] > 0.8


@pytest.mark.parametrize(("count", "telling"), [(2, 1), (4, 3), (32, 20)])
def test_an_object_that_only_one_band_shows_is_learned(count, telling, tiny_vit):
    def bands(seed):
        ids = tile(seed)[1] > 0
        pixels = np.random.default_rng(seed).normal(3000, 200, (*ids.shape, count))
        pixels[..., telling] += 900 * ids
        return pixels.astype(np.float32), ids

    images, labels = zip(*map(bands, range(3)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, size=112, report=None)
    assert (predictor.predict(bands(7)[0]) == bands(7)[1]).mean() > 0.97


def test_soft_outlines_come_back_sharp_and_at_their_strength(tiny_vit):
    def outlined(seed):
        image, ids = tile(seed)
        edges = np.hypot(*np.gradient(gaussian_filter(np.choose(ids, [0, 1, 0.4]), 0.7)))
        return image, (500 * edges).clip(max=255).astype(np.uint8)

    images, labels = zip(*map(outlined, range(3)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, backbone=tiny_vit, size=112, report=None)
    image, truth = outlined(7)
    assert np.square(predictor.predict(image) - truth.astype(float)).mean() < 0.1 * truth.var()


@pytest.mark.parametrize("directed", [True, False])
def test_the_support_says_whether_a_mirror_is_right(directed):
    def waves(seed):
        height = gaussian_filter(np.random.default_rng(seed).normal(size=(96, 96)), 8)
        height = (height / height.std()).astype(np.float32)
        return (128 + 40 * height).clip(0, 255).astype(np.uint8), np.gradient(height, axis=int(directed))

    images, labels = zip(*map(waves, range(4)), strict=True)
    predictor = unidense_pl.adapt(images=images, labels=labels, size=224, report=None)
    assert any(look.flipped for look in predictor.viewer.plan.looks) != directed
    image, truth = waves(9)
    assert abs(predictor.predict(image) - truth).mean() < 0.7 * abs(truth).mean()


def test_a_small_image_is_resized_if_the_support_images_were_whatever_their_size():
    scale = Scale(image=(350, 320), view=(350, 320), shorter=(220, 375), longer=(270, 600))
    small = raster.Raster("small", np.zeros((280, 110, 1), np.uint8))
    prefers_a_crop = {(350, 320): 1, (280, 110): 0}.get
    assert choose_view(scale, small, None, prefers_a_crop)[0] == (280, 110)
    uniform = replace(scale, shorter=(320, 320), longer=(350, 350))
    assert choose_view(uniform, small, None, prefers_a_crop)[0] == (350, 320)
