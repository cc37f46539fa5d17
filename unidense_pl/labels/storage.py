"""One form for a set of label files that were saved in several: palette indices, colours, or grey."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import show
from unidense_pl.labels.label import Label, palette_table
from unidense_pl.labels.mask_classes import Code
from unidense_pl.labels.rasters.raster import Array


@dataclass(frozen=True)
class Form:
    channels: int
    palette: list[int] | None = None  # if so, labels are its indices
    palettes: tuple[tuple[int, ...], ...] = ()  # otherwise, those of files that were turned into colours

    @classmethod
    def of(cls, labels: Sequence[Label]) -> "Form":
        """Indices if every file gives them the same colours; otherwise colours, or one channel if all are grey."""
        # A file of zeros without a palette fits any form, so it has no say unless all are like that.
        telling = [label for label in labels if label.palette is not None or label.pixels.any()]
        labels = telling or labels
        palette = _shared_palette(labels)
        if palette is not None:
            return cls(1, palette)

        maps = [_without_palette(label) for label in labels]
        if all(map(_is_grey, maps)):
            return cls(1)
        widest = max(range(len(maps)), key=lambda index: maps[index].shape[2])
        channels = maps[widest].shape[2]
        for label, pixels in zip(labels, maps, strict=True):
            if pixels.shape[2] != channels:
                raise UserError(
                    f"{label.name} has {pixels.shape[2]} channel(s) and {labels[widest].name} has {channels}. "
                    "Save all labels in the same way."
                )
        palettes = {tuple(label.palette) for label in labels if label.palette}
        return cls(channels, palettes=tuple(palettes))

    def conform(self, label: Label) -> Array:
        if self.palette is not None:
            return label.pixels[..., :1].astype(np.uint8, copy=False)
        pixels = _without_palette(label)
        kept = self.channels if pixels.shape[2] >= self.channels else 1  # with too few, the first is repeated
        return np.broadcast_to(pixels[..., :kept], (*pixels.shape[:2], self.channels))

    def stored(self, code: Code) -> list[Code]:
        """A value or colour that the user named, as labels of this form hold it."""
        if len(code) == 1 and self.palettes and code[0] in range(256):
            index = int(code[0])
            colours = {tuple(palette_table(palette)[index].tolist()) for palette in self.palettes}
            return sorted(colours)
        if len(code) == 1:
            return [code * self.channels]
        if self.palette is not None:
            has_colour = (palette_table(self.palette) == code).all(1)
            return [(float(index),) for index in np.flatnonzero(has_colour)]
        if self.channels != 3 and len(set(code)) > 1:
            raise UserError(f"--ignore names the colour {show(code)}, but the labels are not in colour. Give a number.")
        return [code if self.channels == 3 else code[:1] * self.channels]


def _shared_palette(labels: Sequence[Label]) -> list[int] | None:
    """One palette for all, if each has one, indices and colours go one to one, and not every colour is grey."""
    if any(label.palette is None for label in labels):
        return None
    used = {
        (int(index), tuple(palette_table(label.palette)[index].tolist()))
        for label in labels
        for index in np.unique(label.pixels)
    }
    indices = {index for index, _ in used}
    colours = {colour for _, colour in used}
    one_to_one = len(used) == len(indices) == len(colours)
    grey = all(red == green == blue for red, green, blue in colours)
    if grey or not one_to_one:
        return None
    merged = palette_table(labels[0].palette)
    for index, colour in used:
        merged[index] = colour
    return merged.ravel().tolist()


def _without_palette(label: Label) -> Array:
    pixels = label.pixels if label.palette is None else palette_table(label.palette)[label.pixels[..., 0]]
    return pixels.astype(np.uint8) if pixels.dtype == bool else pixels


def _is_grey(pixels: Array) -> bool:
    if pixels.shape[2] != 3:
        return pixels.shape[2] == 1
    return all(np.array_equal(pixels[..., 0], pixels[..., other], equal_nan=True) for other in (1, 2))
