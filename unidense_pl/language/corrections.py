"""Masks from `segment` that a user has corrected in an image editor or in LabelMe."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.coco import CocoDrawing
from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.label import Label, palette_table
from unidense_pl.labels.listing import base_of, list_files
from unidense_pl.labels.mask_classes import distinct
from unidense_pl.labels.matching import listed
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.labels.rasters.raster import Array
from unidense_pl.labels.support import load_label
from unidense_pl.language.legends import has_other_names
from unidense_pl.language.names import plain
from unidense_pl.predictor.ledger import Ledger
from unidense_pl.predictor.output_files import is_unchanged, read_mark
from unidense_pl.predictor.output_folder import POLYGONS, PREVIEWS

NEAR = 12  # a colour that is off by no more in any channel is the class's
FRINGE = np.ones((5, 5), bool)  # other colours that fill no such square are where a soft brush has blended two

Say = Callable[[str], None]


def read_corrections(images: Path, labels: Path, encoding: ClassEncoding, say: Say) -> dict[Path, Label]:
    """For each image that has one, with the ids of `encoding`."""
    assert encoding.names
    corrected: dict[Path, Label] = {}
    for image, source in _changed(images, labels, say):
        label = load_label(source)
        if image in corrected:
            raise UserError(f"both {corrected[image].name} and {label.name} were changed. Move one of them away.")
        if isinstance(source, Drawing):
            ids = _by_name(label, encoding.names)
        else:
            _check_same_names(source, labels, encoding.names[1:])
            ids = _by_colour(label, encoding)
        corrected[image] = Label(label.name, ids[..., None], names=dict(enumerate(encoding.names)))
    if not corrected:
        raise UserError(f"all of {labels} is as `segment` left it. Save your corrections there, or leave out --labels.")
    say(f"Corrected labels in {labels}: {len(corrected)}.")
    return corrected


def _changed(images: Path, labels: Path, say: Say) -> Iterator[tuple[Path, Any]]:
    """Each image with its mask or its drawing, unless that is as `segment` left it."""
    has_polygons = list_files(labels / POLYGONS, [".json", ".geojson"])
    for place in [labels, labels / POLYGONS] if has_polygons else [labels]:
        pairs: Any = find_pairs(images, images, place)
        for remark in pairs.remarks:
            say(remark)
        if lonely := [file for file in pairs.unpaired if _is_users_label(file, images, place)]:
            say(f"Left out, having no image: {listed(lonely)}")
        for image, source in zip(pairs.images, pairs.labels, strict=True):
            is_unlabelled = isinstance(source, CocoDrawing) and not source.shapes  # an export lists every image
            if not is_unlabelled and not _is_untouched(source):
                yield image, source


def _is_untouched(source: Path | Drawing) -> bool:
    if isinstance(source, Drawing):
        outs = (folder.parent for folder in source.file.parents if folder.name == POLYGONS)
        return any(not Ledger(out, "").is_users(source.file) for out in outs)
    mark = read_mark(source)
    return mark is not None and is_unchanged(source, mark)


def _is_users_label(file: Path | Drawing, images: Path, labels: Path) -> bool:
    if isinstance(file, Drawing):
        return not _is_untouched(file)
    return labels != images and file.is_relative_to(labels) and not read_mark(file)


def _check_same_names(mask: Path, labels: Path, names: list[str]) -> None:
    """A colour stands for a place among the names. An editor may drop a mask's mark, but its preview has one too."""
    folder = base_of(labels)
    mark = read_mark(mask) or read_mark(folder / PREVIEWS / mask.relative_to(folder).with_suffix(".png"))
    if mark and mark.task and has_other_names(mark.task, names):
        raise UserError(
            f"{mask} was made with other --classes, so its colours mean other names. Give the same ones in the same "
            "order, with any new ones at the end."
        )


def _by_name(label: Label, names: list[str]) -> Array:
    assert label.names is not None
    ids = np.full(label.pixels.shape[:2], np.nan, np.float32)
    for number, name in label.names.items():
        drawn = label.pixels[..., 0] == number
        if drawn.any():
            if plain(name) not in names:
                raise UserError(f"{label.name} has the class {name!r}. Add it to the end of --classes, or rename it.")
            ids[drawn] = names.index(plain(name))
    return ids


def _by_colour(label: Label, encoding: ClassEncoding) -> Array:
    """An editor may keep the palette, number it anew, or save colours. A mask with neither holds ids."""
    count = len(encoding.codes)
    colours = palette_table(encoding.palette)[:count].astype(np.int16)
    pixels = label.pixels
    if label.palette is not None and not np.array_equal(palette_table(label.palette)[:count], colours):
        pixels = palette_table(label.palette)[pixels[..., 0]]
    if pixels.shape[2] not in (1, 3):
        raise UserError(f"{label.name} has {pixels.shape[2]} bands. Save it as a PNG of ids or colours.")
    codes, slack = (colours, NEAR) if pixels.shape[2] == 3 else (np.arange(count)[:, None], 0)
    values, places, _ = distinct(pixels)
    matches = np.stack([abs(values - code).max(1) <= slack for code in codes], 1)
    if (matches.sum(1) > 1).any():
        raise UserError(f"{label.name} has a colour that several classes share. Save it with its palette, as it was.")
    ids = np.where(matches.any(1), matches.argmax(1), np.nan).astype(np.float32)[places]
    if (solid := ndimage.binary_erosion(np.isnan(ids), FRINGE)).any():
        raise UserError(
            f"{label.name} has {show(pixels[solid][0].tolist())}, which is no class's id or colour. Paint in the "
            "colours that `segment` prints, and save as PNG."
        )
    return ids
