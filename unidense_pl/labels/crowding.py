"""Crowded copies of images of objects. Ten images seldom show enough objects that touch to teach how to part them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.objects import at_edge, classes_of, zones_of
from unidense_pl.labels.rasters.raster import Array, Raster, Size, Window, capped, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import Support

MOST_COPIES = 8
MOST_ORIGINALS = 30  # more images than this show enough objects that touch
MOST_SIDE = 1024  # of a copy, as that of a square of its area
PASTES = range(40, 401)  # are tried in a copy: as many as it has objects, within this range
MOST_COVER = 0.5  # the share of a copy that objects may fill
MOST_HIDDEN = 0.2  # the share of a pasted object that may lie behind others
HALO = 2.0  # in pixels, over which its surroundings fade into the new ones
STRIDES = 32  # in which an object slides away from its neighbour


class Cutting(NamedTuple):
    """One object with a margin around it."""

    pixels: Array
    inside: Array
    opacity: Array
    class_number: int


class Canvas(NamedTuple):
    pixels: Array  # [height, width, bands]
    ids: Array
    classes: Array  # each pixel's class number, with 0 for the background
    known: Array


def with_crowds(support: Support, originals: int, seed: int) -> Support:
    """The support, and after it copies of its first `originals` images. Each is held out with its original."""
    if not isinstance(support.encoding, ObjectEncoding) or originals > MOST_ORIGINALS:
        return support
    rng = np.random.default_rng(seed)
    images, labels, groups = list(support.images), list(support.labels), list(support.groups)
    for index in rng.permutation(originals).tolist():
        canvas = _canvas(support, index, support.encoding.rim)
        if _crowd(canvas, rng):
            images.append(_scene(canvas, support.scene(index)))
            labels.append(_label(canvas, support.encoding.rim))
            groups.append(support.groups[index])
        if len(images) == len(support) + MOST_COPIES:
            break
    return replace(support, images=images, labels=labels, given_groups=groups)


def _canvas(support: Support, index: int, rim: int) -> Canvas:
    scene = replace(support.scene(index), view=None)
    size = capped(scene.size, MOST_SIDE)
    ids, zones = nearest(support.truth(index), size).transpose(2, 0, 1)
    known = ~np.isnan(zones)
    if (holes := scene.holes()) is not None:
        known &= ~nearest(holes, size)
    ids = np.where(known, ids, 0).astype(np.int32)
    classes = classes_of(ids, np.nan_to_num(zones).astype(np.uint8), rim)[ids]
    return Canvas(scene.tensor(size)[0].permute(1, 2, 0).numpy().copy(), ids, classes, known)


def _crowd(canvas: Canvas, rng: np.random.Generator) -> bool:
    """Pastes the canvas's whole objects against its others. Returns whether any found room."""
    boxes = {number: box for number, box in enumerate(ndimage.find_objects(canvas.ids), 1) if box is not None}
    whole = rng.permutation(np.setdiff1d(list(boxes), at_edge(canvas.ids)))[: PASTES[-1]]
    cuttings = [_cut(canvas, number, boxes[number]) for number in whole]
    if not cuttings:
        return False
    neighbours = list(boxes.values())
    for _ in range(min(max(len(boxes), PASTES[0]), PASTES[-1])):
        if np.count_nonzero(canvas.ids) > MOST_COVER * canvas.ids.size:
            break
        cutting = cuttings[rng.integers(len(cuttings))]
        place = _place_against(neighbours[rng.integers(len(neighbours))], cutting, canvas, rng)
        if place is not None:
            _paste(cutting, place, canvas, number=max(boxes) + len(neighbours))
            neighbours.append(place)
    return len(neighbours) > len(boxes)


def _cut(canvas: Canvas, number: int, box: Window) -> Cutting:
    margin = math.ceil(HALO) + 1
    around = tuple(slice(max(0, side.start - margin), side.stop + margin) for side in box)
    inside = canvas.ids[around] == number
    opacity = (1 - (ndimage.distance_transform_edt(~inside) - 1) / HALO).clip(0, 1)
    opacity[(canvas.ids[around] > 0) & ~inside] = 0
    return Cutting(canvas.pixels[around].copy(), inside, opacity[..., None], int(canvas.classes[around][inside][0]))


def _place_against(neighbour: Window, cutting: Cutting, canvas: Canvas, rng: np.random.Generator) -> Window | None:
    """Slides it out from the neighbour's middle until little of it is hidden."""
    size = np.array(cutting.inside.shape)
    start = np.array([(side.start + side.stop) / 2 for side in neighbour]) - size / 2
    reach = (max(side.stop - side.start for side in neighbour) + size.max()) / 2
    angle = rng.uniform(0, 2 * math.pi)
    allowed = rng.uniform(0, MOST_HIDDEN)
    for distance in np.linspace(0, reach, STRIDES):
        corner = (start + distance * np.array([math.sin(angle), math.cos(angle)])).round().astype(int)
        place = slice(corner[0], corner[0] + size[0]), slice(corner[1], corner[1] + size[1])
        fits = corner.min() >= 0 and (corner + size <= canvas.ids.shape).all()
        if fits and ((canvas.ids[place] > 0) | ~canvas.known[place])[cutting.inside].mean() <= allowed:
            return place
    return None


def _paste(cutting: Cutting, place: Window, canvas: Canvas, number: int) -> None:
    free = (canvas.ids[place] == 0) & canvas.known[place]
    opacity = cutting.opacity * free[..., None]
    canvas.pixels[place] += opacity * (cutting.pixels - canvas.pixels[place])
    canvas.ids[place][cutting.inside & free] = number
    canvas.classes[place][cutting.inside & free] = cutting.class_number


def _scene(canvas: Canvas, original: Scene) -> Scene:
    """Its pixels are from 0 to 1 already."""
    count = original.bands.count
    bands = replace(original.bands, low=[0.0] * count, high=[1.0] * count, partial=False)
    view: Size | None = None
    if original.view is not None:
        sides = zip(original.view, canvas.ids.shape, original.size, strict=True)
        height, width = (round(whole * new / old) for whole, new, old in sides)
        view = height, width
    return Scene(Raster(original.raster.name, canvas.pixels), bands, view=view)


def _label(canvas: Canvas, rim: int) -> Label:
    zones = zones_of(canvas.ids, canvas.classes, rim)
    zones[~canvas.known] = np.nan
    return Label("a crowded copy", zones[..., None], objects=canvas.ids)
