"""COCO: one JSON file for all images, with polygons or run-length masks in no order."""

import warnings
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from unidense_pl.labels.annotations.drawing import UNLABELLED, Drawing, Drawings, counted, keep_ids, parsing
from unidense_pl.labels.rasters.raster import Array, Size


class Patch(NamedTuple):
    runs: dict[str, Any]  # as pycocotools encodes a mask
    left: int = 0
    top: int = 0


class CocoDrawing(Drawing):
    def paint(self, size: Size) -> Array:
        return paint_patches([_patch(annotation, size) for _, annotation in self.shapes], self.shapes, size)


def paint_patches(patches: list[Patch], shapes: list[tuple[float, Any]], size: Size) -> Array:
    """A small object is more often on a large one than behind it. Unlabelled boxes lie under all objects."""
    canvas = Image.new("I", size[::-1])

    def depth(index: int) -> tuple[bool, int]:
        return not np.isnan(shapes[index][0]), -int(rle.area(patches[index].runs))

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools under NumPy 2
        for index in sorted(range(len(patches)), key=depth):
            runs, left, top = patches[index]
            canvas.paste(index + 1, (left, top), Image.fromarray(rle.decode(runs).astype(bool)))
    return np.asarray(canvas)


def polygon_patch(polygons: list[Array], size: Size) -> Patch:
    """Within their own box, or a thousand small cells would each cost as much as the image."""
    points = np.concatenate(polygons)
    left, top = points.min(0).clip(0, size[::-1]).astype(int).tolist()
    width, height = (points.max(0).clip(0, size[::-1]).astype(int) + 2 - (left, top)).tolist()
    shifted = [(polygon - (left, top)).ravel().tolist() for polygon in polygons]
    return Patch(rle.merge(rle.frPyObjects(shifted, height, width)), left, top)


def runs_of(mask: Array) -> dict[str, Any]:
    """As a COCO file holds a mask."""
    runs = rle.encode(np.asfortranarray(mask, np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def read_coco(file: Path, content: dict[str, Any]) -> Drawings:
    with parsing(file):
        categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        annotations = sorted(content["annotations"], key=lambda annotation: -float(annotation.get("area") or 0))
        used = {int(annotation["category_id"]) for annotation in annotations}
        if strange := used - categories.keys():
            raise ValueError(f"category {min(strange)} is not among its categories")
        names, becomes, background, remarks = keep_ids(categories, used)
        shapes: dict[str, list[tuple[float, Any]]] = {str(image["id"]): [] for image in content["images"]}
        odd = defaultdict(list)
        for annotation in annotations:
            title = f"annotation {annotation.get('id')} in {file}"
            own = shapes.get(str(annotation["image_id"]))
            outline = _outline(annotation)
            if own is None:
                odd["Annotations left out, being of no listed image"].append(title)
            elif outline:
                own.append((float(becomes[int(annotation["category_id"])]), annotation | {"segmentation": outline}))
            elif box := _box(annotation):
                own.append((UNLABELLED, annotation | {"segmentation": [box]}))
                odd["Boxes with no outline, whose pixels count as unlabelled"].append(title)
            else:
                odd["Annotations left out, having no outline and no box"].append(title)
        if annotations and all(np.isnan(number) for own in shapes.values() for number, _ in own):
            raise ValueError("its annotations have a box at most, and no segmentation")
        drawings = []
        for image in content["images"]:
            name = PurePosixPath(image["file_name"].replace("\\", "/"))
            size = int(image["height"]), int(image["width"])
            drawings.append(CocoDrawing(file, name, size, shapes[str(image["id"])], names, background))
    return Drawings(drawings, remarks + [remark for what, cases in odd.items() for remark in counted(cases, what)])


def _outline(annotation: dict[str, Any]) -> Any:
    """Runs, or the polygons that have three points or more. Exporters nest a single polygon in several ways."""
    outline = annotation.get("segmentation")
    if not outline or isinstance(outline, dict):
        return outline
    if not isinstance(outline, list):
        raise ValueError(f"the segmentation of annotation {annotation.get('id')} is neither polygons nor runs")
    is_flat = not isinstance(outline[0], list)
    is_points = not is_flat and all(len(part) == 2 and not isinstance(part[0], list) for part in outline)
    polygons = [outline] if is_flat or is_points else outline
    counts = [2 * len(part) if part and isinstance(part[0], list) else len(part) for part in polygons]
    if any(count % 2 for count in counts):
        raise ValueError(f"a polygon of annotation {annotation.get('id')} has an odd number of coordinates")
    return [polygon for polygon, count in zip(polygons, counts, strict=True) if count >= 6]


def _box(annotation: dict[str, Any]) -> list[float] | None:
    left, top, width, height = map(float, annotation.get("bbox") or (0, 0, 0, 0))
    if width * height <= 0:
        return None
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def _patch(annotation: dict[str, Any], size: Size) -> Patch:
    outline = annotation["segmentation"]
    title = f"annotation {annotation.get('id')}"
    if isinstance(outline, list):
        polygons = [np.array(polygon, float).reshape(-1, 2) for polygon in outline]
        farthest = np.abs(np.concatenate(polygons)).max()
        if not farthest < 10 * max(size):
            raise ValueError(f"{title} lies far outside its image, or has a point that is not a number")
        if 0 < farthest <= 1:
            raise ValueError(f"{title} is in shares of its image's size, and COCO needs pixels")
        return polygon_patch(polygons, size)
    if tuple(outline["size"]) != size:
        raise ValueError(f"{title} has another size than its image")
    runs = outline["counts"] if isinstance(outline["counts"], list) else _unpack_runs(outline["counts"])
    if sum(runs) != size[0] * size[1] or min(runs) < 0:  # pycocotools would fill the rest with whatever is in memory
        raise ValueError(f"the runs of {title} do not add up to its image")
    return Patch(rle.frPyObjects({"size": list(size), "counts": runs}, *size))


def _unpack_runs(text: str) -> list[int]:
    """Each character holds five bits of a signed number, lowest first, and a sixth that says whether more follow."""
    runs: list[int] = []
    number = bits = 0
    for character in text:
        code = ord(character) - ord("0")
        number |= (code & 0b11111) << bits
        bits += 5
        if code & 0b100000:
            continue
        if code & 0b10000:
            number -= 1 << bits
        runs.append(number + runs[-2] if len(runs) > 2 else number)  # later runs are stored as differences
        number = bits = 0
    return runs
