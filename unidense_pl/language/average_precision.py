"""Objects in COCO's terms, and COCO's average precision for them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from unidense_pl.labels.annotations.coco import runs_of
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.language.boxes import Found
from unidense_pl.language.instances import Instances

Annotation = dict[str, Any]


def annotations_of(found: Found, image_id: int, size: Size, least_score: float = 0.0) -> Iterator[Annotation]:
    """Categories count the names from 1. A box that no pixel joins is left out."""
    height, width = size
    sure = Found(*(part[found.scores > least_score] for part in found))
    objects = zip(sure.boxes.tolist(), sure.names.tolist(), sure.scores.tolist(), sure.masks(size), strict=True)
    for (left, top, right, bottom), place, score, mask in objects:
        if not (area := int(np.count_nonzero(mask))):
            continue
        box = left * width, top * height, (right - left) * width, (bottom - top) * height
        yield {
            "image_id": image_id,
            "category_id": place + 1,
            "bbox": [round(number, 1) for number in box],
            "segmentation": runs_of(mask),
            "area": area,
            "iscrowd": 0,
            "score": round(score, 4),
        }


def precisions(source: Instances, annotations: Sequence[Annotation], shape: str) -> dict[int, tuple[float, float]]:
    """For each name that the set shows, by its place: the AP at an IoU of 0.5, and COCO's mean from 0.5 to 0.95.

    `shape` is `bbox` or `segm`. An image's id is its row.
    """
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_index(source, list(_truth(source))), _index(source, annotations), shape)
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # all sizes together
        evaluation.evaluate()
        evaluation.accumulate()
    by_iou = evaluation.eval["precision"][..., 0, -1].mean(1)  # [IoUs, names], with -1 for a name that is not shown
    return {place: (float(own[0]), float(own.mean())) for place, own in enumerate(by_iou.T) if own[0] >= 0}


def _truth(source: Instances) -> Iterator[Annotation]:
    categories = {name: number for number, name in enumerate(source.names, 1)}
    for row, drawing in enumerate(source.labels):
        for number, annotation in drawing.shapes:
            if (name := source.classes.get(number)) in categories:  # type: ignore[call-overload]
                outline = annotation["segmentation"]
                flat = outline if isinstance(outline, dict) else [np.ravel(polygon).tolist() for polygon in outline]
                own = {"image_id": row, "category_id": categories[name], "segmentation": flat, "area": 0}
                yield annotation | own | {"iscrowd": int(bool(annotation.get("iscrowd")))}


def _index(source: Instances, annotations: Sequence[Annotation]) -> Any:
    sizes: list[Any] = [drawing.size for drawing in source.labels]
    index = COCO()
    index.dataset = {
        "images": [{"id": row, "height": height, "width": width} for row, (height, width) in enumerate(sizes)],
        "categories": [{"id": number} for number in range(1, len(source.names) + 1)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    index.createIndex()
    return index
