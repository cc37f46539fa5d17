"""A set of objects from COCO's instances: each has a name, a box and a mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unidense_pl.labels.annotations.coco import CocoDrawing
from unidense_pl.labels.rasters.raster import nearest
from unidense_pl.language.boxes import cell_middles
from unidense_pl.language.sets import Segments


@dataclass(frozen=True)
class Instances(Segments):
    """After its name's place, a map holds each pixel's distances to its box's four sides, in pixels."""

    task = "detection"
    labels: Sequence[CocoDrawing]

    def maps(self, row: int, size: Sequence[int]) -> Tensor:
        drawing = self.labels[row]
        label = drawing.draw()
        assert label.objects is not None and drawing.size is not None
        places = self.places(nearest(label.pixels[..., 0], size))
        boxes = torch.tensor([[math.nan] * 4, *(_box(annotation, drawing.size) for _, annotation in drawing.shapes)])
        first, last = boxes[torch.tensor(nearest(label.objects, size))].chunk(2, -1)
        middles = cell_middles(size)
        reaches = torch.cat([middles - first, last - middles], -1).clamp_min(0) * torch.tensor(size[::-1]).repeat(2)
        return torch.cat([places, reaches.permute(2, 0, 1)[None].where(places >= 0, math.nan)], 1)


def _box(annotation: dict[str, Any], size: tuple[int, int]) -> list[float]:
    """A crowd has a name, and is no one object."""
    if annotation.get("iscrowd"):
        return [math.nan] * 4
    left, top, width, height = map(float, annotation["bbox"])
    return [left / size[1], top / size[0], (left + width) / size[1], (top + height) / size[0]]
