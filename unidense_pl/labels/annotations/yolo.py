"""YOLO: a text file for each image, with a line for each object: its class, and points as shares of the image."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.coco import paint_patches, polygon_patch
from unidense_pl.labels.annotations.drawing import UNLABELLED, Drawing, Drawings, counted, keep_ids, parsing
from unidense_pl.labels.annotations.name_lists import entries, names_by_id
from unidense_pl.labels.rasters.raster import Array, Size
from unidense_pl.yaml_files import TextLoader, read_mapping

NAME_FILES = "data.yaml", "dataset.yaml", "classes.txt", "obj.names"
BOX_NUMBERS = 4  # its middle and its sides
MOST_OUTSIDE = 0.5  # how far a point may lie beyond the image's edge


class YoloDrawing(Drawing):
    def paint(self, size: Size) -> Array:
        patches = [polygon_patch([shares * size[::-1]], size) for _, shares in self.shapes]
        return paint_patches(patches, self.shapes, size)


def read_yolo(files: Sequence[Path], folder: Path) -> Drawings:
    """Text files that do not start with numbers, such as a README, are passed over."""
    objects = {}
    for file in files:
        with parsing(file):
            lines = [line.split() for line in file.read_text("utf-8-sig", "replace").splitlines() if line.strip()]
            if not lines or (len(lines[0]) > 1 and lines[0][0][0].isdigit() and lines[0][1][-1].isdigit()):
                objects[file] = [_object(line, number) for number, line in enumerate(lines, 1)]
    used = {number for own in objects.values() for number, _ in own}
    if not used:
        return Drawings([])
    boxed = [file for file, own in objects.items() for _, points in own if points.size == BOX_NUMBERS]
    if len(boxed) == sum(map(len, objects.values())):
        raise UserError(f"{boxed[0]} and the other labels hold boxes, and no outlines. Export them for segmentation.")

    names, becomes, background, remarks = keep_ids({n: f"class {n}" for n in used} | _class_names(folder, used), used)
    drawings = []
    for file, own in objects.items():
        shapes = [(UNLABELLED, _corners(p)) if p.size == BOX_NUMBERS else (float(becomes[n]), p) for n, p in own]
        name = PurePosixPath(file.relative_to(folder).as_posix())
        drawings.append(YoloDrawing(file, name, None, shapes, names, background))
    return Drawings(drawings, remarks + counted(boxed, "Boxes with no outline, whose pixels count as unlabelled"))


def _object(words: list[str], line: int) -> tuple[int, Array]:
    number, *shares = map(float, words)
    if number < 0 or number % 1 or len(shares) % 2 or len(shares) < BOX_NUMBERS:
        raise ValueError(f"object {line} is not a class followed by pairs of x and y")
    if not all(-MOST_OUTSIDE <= share <= 1 + MOST_OUTSIDE for share in shares):
        raise ValueError(f"object {line} has coordinates that are not shares of the image, from 0 to 1")
    return int(number), np.reshape(shares, (-1, 2))


def _corners(box: Array) -> Array:
    middle, sides = box
    return middle + sides * np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def _class_names(folder: Path, used: set[int]) -> dict[int, str]:
    """From the usual file in the labels' folder, or up to two above it."""
    folder = folder.absolute()
    places = (parent / name for parent in (folder, *folder.parents[:2]) for name in NAME_FILES)
    file = next(filter(Path.is_file, places), None)
    if file is None:
        return {}
    with parsing(file):
        names = _yaml_names(file) if file.suffix == ".yaml" else _listed_names(file, max(used) + 1)
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): str(name) for number, name in numbered}


def _yaml_names(file: Path) -> list[str] | dict[str, str]:
    return read_mapping(file, TextLoader).get("names") or []


def _listed_names(file: Path, least: int) -> list[str]:
    """YOLO counts the lines, so numbers are ids only where they agree with that, and not in `10 cents`."""
    lines = entries(file.read_text("utf-8-sig"), least)
    with suppress(ValueError):
        names = names_by_id(lines)
        if isinstance(names, list):
            return names
        if list(names) == list(map(str, range(len(names)))):
            return list(names.values())
    return lines
