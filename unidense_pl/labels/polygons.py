"""Labels as labelling tools save them, in LabelMe or COCO JSON, drawn into masks of class ids."""

import base64
import io
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from unidense_pl.errors import UserError
from unidense_pl.labels.images import MAX_PIXELS, Label, too_large

BACKGROUNDS = {"_background_", "background", "Background"}
LABELME_IGNORE = "__ignore__"
# As LabelMe's own export draws them.
LINE_WIDTH = 10
POINT_RADIUS = 5


@dataclass(frozen=True, eq=False)
class Drawing:
    """One image's shapes. What none of them covers is the background."""

    file: Path
    image: PurePosixPath  # the name to pair it by
    shape: tuple[int, int]
    shapes: list[tuple[float, dict[str, Any]]]  # each with its id, the topmost last
    names: dict[int, str]
    background: int

    def __str__(self) -> str:
        return str(self.file) if self.image.suffix == ".json" else f"{self.image} in {self.file}"

    def draw(self) -> Label:
        with parsing(self):
            if math.prod(self.shape) > MAX_PIXELS:
                raise too_large(str(self))
            canvas = Image.new("F", self.shape[::-1], self.background)
            for number, shape in self.shapes:
                (_draw_coco if "category_id" in shape else _draw_labelme)(canvas, shape, number)
        return Label(str(self), np.asarray(canvas)[..., None], names=self.names)


def read_drawings(files: Sequence[Path], folder: Path) -> list[Drawing]:
    """JSON of neither tool is passed over."""
    contents = {}
    for file in files:
        with parsing(file):
            content = json.loads(file.read_bytes())
        if isinstance(content, dict):
            content.pop("imageData", None)
            contents[file] = content
    labelme = {file: content for file, content in contents.items() if "shapes" in content}
    coco = [file for file, content in contents.items() if {"images", "annotations"} <= content.keys()]
    if len(coco) > 1 or (coco and labelme):
        raise UserError(f"{coco[0]} and {[*coco, *labelme][1]} both hold annotations. Name one with --labels.")
    return _coco(coco[0], contents[coco[0]]) if coco else _labelme(labelme, folder)


def with_common_ids(drawings: Sequence[Drawing]) -> Sequence[Drawing]:
    """Drawings that were read apart may number their classes differently. Then all get ids by name, as LabelMe's do."""
    if all(drawing.names == drawings[0].names for drawing in drawings):
        return drawings
    used = {name for drawing in drawings for name in drawing.names.values()}
    names = dict(enumerate(["background", *sorted(used - {"background"})]))
    ids = {name: float(number) for number, name in names.items()}

    def renumbered(drawing: Drawing) -> Drawing:
        shapes = [(n if math.isnan(n) else ids[drawing.names[int(n)]], shape) for n, shape in drawing.shapes]
        return replace(drawing, shapes=shapes, names=names, background=0)

    return list(map(renumbered, drawings))


@contextmanager
def parsing(source: object) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"cannot read {source}: it lacks {error}. Export it again.") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"cannot read {source}: {error}. Export it again.") from error


def _labelme(contents: dict[Path, Any], folder: Path) -> list[Drawing]:
    used: set[str] = set()
    for file, content in contents.items():
        with parsing(file):
            used |= {shape["label"].strip() for shape in content["shapes"]}
    names = dict(enumerate(["background", *sorted(used - {*BACKGROUNDS, LABELME_IGNORE})]))
    ids = {name: float(number) for number, name in names.items()}
    ids |= dict.fromkeys(BACKGROUNDS, 0) | {LABELME_IGNORE: math.nan}
    drawings = []
    for file, content in contents.items():
        with parsing(file):
            shapes = [(ids[shape["label"].strip()], shape) for shape in content["shapes"]]
            size = int(content["imageHeight"]), int(content["imageWidth"])
        drawings.append(Drawing(file, PurePosixPath(file.relative_to(folder).as_posix()), size, shapes, names, 0))
    return drawings


def _draw_labelme(canvas: Image.Image, shape: dict[str, Any], number: Any) -> None:
    form = shape.get("shape_type") or "polygon"
    pen = ImageDraw.Draw(canvas)
    points = [(float(x), float(y)) for x, y in shape["points"]]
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


def _coco(file: Path, content: dict[str, Any]) -> list[Drawing]:
    with parsing(file):
        names = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        shapes = defaultdict(list)
        # COCO has no order, and a small object is more often on a large one than behind it.
        for annotation in sorted(content["annotations"], key=lambda annotation: -(annotation.get("area") or 0)):
            if int(annotation["category_id"]) not in names:
                raise ValueError(f"category {annotation['category_id']} is not among its categories")
            if not annotation.get("segmentation"):
                raise ValueError(f"annotation {annotation.get('id')} has a box at most, and no segmentation")
            shapes[str(annotation["image_id"])].append((float(annotation["category_id"]), annotation))
        taken = any(number == 0 for drawn in shapes.values() for number, _ in drawn)
        free_id = max(names) + 1 if taken else 0
        background = next((number for number, name in names.items() if name in BACKGROUNDS), free_id)
        names[background] = "background"
        return [
            Drawing(
                file,
                PurePosixPath(image["file_name"].replace("\\", "/")),
                (int(image["height"]), int(image["width"])),
                shapes[str(image["id"])],
                names,
                background,
            )
            for image in content["images"]
        ]


def _draw_coco(canvas: Image.Image, annotation: dict[str, Any], number: float) -> None:
    outline = annotation["segmentation"]
    width, height = canvas.size
    left, top = (0, 0)
    if isinstance(outline, list):
        polygons = [np.reshape(polygon, (-1, 2)).astype(float) for polygon in outline if np.size(polygon) >= 6]
        if not polygons:  # a stray click
            return
        points = np.concatenate(polygons)
        if not np.abs(points).max() < 10 * max(height, width):
            raise ValueError(f"annotation {annotation.get('id')} lies far outside its image")
        # Within its own box, or a thousand small cells would each cost as much as the image.
        left, top = points.min(0).clip(0, canvas.size).astype(int).tolist()
        width, height = (points.max(0).clip(0, canvas.size).astype(int) + 2 - (left, top)).tolist()
        shifted = [(polygon - (left, top)).ravel().tolist() for polygon in polygons]
        outline = rle.merge(rle.frPyObjects(shifted, height, width))
    elif list(outline["size"]) != [height, width]:
        raise ValueError(f"annotation {annotation.get('id')} has another size than its image")
    elif isinstance(outline["counts"], list):
        if sum(outline["counts"]) != height * width or min(outline["counts"]) < 0:
            raise ValueError(f"the runs of annotation {annotation.get('id')} do not add up to its image")
        outline = rle.frPyObjects(outline, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools under NumPy 2
        canvas.paste(number, (left, top), Image.fromarray(rle.decode(outline).astype(bool)))
