"""LabelMe: a JSON file for each image, with named shapes of which the last is on top."""

import base64
import io
import math
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from unidense_pl.labels.annotations.drawing import (
    BACKGROUND,
    UNLABELLED,
    Drawing,
    Drawings,
    name_key,
    number_names,
    parsing,
)
from unidense_pl.labels.rasters.raster import Array, Size

IGNORE = "__ignore__"
NAMES_ARE_IDS = "namesAreIds"  # a key that `predict` writes, and that LabelMe keeps
# As LabelMe's own export draws them.
LINE_WIDTH = 10
POINT_RADIUS = 5


class LabelMeDrawing(Drawing):
    def paint(self, size: Size) -> Array:
        canvas = Image.new("I", size[::-1])
        for place, (_, shape) in enumerate(self.shapes, 1):
            _draw(canvas, shape, place)
        return np.asarray(canvas)

    def objects(self, topmost: Array) -> Array:
        """Shapes of one class that share a group are one object."""
        firsts: dict[tuple[float, str], int] = {}
        ids = [0]
        for place, (number, shape) in enumerate(self.shapes, 1):
            group = shape.get("group_id")
            ids.append(place if group is None else firsts.setdefault((number, str(group)), place))
        return np.array(ids, np.int32)[topmost]


def read_labelme(contents: dict[Path, Any], folder: Path) -> Drawings:
    used: set[str] = set()
    for file, content in contents.items():
        with parsing(file):
            used |= {shape["label"].strip() for shape in content["shapes"]}
    names, ids, remarks = number_names(name for name in used if name_key(name) != IGNORE)
    numbers = [name for name in names.values() if name != BACKGROUND]
    if any(content.get(NAMES_ARE_IDS) for content in contents.values()) and all(map(str.isdecimal, numbers)):
        names = {0: BACKGROUND} | {int(name): name for name in numbers}
        ids = {BACKGROUND: 0.0} | {name: float(name) for name in numbers}
    ids[IGNORE] = UNLABELLED
    drawings = []
    for file, content in contents.items():
        with parsing(file):
            shapes = [(ids[name_key(shape["label"])], shape) for shape in content["shapes"]]
            size = int(content["imageHeight"]), int(content["imageWidth"])
        name = PurePosixPath(file.relative_to(folder).as_posix())
        drawings.append(LabelMeDrawing(file, name, size, shapes, names, 0))
    return Drawings(drawings, remarks)


def _draw(canvas: Image.Image, shape: dict[str, Any], number: int) -> None:
    form = shape.get("shape_type") or "polygon"
    pen = ImageDraw.Draw(canvas)
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not np.isfinite(points).all():
        raise ValueError(f"a {form} of {shape['label']!r} has a point that is not a number")
    corners = np.array([np.min(points, 0), np.max(points, 0)])
    if form in ("polygon", "oriented_rectangle"):
        pen.polygon(points, number, number)
    elif form == "rectangle":
        pen.rectangle(corners.ravel().tolist(), number)
    elif form in ("circle", "point"):
        pen.circle(points[0], math.dist(points[0], points[1]) if form == "circle" else POINT_RADIUS, number)
    elif form in ("line", "linestrip"):
        pen.line(points, number, LINE_WIDTH)
    elif form == "mask":
        patch = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")) > 0
        canvas.paste(number, (int(corners[0, 0]), int(corners[0, 1])), Image.fromarray(patch))
    else:
        raise ValueError(f"{form!r} is not a shape that can be filled")
