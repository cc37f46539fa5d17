"""TIFF as cameras, GDAL, Fiji and OME write it, through tifffile's series and axes."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from unidense_pl.labels.rasters import gdal
from unidense_pl.labels.rasters.raster import (
    MAX_CHANNELS,
    Array,
    Pixels,
    Raster,
    check_shape,
    has_channels_first,
    is_a_stack,
    is_large,
    too_large,
    upright,
)

CHANNEL_AXES = "CSE"  # channels, samples and wavelengths
UNNAMED_AXES = "QI"  # pages of one plane each, with nothing to say what they are, count as channels too
GEO_TAGS = "ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag"
PRINT_COLOURS = PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB
JPEG = tifffile.COMPRESSION.JPEG
METRES = {"nm": 1e-9, "um": 1e-6, "micron": 1e-6, "microns": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0}


def read_tiff(path: Path) -> Raster | None:
    """None for colours that need converting, such as CMYK."""
    # Without `_multifile`, a file of an OME set would bring in the planes of all the others.
    with tifffile.TiffFile(path, _multifile=False) as tiff:
        series = _full_series(tiff, path)
        page = series[0].keyframe
        if page.photometric in PRINT_COLOURS or (page.photometric == PHOTOMETRIC.YCBCR and page.compression != JPEG):
            return None
        channels = sum(_channels(one, path) for one in series)
        height, width = (series[0].shape[_axes(series[0]).index(axis)] for axis in "YX")
        shape = height, width, channels
        check_shape(str(path), shape, series[0].dtype)
        mapped = any(tag in page.tags for tag in GEO_TAGS) or gdal.has_sidecar(path)
        large = is_large(shape, series[0].dtype)
        pixels: Pixels
        if large:
            pixels = _windowed(path, series, shape)
        else:
            planes = [_channels_last(one) for one in series]
            pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, 2)
            if not mapped:  # on a map, the transform says which way is up
                pixels = upright(pixels, page.tags.valueof("Orientation", 1))
            if pixels.dtype == bool:
                pixels = pixels * np.uint8(1 if page.photometric == PHOTOMETRIC.PALETTE else 255)
        nodata = page.tags.valueof("GDAL_NODATA")
        raster = Raster(
            str(path),
            pixels,
            palette=_palette(page) if channels == 1 else None,
            alpha=channels in (2, 4) and _has_alpha(page, pixels),
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample <= 8,
            bits=page.bitspersample if page.bitspersample in (2, 4) else 8,
            paged=len(series) > 1 or bool(set(_axes(series[0])) & set(UNNAMED_AXES)),
            lossy=page.compression == JPEG,
            nodata=None if nodata is None else float(nodata),
            pixel_size=_pixel_size(tiff, page),
        )
        if any(other.keyframe.is_mask for other in tiff.series) or os.path.exists(f"{path}.msk"):  # noqa: PTH110
            mask = gdal.WindowedPixels(str(path), [gdal.open_dataset(path)], mask=True)
            raster = replace(raster, mask=mask if large else mask[slice(None), slice(None)])
    return gdal.placed(raster, path) if mapped else raster


def _full_series(tiff: tifffile.TiffFile, path: Path) -> list[Any]:
    """Those of the image itself, without overviews, masks, thumbnails and a slide's label."""
    series = [one for one in tiff.series if not (one.keyframe.is_reduced or one.keyframe.is_mask)] or tiff.series[:1]
    if not series:
        raise ValueError("it holds no image")
    first = series[0]
    if first.kind not in ("generic", "shaped", "ome"):  # a maker's own format, whose other series are extras
        return [first]
    planes_of_one = first.kind != "ome" and all(one.shape == first.keyframe.shape[:2] for one in series)
    if len(series) > 1 and not planes_of_one:
        raise is_a_stack(path)
    return series


def _axes(series: Any) -> str:
    """tifffile itself stores an array of [height, width, channels] as a page for each row."""
    by_rows = series.kind == "shaped" and series.axes == "QYX" and not has_channels_first(series.shape)
    return "YXS" if by_rows and series.shape[2] <= MAX_CHANNELS else series.axes


def _channels(series: Any, path: Path) -> int:
    sides = zip(_axes(series), series.shape, strict=True)
    others = [(axis, side) for axis, side in sides if axis not in "YX" and side > 1]
    if len(others) > 1 or any(axis not in CHANNEL_AXES + UNNAMED_AXES for axis, _ in others):
        raise is_a_stack(path)
    return math.prod(side for _, side in others)


def _channels_last(series: Any) -> Array:
    if any(page is None for page in series.pages):
        raise ValueError("it holds only some of its image's planes")
    axes = _axes(series)
    pixels = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
    return pixels.reshape(*pixels.shape[:2], -1)


def _has_alpha(page: Any, pixels: Pixels) -> bool:
    """By its tag; or by a fourth byte of RGB that is only padding."""
    if any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples[-1:]):
        return True
    is_rgb = page.photometric == PHOTOMETRIC.RGB and pixels.dtype == np.uint8
    return is_rgb and isinstance(pixels, np.ndarray) and bool((pixels[..., -1] == 255).all())


def _windowed(path: Path, series: list[Any], shape: tuple[int, int, int]) -> Pixels:
    offsets = [page.offset for one in series for page in one.pages if page is not None]
    pixels = gdal.WindowedPixels(str(path), [gdal.open_dataset(path, offset) for offset in offsets])
    if pixels.shape != shape:
        raise too_large(path)
    return pixels


def _palette(page: Any) -> list[int] | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None or page.bitspersample > 8:
        return None
    colours = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).ravel().tolist()


def _pixel_size(tiff: tifffile.TiffFile, page: Any) -> tuple[float, float] | None:
    """A microscope's calibration. Dots per inch say nothing of what an image shows."""
    if tiff.is_ome:
        image = tifffile.xml2dict(tiff.ome_metadata or "")["OME"].get("Image")
        facts = image.get("Pixels", {}) if isinstance(image, dict) else {}
        sizes = [facts.get(f"PhysicalSize{axis}", 0) for axis in "YX"]
        unit = facts.get("PhysicalSizeXUnit", "um")
    elif tiff.is_imagej:
        sizes = [1 / pixels if pixels else 0 for pixels in page.resolution[::-1]]
        unit = (tiff.imagej_metadata or {}).get("unit", "")
    else:
        return None
    for micro in ("\\u00B5", "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"):
        unit = str(unit).replace(micro, "u")
    down, across = (float(size) * METRES.get(unit, 0) for size in sizes)
    return (down, across) if down > 0 and across > 0 else None
