"""One image's shapes from any labelling tool, and the names of their classes."""

import math
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.label import Label
from unidense_pl.labels.rasters.raster import MAX_PIXELS, Array, Raster, Size, Window

BACKGROUND = "background"
UNNAMED = "object"  # the class of shapes that have none
UNLABELLED = math.nan  # the id of a shape that covers something without saying which pixels are what


@dataclass(frozen=True, eq=False)
class Drawing(ABC):
    """What none of its shapes covers is the background."""

    file: Path
    image: PurePosixPath  # the name to pair it by
    size: Size | None  # None until `on` has been told of its image
    shapes: list[tuple[float, Any]]  # each with its id
    names: dict[int, str]
    background: int

    def __str__(self) -> str:
        return str(self.file) if self.image.suffix == self.file.suffix else f"{self.image} in {self.file}"

    def on(self, image: Raster) -> "Drawing":
        """For the formats whose coordinates need the image's size or place."""
        return replace(self, size=image.size)

    @abstractmethod
    def paint(self, size: Size) -> Array:
        """For each pixel, the place from 1 of the topmost of `shapes` there, or 0."""

    def draw(self) -> Label:
        assert self.size is not None
        if math.prod(self.size) > MAX_PIXELS:
            raise UserError(f"{self} is drawn on over {MAX_PIXELS // 10**6} megapixels. Give GeoJSON or a TIFF mask.")
        with parsing(self):
            topmost = self.paint(self.size)
        dtype = np.float32 if max(map(abs, self.names)) < 2**24 else np.float64
        ids = np.array([self.background, *(number for number, _ in self.shapes)], dtype)
        return Label(str(self), ids[topmost][..., None], names=self.names, objects=self.objects(topmost))

    def draw_within(self, window: Window) -> Label:
        return self.draw().within(window)

    def objects(self, topmost: Array) -> Array:
        """From what `paint` gives. By default each shape is an object."""
        return topmost


class Drawings(NamedTuple):
    drawings: Sequence[Drawing]
    remarks: Sequence[str] = ()  # on whatever was left out or merged


@contextmanager
def parsing(source: object) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"cannot read {source}: it lacks {error}. Export it again.") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise UserError(f"cannot read {source}: {error}. Export it again.") from error


def name_key(name: str) -> str:
    """The same for names that differ only in case, spacing or Unicode form."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return BACKGROUND if key == "_background_" else key


def spellings(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """One spelling for each key, and a remark on those that had several."""
    variants = defaultdict(set)
    for name in names:
        variants[name_key(name)].add(unicodedata.normalize("NFC", name.strip()))
    merged = [" and ".join(map(repr, sorted(spelled))) for spelled in variants.values() if len(spelled) > 1]
    remarks = [f"Taken for one class each: {'; '.join(merged)}."] if merged else []
    return {key: max(spelled) for key, spelled in variants.items()}, remarks  # the last in order is in lower case


def number_names(used: Iterable[str]) -> tuple[dict[int, str], dict[str, float], list[str]]:
    """For tools that have no ids: 0 is the background, and the rest are sorted. Also each key's id, and remarks."""
    spelled, remarks = spellings(used)
    spelled.pop(BACKGROUND, None)
    names = dict(enumerate([BACKGROUND, *sorted(spelled.values())]))
    return names, {name_key(name): float(number) for number, name in names.items()}, remarks


def keep_ids(names: dict[int, str], used: set[int]) -> tuple[dict[int, str], dict[int, int], int, list[str]]:
    """For tools that have ids: their names, what each id becomes, the background's id, and remarks.

    Classes of one name share the lowest of their ids that is in use.
    """
    spelled, remarks = spellings(name for number, name in names.items() if number in used)
    first: dict[str, int] = {}
    for number in sorted(names, key=lambda number: (number not in used, number)):
        first.setdefault(name_key(names[number]), number)
    becomes = {number: first[name_key(name)] for number, name in names.items()}
    background = first.get(BACKGROUND, max(names) + 1 if 0 in used else 0)
    kept = {number: spelled.get(key, names[number]) for key, number in first.items()}
    return kept | {background: BACKGROUND}, becomes, background, remarks


def with_common_ids(drawings: Sequence[Drawing]) -> Sequence[Drawing]:
    """Drawings that were read apart may number their classes differently. Then all get ids by name."""
    if all(drawing.names == drawings[0].names for drawing in drawings):
        return drawings
    names, ids, _ = number_names({name for drawing in drawings for name in drawing.names.values()})

    def renumbered(drawing: Drawing) -> Drawing:
        shapes = [(n if math.isnan(n) else ids[name_key(drawing.names[int(n)])], shape) for n, shape in drawing.shapes]
        return replace(drawing, shapes=shapes, names=names, background=0)

    return list(map(renumbered, drawings))


def counted(cases: Sequence[object], what: str) -> list[str]:
    """A remark, if there is any such case."""
    return [f"{what}: {len(cases)}, such as {cases[0]}."] if cases else []
