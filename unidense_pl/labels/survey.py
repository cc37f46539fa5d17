"""Checking and understanding all of a user's labelled images at once, in memory that does not grow with them."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from statistics import median

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.bands import DARKER, Bands
from unidense_pl.labels.encodings import ObjectEncoding, show
from unidense_pl.labels.images import Exposure, exposure, open_image
from unidense_pl.labels.inference import MAX_CLASSES, NO_MARKER, ignoring, understand
from unidense_pl.labels.label import Label
from unidense_pl.labels.mask_classes import HUGE, Code, distinct, known_pixels
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.raster import MAX_BYTES, Picture, Piece, Raster, Size, is_a_stack, name_of
from unidense_pl.labels.storage import Form
from unidense_pl.labels.support import LabelSource, Layout, Support, Zoned, load_label
from unidense_pl.labels.zoning import Zoning

SAMPLE_PIXELS = 2**20  # of one label
ALL_SAMPLE_PIXELS = 2**25
RUN = 8  # the sample keeps this many neighbouring rows and columns together, so that thin lines stay lines
PIECE_SIDE = 8192  # a scene that is too large to read whole is taken in pieces of up to this


def read_support(pairs: Pairs, kind: str | None, ignore: list[Code] | None, bands: Bands | None = None) -> Support:
    """`bands` are those of a task that is already learned."""
    images = []
    labels = []
    samples = []
    layouts = []
    exposures = []
    for image, source, raster, pieces in _whole_or_in_pieces(pairs):
        label = load_label(source)
        check_shapes(image, raster.size, label.name, label.pixels.shape)
        _check_same_place(raster, label)
        if raster.paged and label.paged and raster.pixels.shape[2] == label.pixels.shape[2] > 1:
            raise is_a_stack(raster.name)
        images.append(image)
        labels.append(source)
        samples.append(_sample(label, min(SAMPLE_PIXELS, ALL_SAMPLE_PIXELS // (pieces * len(pairs.images)))))
        layouts.append(Layout(raster.size, raster.pixel_size))
        if bands is None:
            exposures.append(exposure(raster)._replace(sample=np.empty(0)))

    form = Form.of(samples)
    ignored = [code for named in ignore or () if named != NO_MARKER for code in form.stored(named)]
    wary = NO_MARKER not in (ignore or ())
    declared, remark = _declared_nodata(samples, form, ignored) if wary else ([], "")
    ignored += declared
    encoding = understand(samples, form, kind, ignored, wary)
    sources: Sequence[LabelSource] = labels
    if isinstance(encoding, ObjectEncoding):
        zoning = Zoning.of(samples, form, ignored)
        sources = [Zoned(source, zoning) for source in labels]
        samples = list(map(zoning, samples))
        remark = f" Ignoring {', '.join(map(show, ignored))}.{remark}" if ignored else remark
        form, ignored = Form(1), []
    elif kind is None and any(map(_has_touching_shapes, samples)):
        remark += " Shapes of one class that touch become one area; --kind objects would count each."
    thinned = [form.conform(sample)[::3, ::3] for sample in samples]
    asked = wary and encoding.kind in ("values", "soft") and (0,) * form.channels not in ignored
    return Support(
        images,
        sources,
        form,
        encoding,
        ignore,
        ignored,
        bands or Bands.of(exposures),
        typical_size([layout.size for layout in layouts]),
        patchy=any(seen.holed for seen in exposures),
        unlabelled=float(np.mean([np.isnan(encoding.encode(pixels, ignored)).mean() for pixels in thinned])),
        zeros=float(np.mean([1 - pixels.any(2).mean() for pixels in thinned])) if asked else 0,
        remark=remark + _odd_depth(exposures),
        layouts=layouts,
    )


def typical_size(sizes: Sequence[Sequence[float]]) -> Size:
    side = median((height * width) ** 0.5 for height, width in sizes)
    stretch = median(width / height for height, width in sizes) ** 0.5
    return max(1, round(side / stretch)), max(1, round(side * stretch))


def _has_touching_shapes(label: Label) -> bool:
    if label.objects is None:
        return False
    left, right = label.objects[:, :-1], label.objects[:, 1:]
    same_class = (label.pixels[:, :-1] == label.pixels[:, 1:])[..., 0]
    return bool((same_class & (left != right) & (left > 0) & (right > 0)).any())


def _whole_or_in_pieces(pairs: Pairs) -> Iterator[tuple[Picture, Picture | Drawing, Raster, int]]:
    """Each image or piece with its label and its pixels, and the number of pieces that its scene has."""
    for image, label in zip(pairs.images, pairs.labels, strict=True):
        raster = open_image(image)
        if not raster.is_large:
            yield image, label, raster, 1
            continue
        label_size = label.size if isinstance(label, Drawing) else open_raster(label).size
        if label_size != raster.size:
            raise UserError(f"{raster.name} is read in pieces, so its label {name_of(label)} needs the same size.")
        pixel_bytes = raster.pixels.shape[2] * raster.pixels.dtype.itemsize
        most = min(PIECE_SIDE, (MAX_BYTES / 4 / pixel_bytes) ** 0.5)
        edges = (np.linspace(0, side, math.ceil(side / most) + 1).astype(int).tolist() for side in raster.size)
        windows = list(product(*([slice(*ends) for ends in pairwise(axis)] for axis in edges)))
        for rows, columns in windows:
            piece = Piece(image, (rows, columns))
            yield piece, Piece(label, piece.window), raster.crop(piece.window), len(windows)


def _declared_nodata(samples: Sequence[Label], form: Form, ignored: list[Code]) -> tuple[list[Code], str]:
    """The codes that the label files themselves mark as "no data", and a remark on them."""
    tagged = [sample for sample in samples if sample.nodata is not None]
    owners = {sample.nodata: sample for sample in tagged if sample.nodata is not None and abs(sample.nodata) < HUGE}
    for sample, (value, owner) in product(tagged, owners.items()):
        if sample.nodata != value and (sample.pixels == value).all(2).any():
            raise UserError(
                f"{show([value])} means 'no data' in {owner.name} and is data in {sample.name}. Give all labels the "
                "same nodata value."
            )
    declared = [code for value in owners for code in form.stored((value,)) if code not in ignored]
    if not declared:
        return [], ""
    words = ", ".join(map(show, declared))
    maps = map(form.conform, samples)
    rest = np.concatenate([pixels[known_pixels(pixels, ignored + declared)] for pixels in maps])
    if len(rest) and (rest == rest[0]).all() and list(owners) == [0]:  # as a GIS writes a mask of one class
        return [], f" The labels' nodata value, {words}, is taken for the background, since one class is all the rest."
    return declared, f" The labels' nodata value is {words}; if that is data, pass {ignoring(ignored, 'none')} too."


def check_shapes(image: Picture, shape: Sequence[int], label: str, label_shape: Sequence[int]) -> None:
    """A label may have another size than its image, but not other proportions."""
    height, width = label_shape[:2]
    if abs(shape[1] * height - shape[0] * width) > max(*shape[:2], height, width):
        raise UserError(
            f"{name_of(image)} is {shape[1]} x {shape[0]} and its label {label} is "
            f"{width} x {height}. Give both the same shape and orientation."
        )


def _check_same_place(image: Raster, label: Label) -> None:
    if image.place is None or label.place is None or None in (image.place.transform, label.place.transform):
        return
    corners = np.array([[0, 1, 0], [0, 0, 1]])
    height, width, _ = label.pixels.shape
    on_ground = label.place.transform @ tuple(corners * [[width], [height]])
    in_image = np.array(~image.place.transform @ on_ground)
    slack = 2 * max(1, image.size[0] / height)  # in the image's pixels
    if abs(in_image - corners * [[image.size[1]], [image.size[0]]]).max() > slack:
        raise UserError(
            f"{label.name} covers other ground than {image.name}. Put it on the image's grid, as gdalwarp does; or if "
            "their pixels do match, save it without a place."
        )


def _odd_depth(exposures: Sequence[Exposure]) -> str:
    """A remark on an image that is far darker throughout than another of its type."""
    for dtype in sorted({seen.dtype for seen in exposures} - {"uint8"}):
        alike = sorted((seen for seen in exposures if seen.dtype == dtype), key=lambda seen: seen.tones[1])
        darkest = alike[0]
        brightest = alike[-1]
        if darkest.tones[1] > 0 and (2 * DARKER * darkest.tones <= brightest.tones).all():
            return f" {darkest.name} is far darker than {brightest.name}; check that they have the same bit depth."
    return ""


def _sample(label: Label, most: int) -> Label:
    """About `most` of its pixels, which include every id or colour of a mask, however rare."""
    pixels = label.pixels
    every = (pixels.shape[0] * pixels.shape[1] / most) ** 0.5
    if every <= 1:
        return label
    rows, columns = (np.arange(side) // RUN % every < 1 for side in pixels.shape[:2])
    changed = (pixels[:, 1:] != pixels[:, :-1]).any(2)
    if pixels.shape[2] in (1, 3) and 0 < changed.sum() <= SAMPLE_PIXELS:
        changes = np.argwhere(changed)
        _, kinds, _ = distinct(np.nan_to_num(pixels[changes[:, 0], changes[:, 1] + 1][None]).astype(np.int64))
        firsts = changes[np.unique(kinds, return_index=True)[1]]  # where each value first appears
        if len(firsts) <= MAX_CLASSES:
            for row, column in firsts:
                rows[row : row + 2 * RUN] = True
                columns[max(0, column - RUN) : column + 2 * RUN] = True
    objects = None if label.objects is None else label.objects[rows][:, columns]
    return label._replace(pixels=pixels[rows][:, columns], objects=objects)
