"""A prediction as polygons that a user can correct, and that `adapt` reads: LabelMe's file, or GeoJSON for a map."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import measure

from unidense_pl.labels.annotations.drawing import BACKGROUND, name_key
from unidense_pl.labels.annotations.labelme import NAMES_ARE_IDS
from unidense_pl.labels.encodings import ClassEncoding, ObjectEncoding
from unidense_pl.labels.objects import Objects
from unidense_pl.labels.rasters.gdal import gdal
from unidense_pl.labels.rasters.raster import Array, Raster

TOLERANCES = 2.0, 1.4, 1.0, 0.7, 0.4  # in pixels. An outline takes the first that keeps enough of its area's shape
OUTLINE_IOUS = 0.985, 0.997, 1.0  # what is enough: the first with which thin classes keep their shape too
CLASS_IOU = 0.975
UNDERLAP = 2  # a class reaches this many pixels under those that are drawn after it, so that no gap opens between them
LABELME_VERSION = "5.5.0"
HOLE = "_background_"  # LabelMe's name


class Areas(NamedTuple):
    numbers: Array  # [height, width], with 0 for the background
    names: Sequence[str]  # for each number
    are_objects: bool


def background_of(encoding: ClassEncoding) -> int | None:
    """The class of that name; or among classes with no names, the id 0 or black."""
    if encoding.names:
        return next((number for number, name in enumerate(encoding.names) if name_key(name) == BACKGROUND), None)
    return next((number for number, code in enumerate(encoding.codes) if not any(code)), None)


def areas_of(encoding: ClassEncoding, decided: Array, objects: Objects | None, holes: Array | None) -> Areas:
    if isinstance(encoding, ObjectEncoding) and objects is not None:
        return Areas(objects.ids, [HOLE, *(encoding.object_classes[n - 1] for n in objects.classes[1:])], True)
    numbers = decided.astype(np.int32) + 1
    numbers[decided == background_of(encoding)] = 0
    if holes is not None:
        numbers[holes] = 0
    return Areas(numbers, [HOLE, *encoding.distinct_names], False)


def is_map(raster: Raster) -> bool:
    return raster.place is not None and raster.place.transform is not None


def geojson(areas: Areas, raster: Raster) -> dict[str, Any]:
    """Along the pixels' edges, in degrees if the image's CRS is known."""
    assert raster.place is not None
    features = []
    with gdal():
        from rasterio.features import shapes
        from rasterio.warp import transform_geom

        found = list(shapes(areas.numbers, areas.numbers > 0, transform=raster.place.transform))
        geometries = [geometry for geometry, _ in found]
        crs = raster.place.crs
        if found and crs and (crs.is_projected or crs.is_geographic):
            geometries = transform_geom(crs, "EPSG:4326", geometries)
    for geometry, (_, number) in zip(geometries, found, strict=True):
        properties = {"class": areas.names[int(number)]} | ({"id": int(number)} if areas.are_objects else {})
        features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    return {"type": "FeatureCollection", "features": features}


def labelme(areas: Areas, image: Path, file: Path) -> dict[str, Any]:
    shapes = [
        {
            "label": areas.names[number],
            "points": points.tolist(),
            "group_id": None,  # a user's copy of a polygon would keep its group, and stay the same object
            "description": f"id {number}" if areas.are_objects and number else "",
            "shape_type": "polygon",
            "flags": {},
        }
        for number, points in _simple_outlines(areas)
    ]
    height, width = areas.numbers.shape
    path = Path(os.path.relpath(image.resolve(), file.parent.resolve())).as_posix()
    about_image = {"imagePath": path, "imageData": None, "imageHeight": height, "imageWidth": width}
    return {"version": LABELME_VERSION, "flags": {}, "shapes": shapes, **about_image, NAMES_ARE_IDS: True}


def _simple_outlines(areas: Areas) -> list[tuple[int, Array]]:
    for least_iou in OUTLINE_IOUS:
        outlines = list(_outlines(areas, least_iou))
        if areas.are_objects or _worst_overlap(areas.numbers, _drawn(outlines, areas.numbers.shape)) >= CLASS_IOU:
            break
    return outlines


def _outlines(areas: Areas, least_iou: float) -> Iterator[tuple[int, Array]]:
    """LabelMe's polygons have no holes, so an area comes before those inside it, which may be background."""
    pieces = measure.label(areas.numbers, background=-1, connectivity=1)
    boxes = ndimage.find_objects(pieces)
    numbers = np.zeros(len(boxes) + 1, int)
    numbers[pieces] = areas.numbers
    ranks = np.zeros(len(boxes) + 1, int)
    order = sorted(range(1, len(boxes) + 1), key=lambda n: -sum(side.stop - side.start for side in boxes[n - 1]))
    ranks[order] = np.arange(len(order))
    covered = np.zeros(pieces.shape, bool)
    for piece in order:
        box = tuple(slice(max(0, side.start - UNDERLAP), side.stop + UNDERLAP) for side in boxes[piece - 1])
        own = pieces[box] == piece
        if not numbers[piece] and not covered[box][own].any():
            continue
        if numbers[piece] and not areas.are_objects:
            later = (ranks[pieces[box]] > ranks[piece]) & (areas.numbers[box] > 0)
            own = ndimage.binary_dilation(own, iterations=UNDERLAP, mask=later)
        filled = ndimage.binary_fill_holes(own, np.ones((3, 3)))
        covered[box][filled] = numbers[piece] > 0
        yield int(numbers[piece]), _outline(filled, least_iou) + (box[1].start, box[0].start)  # noqa: RUF005 (arrays)


def _outline(filled: Array, least_iou: float) -> Array:
    """[points, 2], as x and y. It runs through the outermost pixels, which LabelMe counts as inside."""
    contour = max(measure.find_contours(np.pad(filled, 1), 0.99), key=len)
    exact = contour.round()[:, ::-1] - 1
    exact = exact[np.r_[True, np.diff(exact, axis=0).any(1)]]
    for tolerance in TOLERANCES:
        points = measure.approximate_polygon(exact, tolerance)[:-1]
        if len(points) >= 3:
            drawn = _drawn([(1, points)], filled.shape) > 0
            if (drawn & filled).sum() >= least_iou * (drawn | filled).sum():
                return points
    return np.resize(exact, (max(3, len(exact) - 1), 2))


def _drawn(outlines: Sequence[tuple[int, Array]], size: Sequence[int]) -> Array:
    canvas = Image.new("I", (size[1], size[0]))
    pen = ImageDraw.Draw(canvas)
    for number, points in outlines:
        pen.polygon(points.ravel().tolist(), number, number)
    return np.asarray(canvas)


def _worst_overlap(numbers: Array, drawn: Array) -> float:
    both, ours, theirs = (
        np.bincount(pixels.ravel(), minlength=numbers.max() + 1)
        for pixels in (numbers[numbers == drawn], numbers, drawn)
    )
    return float((both[ours > 0] / (ours + theirs - both)[ours > 0]).min())
