import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from helpers import cli, refusal
from PIL import Image

from unidense_pl.data.members import resize_member
from unidense_pl.data.shards import Shards, Split
from unidense_pl.data.taskonomy.files import KINDS
from unidense_pl.data.taskonomy.raw_view import RawView, Source
from unidense_pl.errors import UserError
from unidense_pl.tasks.taskonomy import TASKONOMY

OPTIONS = ["--size", 64, "--shard-views", 17]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def resized(pixels, file, size):
    return resize_member(pixels, TASKONOMY.resampling_of(file), size)


def files_of(raw):
    return [(path, path.parts[-4], path.parent.name) for path in sorted(raw.glob("*/taskonomy/*/*.png"))]


@pytest.mark.parametrize("layout", ["{b}/{k}/{f}", "{k}/{b}/{k}/{f}", "{k}/{b}_{f}", "tars"])
def test_every_layout_gives_the_same_shards(layout, raw, shards, tmp_path):
    moved = tmp_path / "a download #1?"
    moved.mkdir()
    for path, kind, building in files_of(raw):
        if layout == "tars":
            with tarfile.open(moved / f"{building}_{kind}.tar", "a") as archive:
                archive.add(path, f"{kind}/{path.name}")
        else:
            target = moved / layout.format(b=building, k=kind, f=path.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    cli("prepare", moved, "--out", tmp_path / "out #?", *OPTIONS, "--workers", 1)
    assert contents(tmp_path / "out #?") == contents(shards)
    assert Split(Shards(str(tmp_path / "out #?")), "val").read(0, ["rgb"], 64)["rgb"].shape == (64, 64, 3)


def test_shards_keep_every_bit_and_index_the_classes(raw, shards):
    train = Split(Shards(str(shards)), "train")
    assert list(map(len, train.shard_rows)) == [17, 17, 6]
    assert len({train.key(row).split("_")[0] for row in range(17)}) > 9  # buildings are mixed
    with_chair = []
    for row in train.rows():
        building, name = train.key(row).split("_", 1)
        stored = train.read(row, KINDS, 64)
        for kind in KINDS:
            (path,) = raw.glob(f"{kind}/taskonomy/{building}/{name}_domain_*.png")
            original = np.asarray(Image.open(path))
            assert np.array_equal(stored[kind], original[..., 0] if kind == "reshading" else original)
        with_chair += [row] * bool((stored["segment_semantic"] == 3).any())
    assert train.rows(class_bit=3).tolist() == with_chair


def test_webdataset_and_pillow_read_the_shards(shards):
    samples = list(webdataset.WebDataset(str(shards / "val-00000.tar"), shardshuffle=False))
    val = Split(Shards(str(shards)), "val")
    assert [sample["__key__"] for sample in samples] == [val.key(row) for row in val.rows()]
    for kind, pixels in val.read(0, KINDS, 64).items():
        assert np.array_equal(Image.open(io.BytesIO(samples[0][f"{kind}.tif"])), pixels)


def test_resizing_keeps_holes_out_of_depths_and_classes_whole():
    rng = np.random.default_rng(0)
    depth = np.where(rng.random((16, 16)).repeat(5, 0).repeat(5, 1) < 0.3, 65535, 1234).astype(np.uint16)
    assert set(np.unique(resized(depth, "depth_zbuffer", 33))) == {1234, 65535}
    assert set(np.unique(resized(np.where(depth > 2000, 17, 3).astype(np.uint8), "segment_semantic", 33))) == {
        3,
        17,
    }
    ramp = np.tile(np.arange(0, 64000, 1000, dtype=np.uint16), (64, 1))
    assert resized(ramp, "keypoints3d", 32)[0, 1:4].tolist() == [2500, 4500, 6500]


def test_bad_views_are_skipped_and_listed_and_missing_buildings_reported(raw, tmp_path, capsys):
    real = tmp_path / "raw"
    for path, kind, building in files_of(raw):
        if building in ("allensville", "beechwood", "benevolence"):
            (real / building / kind).mkdir(parents=True, exist_ok=True)
            Image.open(path).save(real / building / kind / path.name)  # drops the mark of rendering
    cut = real / "allensville/rgb/point_0_view_0_domain_rgb.png"
    cut.write_bytes(cut.read_bytes()[:500])
    (real / "allensville/normal/point_0_view_1_domain_normal.png").unlink()
    Image.new("L", (64, 64)).save(real / "beechwood/depth_zbuffer/point_0_view_0_domain_depth_zbuffer.png")
    cli("prepare", real, "--out", tmp_path / "out", *OPTIONS)

    manifest, listed = (
        json.loads((tmp_path / "out/manifest.json").read_text()),
        (tmp_path / "out/skipped.txt").read_text(),
    )
    assert manifest["splits"]["train"]["buildings"] == {"beechwood": 1, "benevolence": 2}
    assert (manifest["skipped"], manifest["rendered"]) == (3, False)
    assert str(cut) in listed and "allensville_point_0_view_1: no file for normal" in listed and "not I;16" in listed
    assert "Missing buildings: allensville coffeen" in capsys.readouterr().out


@pytest.mark.parametrize(("damage", "message"), [("cut", "truncated"), ("gone", "missing"), ("flipped", "damaged")])
def test_a_damaged_shard_is_named_and_a_rerun_rebuilds_only_it(damage, message, raw, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    path, intact = copy / "train-00001.tar", (copy / "train-00000.tar").stat().st_ino
    content = bytearray(path.read_bytes())
    content[2000] ^= 1
    path.write_bytes(content if damage == "flipped" else path.read_bytes()[:10240])
    if damage == "gone":
        path.unlink()
    with pytest.raises(UserError, match=f"train-00001.tar is {message}"):
        Split(Shards(str(copy)), "train").read(17, ["rgb"], 64)

    cli("prepare", raw, "--out", copy, *OPTIONS)
    assert contents(copy) == contents(shards) and (copy / "train-00000.tar").stat().st_ino == intact


def test_prepare_replaces_nothing_of_another_origin(raw, shards, tmp_path):
    assert "other files or settings" in refusal("prepare", raw, "--out", shards, "--size", 32)
    assert "holds other files" in refusal("prepare", raw, "--out", raw)
    assert "no views" in refusal("prepare", tmp_path, "--out", tmp_path / "out")


def test_a_folder_above_the_download_is_not_taken_for_a_building(raw, tmp_path):
    download = tmp_path / "leonardo/download"
    for path, kind, building in files_of(raw):
        if building in ("allensville", "beechwood"):
            folder = download / kind / "taskonomy" / building.replace("beechwood", "elsewhere")
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
    cli("prepare", download, "--out", tmp_path / "out", *OPTIONS)
    manifest = Shards(str(tmp_path / "out")).manifest
    assert (manifest["splits"]["train"]["buildings"], manifest["files_of_other_buildings"]) == ({"allensville": 2}, 20)


def test_a_file_that_cannot_be_read_for_now_is_not_skipped_as_corrupt(tmp_path):
    view = RawView("onaga_point_0_view_0", dict.fromkeys(KINDS, Source(str(tmp_path / "unmounted.png"), 0, 9)))
    with pytest.raises(UserError, match="rerun to resume"):
        view.load(64)
