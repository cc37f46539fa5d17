"""Masks from `segment` that a user has corrected in an image editor or in LabelMe."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.label import Label, palette_table
from unidense_pl.labels.mask_classes import distinct
from unidense_pl.labels.matching import listed
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.labels.rasters.raster import Array, Picture
from unidense_pl.labels.support import load_label
from unidense_pl.language.names import plain
from unidense_pl.predictor.ledger import Ledger
from unidense_pl.predictor.output_files import is_unchanged, read_mark
from unidense_pl.predictor.output_folder import EARLIER, POLYGONS, PREVIEWS

MOST_STRAY = 0.05  # of a mask's pixels may have no class's colour, as where a soft brush has blended two


def read_corrections(
    images: Path, labels: Path, encoding: ClassEncoding, say: Callable[[str], None]
) -> dict[Path, Label]:
    """For each image that has one, with the ids of `encoding`. A file that is as `segment` left it is none."""
    assert encoding.names
    pairs = find_pairs(images, images, labels)
    corrected = {}
    for image, source in zip(pairs.images, pairs.labels, strict=True):
        if not _is_untouched(source):
            label = load_label(source)
            ids = _by_name(label, encoding.names) if isinstance(source, Drawing) else _by_colour(label, encoding)
            corrected[Path(str(image))] = Label(label.name, ids[..., None], names=dict(enumerate(encoding.names)))
    lonely = [file for file in pairs.unpaired if _is_users_label(file, images)]
    for remark in [*pairs.remarks, *([f"Left out, having no image: {listed(lonely)}"] if lonely else [])]:
        say(remark)
    say(f"Corrected labels in {labels}: {len(corrected)}.")
    return corrected


def _is_untouched(source: Picture | Drawing) -> bool:
    if isinstance(source, Drawing):
        outs = (folder.parent for folder in source.file.parents if folder.name == POLYGONS)
        return any(not Ledger(out, "").is_users(source.file) for out in outs)
    assert isinstance(source, Path)
    mark = read_mark(source)
    return mark is not None and is_unchanged(source, mark)


def _is_users_label(file: object, images: Path) -> bool:
    if not isinstance(file, Path):
        return True
    return not file.is_relative_to(images) and not {PREVIEWS, EARLIER} & set(file.parts) and not read_mark(file)


def _by_name(label: Label, names: list[str]) -> Array:
    assert label.names is not None
    ids = np.full(label.pixels.shape[:2], np.nan, np.float32)
    for number, name in label.names.items():
        drawn = label.pixels[..., 0] == number
        if drawn.any():
            if plain(name) not in names:
                raise UserError(f"{label.name} has the class {name!r}. Add it to --classes, or rename it.")
            ids[drawn] = names.index(plain(name))
    return ids


def _by_colour(label: Label, encoding: ClassEncoding) -> Array:
    """An editor may keep the palette, number it anew, or save colours. A mask with neither holds ids."""
    count = len(encoding.codes)
    colours = palette_table(encoding.palette)[:count]
    pixels = label.pixels
    if label.palette is not None and not np.array_equal(palette_table(label.palette)[:count], colours):
        pixels = palette_table(label.palette)[pixels[..., 0]]
    if pixels.shape[2] not in (1, 3):
        raise UserError(f"{label.name} has {pixels.shape[2]} bands. Save it as a PNG of ids or colours.")
    codes = colours if pixels.shape[2] == 3 else np.arange(count)[:, None]
    values, places, counts = distinct(pixels)
    matches = (values[:, None] == codes).all(2)
    if (matches.sum(1) > 1).any():
        raise UserError(f"{label.name} has a colour that several classes share. Save it with its palette, as it was.")
    stray = ~matches.any(1)
    if counts[stray].sum() > MOST_STRAY * counts.sum():
        commonest = show(values[stray][counts[stray].argmax()].tolist())
        raise UserError(
            f"{label.name} has {commonest}, which is no class's id or colour. Correct the masks that `segment` writes "
            "for the same --classes, and save them as PNG."
        )
    return np.where(stray, np.nan, matches.argmax(1)).astype(np.float32)[places]
