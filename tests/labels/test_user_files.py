"""Images and labels as people save them mean the same as clean ones."""

import re

import numpy as np
import pytest
import tifffile
import torch
from maps import write_map
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from unidense_pl.errors import UserError
from unidense_pl.labels.inference import parse_ignore
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.labels.survey import read_support

SIZE = 60, 80
COLOURS = np.array([[0, 0, 0], [200, 30, 30], [20, 90, 250]], np.uint8)
PHOTO = np.asarray(Image.effect_mandelbrot(SIZE[::-1], (-2, -1, 1, 1), 20))
DEPTH = (1000 + 40 * np.add.outer(np.arange(60), np.arange(80))).astype(np.uint16)


def mask(scale=1):
    image = Image.new("L", (80 * scale, 60 * scale))
    ImageDraw.Draw(image).ellipse([n * scale for n in (5, 5, 40, 45)], 1)
    ImageDraw.Draw(image).rectangle([n * scale for n in (50, 20, 70, 50)], 2)
    return np.asarray(image)


def paletted(ids, colours=COLOURS):
    image = Image.fromarray(ids)
    image.putpalette(colours.ravel().tolist())
    return image


def read(labels, kind=None, ignore=None, images=None):
    return read_support(Pairs(images or [PHOTO] * len(labels), labels), kind, parse_ignore(ignore))


def numbers(support, index=0):
    """A label's first channel, as it is learned."""
    return support.label(index, SIZE)[0, 0].numpy()


def saved(tmp_path, picture, name="a.png", **options):
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(tmp_path / name, **options)
    return tmp_path / name


def deep_colour(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    return tmp_path / "a.tif"


@pytest.mark.parametrize(
    ("picture", "codes"),
    [
        (mask(), [[0], [1], [2]]),
        (mask() * 100 + 7, [[7], [107], [207]]),
        (mask().astype(np.uint16) * 1000, [[0], [1000], [2000]]),
        (mask()[..., None].repeat(3, 2), [[0], [1], [2]]),
        (mask().repeat(2, 0).repeat(2, 1), [[0], [1], [2]]),
        (paletted(mask()), [[0], [1], [2]]),
        (COLOURS[[0, 2, 1]][mask()], COLOURS[[0, 2, 1]].tolist()),
    ],
    ids=["ids", "gaps", "16-bit", "equal channels", "larger", "palette", "colours"],
)
def test_masks_become_class_numbers_and_come_back_in_their_own_codes(picture, codes, tmp_path):
    support = read([saved(tmp_path, picture)])
    assert np.array_equal(numbers(support), mask())
    assert support.encoding.table.tolist() == codes


@pytest.mark.parametrize("form", ["0/1", "0/255", "1-bit", "alpha", "smooth", "jpeg", "strays"])
def test_binary_masks_have_two_classes_however_they_were_saved(form, tmp_path):
    clean = (mask() > 0).astype(np.uint8) * 255
    strays = clean.copy()
    strays[0, ::9] = np.arange(9) + 3
    strays[25, 10:30:5] = 254, 250, 200, 254
    picture = {
        "0/1": clean // 255,
        "1-bit": Image.fromarray(clean).convert("1"),
        "alpha": np.dstack([np.zeros((*SIZE, 3), np.uint8), clean]),
        "smooth": Image.fromarray((mask(4) > 0).astype(np.uint8) * 255).resize(SIZE[::-1], Image.Resampling.LANCZOS),
        "strays": strays,
    }.get(form, clean)
    support = read([saved(tmp_path, picture, "a.jpg" if form == "jpeg" else "a.png")], "classes")
    assert support.encoding.codes == [[0], [1 if form == "0/1" else 255]]
    assert (numbers(support) == clean / 255).mean() >= (0.97 if form == "smooth" else 1)


def test_stray_ids_and_an_empty_mask_add_no_class():
    strays = mask().copy()
    strays[0, 0], strays[30, 60] = 9, 3
    support = read([strays, mask() * 0])
    assert support.encoding.codes == [[0], [1], [2]]
    assert not numbers(support, 1).any()
    assert read([COLOURS[mask()], mask() * 0]).encoding.codes == COLOURS[[0, 2, 1]].tolist()


@pytest.mark.parametrize("form", ["16-bit", "int64", "palette"])
def test_a_stray_pixel_is_no_class_in_any_form(form):
    strays = mask().copy()
    strays[30, 60] = 3
    label = {"16-bit": strays.astype(np.uint16), "int64": strays.astype(int)}.get(form)
    assert read([paletted(strays, np.vstack([COLOURS, [9, 200, 9]])) if label is None else label]).encoding.codes == [
        [0],
        [1],
        [2],
    ]


@pytest.mark.parametrize(
    "form", ["dark grey", "straight edges", "palette", "webp", "jpeg", "jpeg as png", "faint paint"]
)
def test_soft_edges_and_compression_add_no_class(form, tmp_path):
    ids, colours = mask(4), Image.fromarray(COLOURS[mask(4)])
    box = np.pad(np.full((101, 141), 255, np.uint8), ((69, 70), (89, 90)))
    label = {
        "dark grey": lambda: Image.fromarray(ids * 38).reduce(4),
        "straight edges": lambda: Image.fromarray(box).reduce(2),
        "palette": lambda: colours.reduce(4).quantize(),
        "webp": lambda: saved(tmp_path, colours, "a.webp"),
        "jpeg": lambda: saved(tmp_path, np.tile(COLOURS[mask()[::2, ::2]], (8, 8, 1)), "a.jpg"),
        "jpeg as png": lambda: saved(tmp_path, Image.open(saved(tmp_path, colours, "a.jpg"))),
        "faint paint": lambda: Image.fromarray(np.dstack([COLOURS[ids], np.array([0, 100, 255], np.uint8)[ids]])),
    }[form]()
    support = read([label], "classes")
    assert len(support.encoding.codes) == (2 if form == "straight edges" else 3)
    if form not in ("straight edges", "jpeg"):
        assert len(set(numbers(support)[[55, 25, 35], [45, 20, 60]])) == 3
        assert sorted(support.encoding.shares) == pytest.approx(sorted(np.bincount(ids.ravel()) / ids.size), abs=0.04)


def test_a_drawn_outline_and_single_clicks_are_classes():
    outlined = np.pad(np.pad(np.full((20, 40), 255, np.uint8), 1, constant_values=128), 19)
    assert read([outlined]).encoding.codes == [[0], [128], [255]]
    dotted = COLOURS[mask() // 2]
    dotted[52::4, ::4] = 0, 255, 0
    assert [0, 255, 0] in read([dotted]).encoding.codes

    clicks = np.full((1200, 1600), 255, np.uint8)
    clicks[3::200, 7::200], clicks[103::200, 7::200] = 0, 1
    learned = numbers(read([clicks], ignore=255))
    assert (learned == 0).sum() == (learned == 1).sum() == 48


def test_an_index_can_be_ignored_when_palette_files_mix_with_others(tmp_path):
    for other in (COLOURS[mask()], mask() * 0):
        support = read([paletted(mask()), other], ignore=2)
        assert len(support.encoding.codes) == 2 and np.array_equal(np.isnan(numbers(support)), mask() == 2)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(1, "float64"), (1, "int16"), (2, "float32"), (3, "float16"), (5, "uint8")]
)
@pytest.mark.parametrize("planar", [False, True])
def test_tiffs_of_any_type_and_channel_count(channels, dtype, planar, tmp_path):
    values = np.random.default_rng(0).uniform(1, 99, (*SIZE, channels)).astype(dtype)
    layout = {"planarconfig": "separate" if planar else "contig"} if channels > 1 else {}
    stored = np.moveaxis(values, 2, 0) if planar else values
    tifffile.imwrite(tmp_path / "a.tif", stored.squeeze(), photometric="minisblack", **layout)
    assert np.array_equal(read([tmp_path / "a.tif"], "values").stored(0), values)


def test_a_second_marker_is_found_and_zeros_are_never_data_in_silence():
    label = np.choose(mask(), [DEPTH, 0, 65535]).astype(np.uint16)
    with pytest.raises(UserError, match="--ignore=0,65535 "):
        read([label], "values", 0)
    assert np.array_equal(np.isnan(numbers(read([label], "values", "0,none"))), mask() == 1)
    assert "are 0 and count as data" in read([np.where(mask() == 1, 0, DEPTH // 40 - 24)], "values").describe()


def test_a_tiny_class_in_a_large_mask_is_found():
    large = mask(30).copy()
    large[1001:1006, 37:42] = 7
    assert read([large]).encoding.codes == [[0], [1], [2], [7]]


@pytest.mark.parametrize("colour", [(255,), (200, 30, 30)])
@pytest.mark.parametrize("smooth", [False, True])
def test_thin_lines_are_a_class(colour, smooth):
    line = Image.new("L", (320, 240))
    ImageDraw.Draw(line).line([(9, 9), (300, 40), (20, 90), (310, 230)], 255, 8 if smooth else 5)
    line = np.asarray(line.resize(SIZE[::-1], Image.Resampling.BOX if smooth else Image.Resampling.NEAREST))
    support = read([(line[..., None] / 255 * colour).round().astype(np.uint8)], "classes")
    assert support.encoding.codes == [[0] * len(colour), list(colour)]


def test_palette_and_rgb_files_mix_and_colours_can_be_ignored(tmp_path):
    labels = [saved(tmp_path, paletted(2 - mask(), COLOURS[::-1]), "a.png"), saved(tmp_path, COLOURS[mask()], "b.png")]
    for files in (labels, labels[:1]):
        support = read(files, ignore="#C81E1E")
        assert len(support.encoding.codes) == 2
        assert all(np.array_equal(np.isnan(numbers(support, n)), mask() == 1) for n in range(len(files)))
    assert np.array_equal(numbers(read(labels), 0), numbers(read(labels), 1))


@pytest.mark.parametrize("form", ["png", "tif", "npy", "deep colour"])
def test_values_keep_their_precision_and_holes(form, tmp_path):
    holed = np.where(mask() == 1, 0, DEPTH)
    if form == "npy":
        np.save(path := tmp_path / "a.npy", np.where(holed, DEPTH, np.nan))
    elif form == "deep colour":
        path = deep_colour(tmp_path, np.dstack([holed] * 3))
    else:
        path = saved(tmp_path, holed.astype(np.float32) if form == "tif" else holed, f"a.{form}")
    support = read([path], "values", "0")
    labels = support.label(0, SIZE)[0].permute(1, 2, 0)
    assert np.array_equal(labels[..., 0].isnan(), mask() == 1)
    assert np.allclose(support.encoding.units(labels).numpy()[..., 0][holed > 0], DEPTH[holed > 0])


def test_8_bit_values_and_several_channels_come_back_as_they_were(tmp_path):
    several = np.dstack([DEPTH * -0.5, PHOTO, mask(), DEPTH + 0.25]).astype(np.float32)
    np.save(tmp_path / "a.npy", several)
    for path, values in ((tmp_path / "a.npy", several), (saved(tmp_path, PHOTO), PHOTO[..., None])):
        support = read([path], "values", "none")
        assert np.allclose(support.encoding.units(support.label(0, SIZE)[0].permute(1, 2, 0)), values, atol=1e-3)
        assert support.encoding.flippable == (values.shape[2] == 1)


@pytest.mark.parametrize("form", ["8-bit", "16-bit", "signed floats", "floats from 0 to 1"])
def test_normals_are_recognised_in_any_scale_with_their_holes(form):
    vectors = np.random.default_rng(0).normal(size=(*SIZE, 3))
    vectors = vectors / np.linalg.norm(vectors, axis=2, keepdims=True) * (mask() != 1)[..., None]
    stored = {
        "8-bit": (127.5 * (vectors + 1)).round().astype(np.uint8),
        "16-bit": (32767.5 * (vectors + 1)).round().astype(np.uint16),
        "signed floats": vectors,
    }.get(form, (vectors + 1) / 2)
    support = read([stored])
    assert support.encoding.kind == "normals" and not support.encoding.flippable
    expected = np.where((mask() == 1)[..., None], np.nan, (vectors + 1) / 2)
    np.testing.assert_allclose(support.label(0, SIZE)[0].permute(1, 2, 0), expected, atol=0.003)


@pytest.mark.parametrize(
    ("label", "marker"),
    [
        (np.where(mask() == 1, 0, DEPTH), 0),
        (np.where(mask() == 1, 65535, DEPTH), 65535),
        (np.where(PHOTO > 99, 255, mask()), 255),
        (np.where(PHOTO > 99, 255, mask() + 110 * (DEPTH > 3500)), 255),
        (np.where(PHOTO > 99, -1, mask().astype(int)), -1),
    ],
)
def test_a_hole_marker_is_never_learned_in_silence(label, marker):
    kind = "classes" if marker in (-1, 255) else "values"
    with pytest.raises(UserError, match=f"--ignore={marker} "):
        read([label], kind)
    assert np.array_equal(np.isnan(numbers(read([label], kind, str(marker)))), label == marker)
    assert not np.isnan(numbers(read([label], kind, "none"))).any()


@pytest.mark.parametrize("form", ["grey", "jpeg", "bmp", "webp", "rgba", "cmyk", "16-bit", "deep", "12-bit", "rotated"])
def test_images_read_alike(form, tmp_path):
    photo = np.where(mask() == 2, 255, PHOTO).astype(np.uint8)
    image, exif = Image.fromarray(photo), Image.Exif()
    exif[0x0112] = 6
    path = {
        "grey": lambda: saved(tmp_path, image),
        "jpeg": lambda: saved(tmp_path, image, "a.jpg", quality=100),
        "webp": lambda: saved(tmp_path, image, "a.webp", lossless=True),
        "deep": lambda: deep_colour(tmp_path, np.dstack([photo.astype(np.uint16) * 257] * 3)),
        "bmp": lambda: saved(tmp_path, image.convert("RGB"), "a.bmp"),
        "rgba": lambda: saved(tmp_path, image.convert("RGBA")),
        "cmyk": lambda: saved(tmp_path, image.convert("CMYK"), "a.tif"),
        "16-bit": lambda: saved(tmp_path, photo.astype(np.uint16) * 257),
        "12-bit": lambda: saved(tmp_path, photo.astype(np.uint16) * 16),
        "rotated": lambda: saved(tmp_path, image.rotate(90, expand=True), exif=exif),
    }[form]()
    expected = torch.from_numpy(photo / np.float32(255)).expand(1, 3, -1, -1)
    torch.testing.assert_close(
        read([mask()], images=[path]).image(0, SIZE), expected, atol=0.02 if form == "jpeg" else 0.005, rtol=0
    )


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        ([mask().T], None, "same shape"),
        ([mask() // 2, mask() // 2 * 255], None, "with 1 and .* with 255"),
        ([COLOURS[mask()]], "normals", "not unit vectors"),
        ([Image.fromarray(np.dstack([COLOURS[mask()], 255 * (mask() < 2).astype(np.uint8)]))], None, "would merge"),
        ([Image.fromarray(np.dstack([COLOURS[mask()] | 1, PHOTO]))], "values", "fourth channel"),
        ([DEPTH / 7], "classes", "whole numbers"),
        ([DEPTH + np.arange(80, dtype=np.uint16)], "classes", "--kind values"),
        ([(DEPTH // 40).astype(np.uint8)], None, "--kind classes or --kind values"),
        ([mask(), COLOURS[mask()]], None, "same way"),
        ([DEPTH * np.nan], None, "no pixel has a label"),
    ],
)
def test_unclear_labels_are_refused_with_the_fix(labels, kind, message):
    with pytest.raises(UserError, match=message):
        read(labels, kind)


def test_pairing_by_name(tmp_path):
    pairs = {
        "a.JPG": "a.png",
        "x/b.1.png": "x/b.1_mask.png",
        "y/b.1.png": "y/b.1.png",
        "é ü_image.bmp": "é ü_annotation.npy",
    }
    extra = ["images/.DS_Store", "masks/._a.png", "images/Thumbs.db", "images/alone.png"]
    for name in [*(f"images/{n}" for n in pairs), *(f"masks/{n}" for n in pairs.values()), *extra]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = find_pairs(tmp_path)
    assert found.images == [tmp_path / "images" / name for name in pairs]
    assert found.labels == [tmp_path / "masks" / name for name in pairs.values()]
    assert found.unpaired == [tmp_path / "images/alone.png"]
    (tmp_path / "images/a.png").touch()
    with pytest.raises(UserError, match=r"a\.JPG and .*a\.png"):
        find_pairs(tmp_path)


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("marker", [-9999.125, 1e20, -123456792.0, np.finfo(np.float32).min])
def test_the_advice_on_a_marker_works_when_pasted(marker, channels):
    label = np.dstack([np.where(mask() == 1, marker, DEPTH / (70 + n)) for n in range(channels)]).astype(np.float32)
    try:
        support = read([label], "values")
    except UserError as error:
        support = read([label], "values", re.search(r"--ignore=(\S+)", str(error))[1])
    assert np.array_equal(np.isnan(numbers(support)), mask() == 1) and support.describe()


def test_a_labels_own_nodata_is_unlabelled_unless_it_is_the_only_background(tmp_path):
    heights = write_map(tmp_path / "a.tif", np.where(mask() == 1, -32768, DEPTH.astype(np.int16)), nodata=-32768)
    assert np.array_equal(np.isnan(numbers(read([heights], "values"))), mask() == 1)
    cover = write_map(tmp_path / "b.tif", mask(), nodata=0)
    assert read([cover]).encoding.codes == [[1], [2]] and "--ignore=none" in read([cover]).describe()
    assert read([cover], ignore="none").encoding.codes == [[0], [1], [2]]
    assert read([write_map(tmp_path / "c.tif", mask() // 2, nodata=0)]).encoding.codes == [[0], [1]]
    with pytest.raises(UserError, match="same nodata"):
        read([cover, write_map(tmp_path / "d.tif", mask(), nodata=255)])


def test_soft_labels_are_told_from_masks_and_depth():
    rng = np.random.default_rng(0)
    disc = (mask(2) == 1).astype(float)
    outline = (gaussian_filter(disc, 1) > 0.2) & (gaussian_filter(disc, 1) < 0.8)
    spots = gaussian_filter(1.0 * (rng.random(disc.shape) < 5e-4), 3)
    soft = {
        "strengths": (outline * rng.integers(0, 6, disc.shape) * 51).astype(np.uint8),
        "heat map": (spots / spots.max()).astype(np.float32),
        "8-bit heat map": (255 * spots / spots.max()).astype(np.uint8),
        "matte": (255 * gaussian_filter(disc, 4)).round().astype(np.uint8),
    }
    assert {name: read([label]).encoding.kind for name, label in soft.items()} == dict.fromkeys(soft, "soft")
    lanes = np.zeros(SIZE, np.uint8)
    lanes[:, 10::15] = 50, 100, 150, 200, 250
    assert read([lanes]).encoding.kind == "classes"
    assert read([np.where(mask() == 2, 900, DEPTH / 1000)], ignore="none").encoding.kind == "values"
