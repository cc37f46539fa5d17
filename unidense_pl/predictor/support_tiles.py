"""Choosing the scale to learn at, and cutting large labelled scenes into tiles of it."""

import math
from dataclasses import replace
from itertools import groupby
from statistics import median

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.rasters.raster import Array, Picture, Piece, Size, Window, capped, name_of
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import LabelSource, Layout, Support, load_label
from unidense_pl.labels.survey import typical_size
from unidense_pl.predictor.scale import Scale
from unidense_pl.predictor.tiling import covering_windows

TOKENS = 64  # across a view. The labels' thin structures should fill one
# The least and the most side of a view. Maps and micrographs have no perspective, so a tile needs less around it.
CALIBRATED_SIDES = 448, 1792
OTHER_SIDES = 896, 4096
WORTH_CUTTING = 2  # an image is cut if it is over this many views wide
OUTLYING = 3  # times the typical side, either way
LEAST_TILES = 40  # are learned from, if there are that many
MOST_TILES = 200
SURVEY_SIDE = 2048  # of a label, to choose its tiles by


def learned_scale(support: Support, tile: int | None) -> Scale:
    """`tile` is the side of a view, or 0 for whole images."""
    sizes: list[tuple[float, float]] = [layout.size for layout in support.layouts]
    pixel_sizes = [layout.pixel_size for layout in support.layouts if layout.pixel_size]
    pixel_size = None
    if len(pixel_sizes) == len(sizes):
        pixel_size = median(down for down, _ in pixel_sizes), median(across for _, across in pixel_sizes)
        extents = np.multiply(sizes, pixel_sizes) / pixel_size
        sizes = list(map(tuple, extents.tolist()))
    image = typical_size(sizes)
    side = _useful_side(support, image, pixel_size is not None) if tile is None else tile
    view = (min(side, image[0]), min(side, image[1])) if side else image
    usual = [layout.size for layout in support.layouts if not _is_outlier(layout.size, image)] or [image]
    shorter, longer = zip(*map(sorted, usual), strict=True)
    return Scale(image, view, (min(shorter), max(shorter)), (min(longer), max(longer)), pixel_size, tiled=bool(side))


def _is_outlier(size: Size, typical: Size) -> bool:
    return not 1 / OUTLYING <= (math.prod(size) / math.prod(typical)) ** 0.5 <= OUTLYING


def _useful_side(support: Support, image: Size, calibrated: bool) -> int:
    """0 if the backbone sees enough of the labels' thin structures in a whole image."""
    native = math.prod(image) ** 0.5
    least, most = CALIBRATED_SIDES if calibrated else OTHER_SIDES
    in_pieces = any(isinstance(picture, Piece) for picture in support.images)
    needs_whole_view = not calibrated and support.encoding.kind in ("values", "normals")  # as depth does
    if not in_pieces and (needs_whole_view or native <= WORTH_CUTTING * least):
        return 0
    side = round(min(max(TOKENS * support.thickness * native, least), most))
    return side if in_pieces or native > WORTH_CUTTING * side else 0


def in_views(support: Support, scale: Scale) -> tuple[Support, str | None]:
    """With each image that is not one view cut into tiles or filled up, and what to say of that."""
    views = [_view(layout, scale) for layout in support.layouts]
    cut = [index for index, layout in enumerate(support.layouts) if views[index] != layout.size]
    if not cut:
        return support, _on_outliers(support, scale)
    tiles = []
    masses = []
    for index in cut:
        windows = covering_windows(support.layouts[index].size, views[index])
        tiles += [(index, window) for window in windows]
        masses += _masses(support, index, windows)
    most = min(max(LEAST_TILES, 2 * len(cut)), MOST_TILES)
    chosen = [tiles[number] for number in _choose(np.array(masses), most)]

    whole = sorted(set(range(len(support))) - set(cut))
    images: list[Picture | Scene] = [support.images[index] for index in whole]
    labels: list[LabelSource] = [support.labels[index] for index in whole]
    for index, own in groupby(chosen, key=lambda tile: tile[0]):
        scene = support.scene(index)
        label = load_label(support.labels[index])
        for _, window in own:
            images.append(detached(scene.crop(window, views[index])))
            labels.append(_label_within(label, window, scene.size))
    if not images:
        raise UserError("no pixel has both a label and data in its image. Check the files and --ignore.")
    height, width = scale.view
    remark = (
        f"Cut {len(cut)} of the images into tiles of {width} x {height}, and learning from {len(chosen)} of those "
        f"{len(tiles)}. --tile sets their side, and --tile 0 keeps images whole."
    )
    return replace(support, images=images, labels=labels, shape=scale.view, patchy=True, layouts=()), remark


def _on_outliers(support: Support, scale: Scale) -> str | None:
    sizes = zip(support.images, support.layouts, strict=True)
    odd = [image for image, layout in sizes if _is_outlier(layout.size, scale.image)]
    if not odd:
        return None
    return (
        f"Resized {len(odd)} images that are far from the usual size, such as {name_of(odd[0])}. If their pixels "
        f"have the same size as the others', pass --tile {max(64, *scale.image)} to keep them."
    )


def _view(layout: Layout, scale: Scale) -> Size:
    zoom = scale.zoom_by_pixel_size(layout.pixel_size)
    if zoom is None and not scale.tiled:
        return layout.size
    return scale.zoomed(layout.size, zoom or (1, 1))


def _masses(support: Support, index: int, windows: list[Window]) -> list[Array]:
    """For each window, its pixels of each class; or its labelled pixels, and how far they are from the usual value."""
    size = support.layouts[index].size
    small = capped(size, SURVEY_SIDE)
    encoded = support.label(index, small)[0].numpy()
    known = ~np.isnan(encoded).any(0)
    usual = np.median(encoded[:, known], 1, keepdims=True) if known.any() else 0
    masses = []
    for window in windows:
        rows, columns = _scaled(window, size, small)
        values = encoded[:, rows, columns][:, known[rows, columns]]
        if isinstance(support.encoding, ClassEncoding):
            masses.append(np.bincount(values[0].astype(int), minlength=len(support.encoding.codes)))
        else:
            masses.append(np.array([values.shape[1], abs(values - usual).sum()]))
    return masses


def _choose(masses: Array, most: int) -> list[int]:
    """Of the tiles with a label, half are those with most of the rare classes, and half are evenly spread."""
    worth = (masses / masses.sum(0).clip(min=1e-9)).sum(1)
    ranked = [number for number in np.argsort(-worth, kind="stable").tolist() if worth[number] > 0]
    if len(ranked) <= most:
        return sorted(ranked)
    rest = sorted(ranked[most // 2 :])
    spread = np.linspace(0, len(rest) - 1, most - most // 2).round().astype(int)
    return sorted([*ranked[: most // 2], *(rest[place] for place in spread)])


def _scaled(window: Window, size: Size, other: Size) -> Window:
    """The same part of a map of another size."""
    rows, columns = (
        slice(part.start * new // old, -(-part.stop * new // old))
        for part, old, new in zip(window, size, other, strict=True)
    )
    return rows, columns


def _label_within(label: Label, window: Window, image_size: Size) -> Label:
    height, width, _ = label.pixels.shape
    return label.within(_scaled(window, image_size, (height, width)))


def detached(tile: Scene) -> Scene:
    """A window of an array would keep all of the array in memory."""
    mask = None if tile.raster.mask is None else np.array(tile.raster.mask)
    return replace(tile, raster=replace(tile.raster, pixels=tile.raster.array.copy(), mask=mask))
