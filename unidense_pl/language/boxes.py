"""Objects. Each cell says where the box of its object is; boxes that agree are one object, and its cells are its mask.

A box is left, top, right and bottom, as shares of the image's sides.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from unidense_pl.labels.rasters.raster import Array
from unidense_pl.models.backbone import resize

USUAL_REACH = 0.1  # from a cell to its box's sides, before any training
MOST_LOG_REACH = 4.0  # over that
FAINTEST = 0.05  # a cell whose name is less likely proposes no box
MOST_PROPOSALS = 3000
SAME_OBJECT = 0.5  # the IoU from which two boxes of one name are one
MOST_OBJECTS = 100  # in an image, as COCO scores
LEAST_AGREEMENT = 0.25  # the IoU of a cell's box with that of the object that it joins
MASK_THRESHOLD = 0.3


class Found(NamedTuple):
    """One image's objects."""

    boxes: Tensor  # [objects, 4]
    names: Tensor  # each one's place among the names
    scores: Tensor
    chances: Tensor  # [objects, height, width]: that a cell belongs to it

    def masks(self, size: tuple[int, int]) -> Iterator[Array]:
        """Each is enlarged only where it can be, and stored column by column, as COCO's runs go."""
        down, across = map(_enlargement, self.chances.shape[1:], size)
        for chances in self.chances.cpu().numpy():
            rows = _extent(down @ chances.max(1) > MASK_THRESHOLD)
            columns = _extent(across @ chances.max(0) > MASK_THRESHOLD)
            mask = np.zeros(size, np.uint8, order="F")
            mask[rows, columns] = down[rows] @ chances @ across[columns].T > MASK_THRESHOLD
            yield mask


def _enlargement(cells: int, pixels: int) -> Array:
    """[pixels, cells]: a bilinear resize along one side, as a matrix."""
    return resize(torch.eye(cells)[None, None], (pixels, cells))[0, 0].numpy()


def _extent(marked: Array) -> slice:
    places = np.flatnonzero(marked)
    return slice(places[0], places[-1] + 1) if len(places) else slice(0)


class BoxHead(nn.Module):
    """[B, 5, height, width]: how far a cell is from its box's four sides, and the logit of that box's IoU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.ReLU())
        self.last = nn.Conv2d(width, 5, 1)

    def forward(self, features: Tensor) -> Tensor:
        logs, quality = self.last(self.hidden(features)).float().split(4, 1)
        return torch.cat([USUAL_REACH * logs.clamp(max=MOST_LOG_REACH).exp(), quality], 1)


def boxes_of(reaches: Tensor) -> Tensor:
    """[..., height, width, 4], from the distances [..., 4, height, width] of each cell's middle to the sides."""
    middles = cell_middles(reaches.shape[-2:], reaches.device)
    before, after = reaches.movedim(-3, -1).chunk(2, -1)
    return torch.cat([middles - before, middles + after], -1)


def cell_middles(size: Sequence[int], device: torch.device | None = None) -> Tensor:
    """[height, width, 2], as x and y."""
    down, across = ((torch.arange(side, device=device) + 0.5) / side for side in size)
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)


def box_loss(output: Tensor, reaches: Tensor) -> Tensor:
    """GIoU's, over the cells of objects, in which each object counts about the same. `reaches` is NaN elsewhere."""
    output = resize(output, reaches.shape[-2:])
    known = ~reaches[:, 0].isnan()
    ours = boxes_of(output[:, :4])[known]
    theirs = boxes_of(reaches)[known]
    misses = ops.generalized_box_iou_loss(ours, theirs)
    doubts = F.binary_cross_entropy_with_logits(output[:, 4][known], (1 - misses.detach()).clamp(0), reduction="none")
    weights = ops.box_area(theirs).clamp_min(1e-4).reciprocal()
    return (weights * (misses + doubts)).sum() / weights.sum().clamp_min(1)


def find_objects(output: Tensor, logits: Tensor) -> Found:
    """For one image's `BoxHead` output, and its names' logits on the same cells."""
    boxes = boxes_of(output[:4]).flatten(0, 1).clamp(0, 1)
    chances = logits.flatten(1).sigmoid()
    best, names = chances.max(0)
    scores = best * output[4].flatten().sigmoid()
    proposals = scores.where(best > FAINTEST, 0).topk(min(MOST_PROPOSALS, int((best > FAINTEST).sum()))).indices
    kept = proposals[ops.batched_nms(boxes[proposals], scores[proposals], names[proposals], SAME_OBJECT)]
    kept = kept[:MOST_OBJECTS]
    agreement = ops.box_iou(boxes[kept], boxes)  # [objects, cells]
    members = agreement > LEAST_AGREEMENT
    claimed = chances[names[kept]] * members * _strongest_of_its_name(agreement * scores[kept, None], names[kept])
    # A box is a stray if most of the cells that agree with it have another name, or join another object.
    shares = claimed.sum(1) / (best * members).sum(1).clamp_min(1e-6)
    return Found(boxes[kept], names[kept], scores[kept] * shares, claimed.unflatten(1, logits.shape[1:]))


def _strongest_of_its_name(claims: Tensor, names: Tensor) -> Tensor:
    """For each object's claim to each cell."""
    strongest = torch.zeros_like(claims, dtype=torch.bool)
    for name in names.unique():
        strongest[names == name] = claims[names == name] == claims[names == name].amax(0)
    return strongest
