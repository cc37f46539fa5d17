"""However the same pixels are stored, they read as the same array."""

import json

import imagecodecs
import numpy as np
import OpenEXR
import pillow_heif
import pytest
import rasterio
import rasterio.shutil
import tifffile
from maps import write_map
from PIL import Image

from unidense_pl.errors import UserError
from unidense_pl.labels.label import read_label
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.survey import read_support

DTYPES = "uint8", "uint16", "int16", "int32", "uint32", "float32", "float64"


def planes(pixels):
    return np.moveaxis(pixels, 2, 0)


def samples(path, pixels, planar=False, **options):
    layout = {"planarconfig": "separate" if planar else "contig"} if pixels.shape[2] > 1 else {}
    stored = planes(pixels) if planar else pixels
    tifffile.imwrite(path, stored.squeeze(), photometric="minisblack", metadata=None, **layout, **options)


def pages(path, pixels, **options):
    with tifffile.TiffWriter(path) as tiff:
        for plane in planes(pixels):
            tiff.write(plane, **options)


def with_overviews(path, pixels):
    write_map(path, pixels, tiled=True, blockxsize=16, blockysize=16, compress="lzw")
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4])


def with_mask_page(path, pixels):
    write_map(path, pixels)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(True)


def fiji(path, pixels):
    if pixels.dtype.name in ("uint8", "uint16", "float32"):
        tifffile.imwrite(path, planes(pixels), imagej=True, metadata={"axes": "CYX"})
    else:  # it has no other types
        samples(path, pixels)


def turned(path, pixels):
    samples(path, np.rot90(pixels), extratags=[(274, "H", 1, 6)])


WRITERS = {
    "a.tif": samples,
    "planar.tif": lambda path, pixels: samples(path, pixels, planar=True, compression="zlib"),
    "big-endian.tif": lambda path, pixels: samples(path, pixels, byteorder=">", bigtiff=True, tile=(16, 16)),
    "pages.tif": pages,
    "bare-pages.tif": lambda path, pixels: pages(path, pixels, metadata=None, compression="lzw"),
    "stack.tif": lambda path, pixels: tifffile.imwrite(path, planes(pixels), photometric="minisblack"),
    "rows.tif": lambda path, pixels: tifffile.imwrite(path, pixels, photometric="minisblack"),
    "a.ome.tif": lambda path, pixels: tifffile.imwrite(
        path, planes(pixels), photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "fiji.tif": fiji,
    "turned.tiff": turned,
    "gdal.tif": write_map,
    "gdal-bands.TIF": lambda path, pixels: write_map(path, pixels, interleave="band", compress="deflate"),
    "overviews.tif": with_overviews,
    "masked.tif": with_mask_page,
    "last.npy": np.save,
    "first.npy": lambda path, pixels: np.save(path, planes(pixels)),
    "batch.npy": lambda path, pixels: np.save(path, planes(pixels)[None].astype(pixels.dtype.newbyteorder(">"))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_layout_of_any_bands_and_type_gives_the_same_array(name, tmp_path):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        shape = *rng.integers(33, 70, 2), [1, 2, 3, 4, 8, 32][seed % 6]
        pixels = rng.uniform(0, 250, shape).astype(rng.choice(DTYPES))
        WRITERS[name](tmp_path / name, pixels)
        read = open_raster(tmp_path / name).array
        assert read.dtype == pixels.dtype and np.array_equal(read, pixels), (seed, shape, pixels.dtype)


def netpbm(path, pixels):
    magic = "P5" if pixels.shape[2] == 1 else "P6"
    head = f"{magic}\n{pixels.shape[1]} {pixels.shape[0]}\n{pixels.max()}\n"
    path.write_bytes(head.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes())


def pfm(path, pixels):
    magic = "Pf" if pixels.shape[2] == 1 else "PF"
    path.write_bytes(f"{magic}\n{pixels.shape[1]} {pixels.shape[0]}\n-1.0\n".encode() + pixels[::-1].tobytes())


def exr(path, pixels):
    channels = {name: plane.copy() for name, plane in zip("RGB", planes(pixels), strict=False)}
    channels["A"] = np.ones_like(pixels[..., 0]).copy()
    OpenEXR.File({"type": OpenEXR.scanlineimage}, channels).write(str(path))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "dtype", "write"),
    [
        ("a.png", "uint16", lambda path, pixels: path.write_bytes(imagecodecs.png_encode(pixels))),
        ("a.jp2", "uint16", lambda path, pixels: path.write_bytes(imagecodecs.jpeg2k_encode(pixels.squeeze(), 0))),
        ("a.ppm", "uint8", netpbm),
        ("a.pnm", "uint16", netpbm),
        ("a.pfm", "float32", pfm),
        ("a.exr", "float32", exr),
    ],
)
def test_other_formats_keep_every_number(name, dtype, write, channels, tmp_path):
    top = 40 if dtype == "uint8" else 3000
    pixels = np.random.default_rng(0).uniform(0, top, (20, 30, channels)).astype(dtype)
    write(tmp_path / name, pixels)
    assert np.array_equal(read_label(tmp_path / name).pixels, pixels)


@pytest.mark.parametrize("name", ["a.heic", "a.jfif", "a.avif", "a.gif"])
def test_photographs_from_phones_and_browsers(name, tmp_path):
    pillow_heif.register_heif_opener()
    photo = np.dstack([np.add.outer(np.arange(48), np.arange(64) * n) for n in range(3)]).astype(np.uint8)
    Image.fromarray(photo).save(tmp_path / name, quality=95)
    read = 255 * Scene.rgb(tmp_path / name).tensor((48, 64))[0].permute(1, 2, 0).numpy()
    assert abs(read - photo).mean() < 3


@pytest.mark.parametrize("form", ["white is zero", "tiff palette", "png palette"])
def test_an_inverting_lut_leaves_a_masks_ids_alone(form, tmp_path):
    ids = np.pad(np.full((10, 12), 3, np.uint8), 6)
    path = tmp_path / ("a.png" if form == "png palette" else "a.tif")
    if form == "white is zero":
        tifffile.imwrite(path, ids, photometric="miniswhite")
    else:
        image = Image.fromarray(ids)
        image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
        image.save(path)
    assert np.array_equal(read_support(Pairs([ids], [path]), None, None).stored(0)[..., 0], ids)


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "TCYX", "colour pages", "gif"])
def test_stacks_are_refused_and_not_read_as_their_first_image(axes, tmp_path):
    path = tmp_path / ("a.gif" if axes == "gif" else "a.tif")
    if axes in ("colour pages", "gif"):
        first, second = (Image.new("RGB", (9, 8), colour) for colour in ("red", "blue"))
        first.save(path, save_all=True, append_images=[second])
    else:
        stack = np.zeros((2,) * (len(axes) - 2) + (8, 9), np.uint8)
        tifffile.imwrite(path, stack, imagej=True, metadata={"axes": axes})
    with pytest.raises(UserError, match="is a stack"):
        open_raster(path)


def test_a_npy_file_past_the_limit_is_refused_by_its_header(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (100_000, 100_000))  # 40 GB, none on the disk
    with pytest.raises(UserError, match="over the limit"):
        open_raster(tmp_path / "a.npy")
    (tmp_path / "a.npy").unlink()


@pytest.mark.parametrize("suffix", [".tif", ".png", ".npy", ".exr", ".pfm", ".heic", ".jp2"])
@pytest.mark.parametrize("content", [b"", json.dumps({"not": "an image"}).encode()])
def test_a_file_that_is_no_image_is_named(suffix, content, tmp_path):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(UserError, match=rf"cannot read .*a\{suffix}"):
        open_raster(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("form", ["utm", "feet", "degrees", "fiji", "ome", "dots per inch"])
def test_pixel_sizes_are_in_metres(form, tmp_path):
    path = tmp_path / "a.tif"
    pixels = np.zeros((20, 30), np.uint8)
    expected = {"utm": (2, 2), "feet": (0.6096, 0.6096), "degrees": (11.132, 5.566), "dots per inch": None}
    if form in ("utm", "feet"):
        write_map(path, pixels, pixel=2, crs={"utm": 32633, "feet": 2263}[form])
    elif form == "degrees":
        write_map(path, pixels, pixel=1e-4, crs=4326, corner=(10, 60))
    elif form == "fiji":
        tifffile.imwrite(path, pixels, imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    elif form == "ome":
        tifffile.imwrite(path, pixels, ome=True, metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25})
    else:
        tifffile.imwrite(path, pixels, resolution=(300, 300), resolutionunit="inch")
    sizes = expected.get(form, (2.5e-7, 2.5e-7))
    assert open_raster(path).pixel_size == (sizes and pytest.approx(sizes, rel=1e-3))


def test_masks_of_one_bit_with_a_palette_and_rgb_with_padding(tmp_path):
    ids = np.pad(np.ones((10, 12), np.uint8), 6)
    rasterio.shutil.copy(write_map(tmp_path / "a.tif", ids, nbits=1), tmp_path / "palette.tif")
    padded = np.dstack([200 * ids, 0 * ids, 0 * ids, 0 * ids + 255])
    tifffile.imwrite(tmp_path / "padded.tif", padded, photometric="rgb", extrasamples=["unspecified"])
    for name in ("palette.tif", "padded.tif"):
        assert np.array_equal(read_support(Pairs([ids], [tmp_path / name]), None, None).label(0, ids.shape)[0, 0], ids)


def test_a_mask_beside_its_file_marks_holes(tmp_path):
    known = np.pad(np.ones((10, 12), bool), 6)
    path = write_map(tmp_path / "a.tif", np.ones(known.shape, np.uint8))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(known)
    assert np.array_equal(Scene.rgb(path).holes(), ~known)


def test_a_volume_with_its_labels_and_a_label_of_other_ground_are_refused(tmp_path):
    ids = np.pad(np.ones((10, 12), np.uint8), 6)
    pages(tmp_path / "stack.tif", np.dstack([ids] * 6), metadata=None)
    with pytest.raises(UserError, match="is a stack"):
        read_support(Pairs([tmp_path / "stack.tif"], [tmp_path / "stack.tif"]), None, None)
    image = write_map(tmp_path / "a.tif", ids)
    finer = write_map(tmp_path / "b.tif", ids.repeat(2, 0).repeat(2, 1), pixel=0.25)
    assert len(read_support(Pairs([image], [finer]), None, None)) == 1
    with pytest.raises(UserError, match="other ground"):
        read_support(Pairs([image], [write_map(tmp_path / "c.tif", ids, pixel=0.25)]), None, None)
