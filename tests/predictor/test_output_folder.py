"""`predict`'s folder holds one task's results, and nobody's corrections are lost."""

import resource
import shutil

import numpy as np
import pytest
import rasterio
from helpers import cli, refusal
from maps import write_map
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scenes import scene

from unidense_pl.predictor.ledger import NAME as LEDGER


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "ab":
        Image.fromarray(scene(7)[0]).save(tmp_path / f"images/{name}.png")
    return tmp_path / "images"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def resave(path, software=None):
    """With a corner painted over, as an editor that keeps a file's text does it."""
    image = Image.open(path)
    text = PngInfo()
    text.add_text("Software", software or image.info["Software"])
    image.paste(100, (0, 60, 9, 69))
    image.save(path, pnginfo=text)
    return path.read_bytes()


def test_a_corrected_mask_is_kept_and_the_others_are_predicted(classes_task, task, images, tmp_path):
    write_map(images / "c.tif", scene(7)[0])
    out = tmp_path / "out"
    cli("predict", classes_task, images, "--out", out)
    with rasterio.open(out / "c.tif", "r+") as dataset:
        dataset.write(np.full((1, 2, 2), 7, np.uint8), window=((0, 2), (0, 2)))
    corrected = resave(out / "a.png"), (out / "c.tif").read_bytes()
    message = refusal("predict", task, images, "--out", out)
    assert "a.png was changed" in message and "c.tif was changed" in message
    assert corrected == ((out / "a.png").read_bytes(), (out / "c.tif").read_bytes())
    assert np.asarray(Image.open(out / "b.png")).dtype == np.uint16


def test_a_mask_without_a_checksum_is_moved_aside(classes_task, images, tmp_path):
    cli("predict", classes_task, images, "--out", tmp_path / "out")
    earlier = resave(tmp_path / "out/a.png", "unidense-pl predict")
    cli("predict", classes_task, images, "--out", tmp_path / "out")
    assert (tmp_path / "out/earlier/a.png").read_bytes() == earlier != (tmp_path / "out/a.png").read_bytes()


def test_nothing_of_another_task_stays(classes_task, task, images, tmp_path):
    out = tmp_path / "out"
    cli("predict", classes_task, images, "--out", out, "--probabilities")
    cli("predict", classes_task, images / "a.png", "--out", out)
    assert "probabilities/a.tif" in files(out)
    assert "another task's predictions" in refusal("predict", task, images / "a.png", "--out", out)
    (images / "b.png").write_bytes(b"")
    assert "cannot read" in refusal("predict", task, images, "--out", out)
    assert files(out) == [LEDGER, "a.png", "previews/a.png", "summary.csv"]


def test_earlier_output_is_no_input_and_other_files_are_named(classes_task, images, tmp_path, capsys):
    cli("predict", classes_task, images, "--out", images / "first", "--probabilities")
    (images / "scan.dcm").touch()
    long = "x" * 251
    shutil.copy(images / "a.png", images / f"{long}.png")
    cli("predict", classes_task, images, "--out", tmp_path / "out")
    at_top = [name for name in files(tmp_path / "out") if "/" not in name]
    assert at_top == [LEDGER, "a.png", "b.png", "summary.csv", f"{long}.png"]
    said = capsys.readouterr().out
    assert "scan.dcm" in said and "6 files that predict wrote" in said
    cli("predict", classes_task, images / "first", "--out", tmp_path / "chained")
    assert files(tmp_path / "chained") == [LEDGER, "a.png", "b.png", "previews/a.png", "previews/b.png", "summary.csv"]


def test_a_geotiff_that_does_not_fit_the_disk_is_not_kept(classes_task, tmp_path):
    source = write_map(tmp_path / "a.tif", scene(7)[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        message = refusal("predict", classes_task, source, "--out", tmp_path / "out", "--probabilities")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and not files(tmp_path / "out")
