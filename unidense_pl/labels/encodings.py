"""What the numbers in a user's labels mean, and how predictions are put back into those numbers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.labels.label import palette_table
from unidense_pl.labels.mask_classes import Code, distinct, known_pixels
from unidense_pl.labels.objects import SPECK, Objects, objects_of
from unidense_pl.labels.rasters.raster import Array
from unidense_pl.tasks.rules import Range
from unidense_pl.tasks.task import Classes, Strengths, Values

LEAST_SHARE = 1e-4  # a rarer class counts as this common, which bounds its weight in the loss

Kind = Literal["classes", "objects", "values", "normals"]


@dataclass(frozen=True)
class ClassEncoding:
    codes: list[list[int]]  # for each class, its id or colour
    shares: list[float]
    palette: list[int] | None = None
    names: list[str] | None = None  # from a labelling tool's files
    kind: str = "classes"
    flippable = True

    @property
    def titles(self) -> list[str]:
        return [f"{show(code)} {self.names[n]}" if self.names else show(code) for n, code in enumerate(self.codes)]

    @property
    def distinct_names(self) -> list[str]:
        """The names if they tell the classes apart, and otherwise the titles."""
        return self.names if self.names and len(set(self.names)) == len(self.names) else self.titles

    @property
    def task(self) -> Classes:
        # The square root lifts rare classes, as mean IoU rewards, without flooding the image with them.
        weights = np.array(self.shares) ** -0.5
        return Classes(len(self.codes), tuple((weights / (weights @ self.shares)).tolist()))

    @property
    def suffix(self) -> str:
        return ".png" if self.table.dtype.kind == "u" else ".tif"

    def encode(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        """[H, W, 1] class numbers. A blended or stray value takes the nearest class."""
        values, inverse, _ = distinct(pixels)
        known = np.array([*self.codes, *(code for code in ignore if len(code) == values.shape[1])], np.float64)
        parts = np.array_split(values, len(values) // 4096 + 1)
        nearest = np.concatenate([self._nearest(part, known) for part in parts])
        numbers = np.where((nearest < len(self.codes)) & np.isfinite(values).all(1), nearest, np.nan)
        return numbers.astype(np.float32)[inverse][..., None]

    def _nearest(self, values: Array, codes: Array) -> Array:
        distances = abs(self._appearance(values)[:, None] - self._appearance(codes)).sum(2)
        return distances.argmin(1)

    def _appearance(self, codes: Array) -> Array:
        """A palette's indices are as near as their colours are."""
        if self.palette is None:
            return codes
        colours = palette_table(self.palette)[codes[:, 0].astype(int).clip(0, 255)]
        return np.hstack([colours, codes / 1024])  # the index itself only tells equal colours apart

    def describe(self) -> str:
        classes = (f"{title} ({share:.2%})" for title, share in zip(self.titles, self.shares, strict=True))
        return f"{len(self.codes)} classes: {', '.join(classes)}"

    @property
    def table(self) -> Array:
        """The codes, in the smallest type that an image file can hold them in."""
        table = np.array(self.codes)
        for dtype in (np.uint8, np.uint16, np.int32):
            if np.iinfo(dtype).min <= table.min() and table.max() <= np.iinfo(dtype).max:
                return table.astype(dtype)
        return table

    @property
    def dtype(self) -> str:
        return self.table.dtype.name

    @property
    def nodata(self) -> float:
        """What a prediction holds where its image has no data: the highest value that no class uses."""
        top = min(int(np.iinfo(self.dtype).max), 2**53)
        used = set(self.table.ravel().tolist())
        return next((value for value in range(top, top - 256, -1) if value not in used), top)


@dataclass(frozen=True)
class ObjectEncoding(ClassEncoding):
    """Its classes are zones: first the background, then the cores of each class of objects, and last their rims."""

    kind: str = "objects"
    speck: float = SPECK

    @property
    def rim(self) -> int:
        return len(self.codes) - 1

    @property
    def object_classes(self) -> list[str]:
        return (self.names or [])[1:-1]

    def objects(self, zones: Array) -> Objects:
        return objects_of(zones, self.rim, self.speck)

    def describe(self) -> str:
        named = f" of {len(self.object_classes)} classes ({', '.join(self.object_classes)})" if self.rim > 2 else ""
        return f"objects{named}, which cover {1 - self.shares[0]:.2%}"


@dataclass(frozen=True)
class ValueEncoding:
    """Each channel's range in the support set maps to [0, 1], evenly or by its logarithm."""

    low: list[float]
    high: list[float]
    dtype: str
    logarithmic: bool = False
    kind: str = "values"
    reach: list[float] | None = None  # the least and the most that is predicted, if not 0 and 1
    palette = None

    @property
    def task(self) -> Values:
        low, high = self.reach or (0.0, 1.0)
        return Values(len(self.low), low=low, high=high)

    @property
    def flippable(self) -> bool:
        """Several channels may hold a direction, which a mirror would change in a way that we cannot know."""
        return len(self.low) == 1

    @property
    def suffix(self) -> str:
        return ".png" if (self.dtype, len(self.low)) in {("uint8", 1), ("uint8", 3), ("uint16", 1)} else ".tif"

    @property
    def nodata(self) -> float:
        """What a prediction holds where its image has no data."""
        if self.dtype == "float32":
            return np.nan
        return 0 if min(self.low) > 0 else int(np.iinfo(self.dtype).max)

    def known(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        return known_pixels(pixels, ignore)

    @property
    def rule(self) -> Range:
        return Range(tuple(self.low), tuple(self.high), self.logarithmic)

    def scaled(self, pixels: Array) -> Array:
        """[H, W, channels] in the labels' unit to [0, 1]."""
        planes = torch.from_numpy(pixels.astype(np.float64)).movedim(-1, 0)
        return self.rule.labels(planes).movedim(0, -1).numpy()

    def encode(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        return np.where(self.known(pixels, ignore)[..., None], self.scaled(pixels), np.nan).astype(np.float32)

    def units(self, scaled: Tensor) -> Tensor:
        """[H, W, channels] in [0, 1] to the labels' unit."""
        values = self.rule.in_units(scaled.movedim(-1, 0)).movedim(0, -1)
        return values if self.dtype == "float32" else values.round()

    def describe(self) -> str:
        return "values from " + ", ".join(f"{a:g} to {b:g}" for a, b in zip(self.low, self.high, strict=True))


@dataclass(frozen=True)
class SoftEncoding(ValueEncoding):
    """Values that are mostly one level, such as edge strengths, heat maps and mattes."""

    kind: str = "soft"

    @property
    def task(self) -> Values:
        return Strengths(len(self.low))

    @property
    def flippable(self) -> bool:
        return False

    def describe(self) -> str:
        return f"soft {super().describe()}"


@dataclass(frozen=True)
class NormalEncoding(ValueEncoding):
    """Unit vectors in any axes, with `low` for -1 and `high` for 1. What is not of unit length is a hole."""

    kind: str = "normals"

    def vectors(self, pixels: Array) -> Array:
        return (pixels.astype(np.float32) - self.low[0]) * (2 / (self.high[0] - self.low[0])) - 1

    def known(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        return known_pixels(pixels, ignore) & (abs(np.linalg.norm(self.vectors(pixels), axis=-1) - 1) < 0.25)

    def units(self, scaled: Tensor) -> Tensor:
        return super().units(F.normalize(2 * scaled - 1, dim=-1) / 2 + 0.5)

    def describe(self) -> str:
        return f"normals, stored from {self.low[0]:g} to {self.high[0]:g}"


Encoding = ClassEncoding | ValueEncoding
ENCODINGS: dict[str, Any] = {
    kind.kind: kind for kind in (ClassEncoding, ObjectEncoding, ValueEncoding, SoftEncoding, NormalEncoding)
}
KINDS = get_args(Kind)  # those that a user names


def encoding_record(encoding: Encoding) -> dict[str, Any]:
    """An earlier task file has no reach, and its identity must stay as it was."""
    return {key: value for key, value in asdict(encoding).items() if key != "reach" or value}


def encoding_from(record: dict[str, Any]) -> Encoding:
    return ENCODINGS[record["kind"]](**record)


def show(code: Sequence[float]) -> str:
    """As `--ignore` takes it, with every digit that it needs."""
    if len(code) == 3 and all(value in range(256) for value in code):
        return "#" + bytes(map(int, code)).hex().upper()
    return repr(float(code[0])).removesuffix(".0")
