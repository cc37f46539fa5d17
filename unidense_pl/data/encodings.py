"""What the numbers in a user's labels mean, and how predictions are put back into those numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unidense_pl.data.census import Code, distinct, known_pixels, take_census
from unidense_pl.data.images import Array, Label
from unidense_pl.errors import UserError
from unidense_pl.tasks.task import Classes, Values

MAX_CLASSES = 256
MAX_CHANNELS = 64


@dataclass(frozen=True)
class ClassEncoding:
    codes: list[list[int]]  # for each class, its id or colour
    shares: list[float]
    palette: list[int] | None = None
    kind: str = "classes"

    @property
    def task(self) -> Classes:
        # The square root lifts rare classes, as mean IoU rewards, without flooding the image with them.
        weights = np.array(self.shares) ** -0.5
        return Classes(len(self.codes), tuple((weights / (weights @ self.shares)).tolist()))

    @property
    def suffix(self) -> str:
        return ".png" if self._table().dtype.kind == "u" else ".tif"

    def encode(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        """[H, W, 1] class numbers. A blended or stray value takes the nearest class."""
        values, inverse, _ = distinct(pixels)
        known = np.array([*self.codes, *(code for code in ignore if len(code) == values.shape[1])], np.float32)
        nearest = np.concatenate(
            [np.abs(part[:, None] - known).sum(2).argmin(1) for part in np.array_split(values, len(values) // 4096 + 1)]
        )
        numbers = np.where((nearest < len(self.codes)) & np.isfinite(values).all(1), nearest, np.nan)
        return numbers.astype(np.float32)[inverse][..., None]

    def decode(self, numbers: Array) -> Array:
        return self._table()[numbers[..., 0]]

    def describe(self) -> str:
        classes = (f"{show(code)} ({share:.2%})" for code, share in zip(self.codes, self.shares, strict=True))
        return f"{len(self.codes)} classes: {', '.join(classes)}"

    def _table(self) -> Array:
        table = np.array(self.codes)
        fits = (dtype for dtype in (np.uint8, np.uint16) if table.min() >= 0 and table.max() <= np.iinfo(dtype).max)
        return table.astype(next(fits, np.int32))


@dataclass(frozen=True)
class ValueEncoding:
    """Each channel's range in the support set maps to [0, 1]."""

    low: list[float]
    high: list[float]
    dtype: str
    kind: str = "values"
    palette = None

    @property
    def task(self) -> Values:
        return Values(len(self.low))

    @property
    def suffix(self) -> str:
        return ".png" if (self.dtype, len(self.low)) in {("uint8", 1), ("uint8", 3), ("uint16", 1)} else ".tif"

    def encode(self, pixels: Array, ignore: Sequence[Code]) -> Array:
        span = np.subtract(self.high, self.low)
        scaled = (pixels - np.array(self.low)) / np.where(span, span, 1)
        return np.where(known_pixels(pixels, ignore)[..., None], scaled, np.nan).astype(np.float32)

    def decode(self, scaled: Array) -> Array:
        values = scaled * np.subtract(self.high, self.low).astype(np.float32) + np.array(self.low, np.float32)
        return (values if self.dtype == "float32" else values.round()).astype(self.dtype)

    def describe(self) -> str:
        return "values from " + ", ".join(f"{a:g} to {b:g}" for a, b in zip(self.low, self.high, strict=True))


Encoding = ClassEncoding | ValueEncoding


def encoding_from(record: dict[str, Any]) -> Encoding:
    return ClassEncoding(**record) if record["kind"] == "classes" else ValueEncoding(**record)


def show(code: Sequence[float]) -> str:
    return "#" + bytes(map(int, code)).hex().upper() if len(code) == 3 else f"{code[0]:.10g}"


def parse_ignore(text: str) -> list[Code]:
    codes: list[Code] = []
    for word in text.lower().replace(",", " ").replace(";", " ").split():
        try:
            if word.startswith("#") and len(word) == 7:
                codes.append(tuple(bytes.fromhex(word[1:])))
            elif word not in ("none", "nan"):  # NaN always means unlabelled
                codes.append((float(word),))
        except ValueError:
            raise UserError(f"--ignore takes numbers or colours, as 0,65535 or '#9B9B9B', not {word!r}.") from None
    return codes


def understand(
    labels: list[Label], kind: str | None, ignore: list[Code] | None
) -> tuple[Encoding, list[Array], list[Code]]:
    """The encoding, the labels in it, and what was ignored. With `ignore` unsaid, a likely hole marker is refused."""
    maps, palette = _in_one_form(labels)
    codes = [code for wanted in ignore or () for code in _as_stored(wanted, maps[0].shape[2], palette)]
    known = [pixels[known_pixels(pixels, codes)] for pixels in maps]
    if not any(map(len, known)):
        raise UserError(
            "no pixel has a label once the ignored values are left out. Check --ignore and the label files."
        )

    if kind is None:
        kind = _guess_kind(maps, known, palette)
    encoding: Encoding
    if kind == "classes":
        encoding = _classes(maps, codes, palette, any(label.lossy for label in labels))
        marker = _class_marker(encoding)
    else:
        if maps[0].shape[2] > MAX_CHANNELS:
            raise UserError(
                f"{labels[0].name} has the shape {maps[0].shape}. Put its {MAX_CHANNELS} or fewer channels last."
            )
        values = np.concatenate(known)
        dtype = values.dtype.name if values.dtype in (np.uint8, np.uint16) else "float32"
        encoding = ValueEncoding(values.min(0).astype(float).tolist(), values.max(0).astype(float).tolist(), dtype)
        marker = _value_marker(values)
    if ignore is None and marker is not None:
        raise UserError(
            f"the value {marker:g} stands apart from the other labels, as a marker for holes would. "
            f"Pass --ignore={marker:g} if it means 'unlabelled', or --ignore=none if it is data."
        )
    return encoding, [encoding.encode(pixels, codes) for pixels in maps], codes


def _in_one_form(labels: list[Label]) -> tuple[list[Array], list[int] | None]:
    """Palette indices if every file gives them the same colours; otherwise colours, or one channel if all are grey."""
    tables = [None if label.palette is None else _palette_table(label.palette) for label in labels]
    if all(table is not None for table in tables):
        used = {
            (int(index), *table[index].tolist())
            for label, table in zip(labels, tables, strict=True)
            if table is not None
            for index in np.unique(label.pixels)
        }
        grey = all(red == green == blue for _, red, green, blue in used)
        if not grey and len(used) == len({entry[0] for entry in used}) == len({entry[1:] for entry in used}):
            merged = _palette_table(labels[0].palette or [])
            for index, *colour in used:
                merged[index] = colour
            return [label.pixels for label in labels], merged.ravel().tolist()

    maps = [
        lab.pixels if table is None else table[lab.pixels[..., 0]] for lab, table in zip(labels, tables, strict=True)
    ]
    maps = [pixels.astype(np.uint8) if pixels.dtype == bool else pixels for pixels in maps]
    if all(pixels.shape[2] in (1, 3) and (pixels.shape[2] == 1 or not np.ptp(pixels, 2).any()) for pixels in maps):
        return [pixels[..., :1] for pixels in maps], None
    widest = max(range(len(maps)), key=lambda index: maps[index].shape[2])
    channels = maps[widest].shape[2]
    for label, pixels in zip(labels, maps, strict=True):
        if pixels.shape[2] != channels and pixels.any():
            raise UserError(
                f"{label.name} has {pixels.shape[2]} channel(s) and {labels[widest].name} has {channels}. "
                "Save all labels in the same way."
            )
    return [np.broadcast_to(pixels[..., :channels], (*pixels.shape[:2], channels)) for pixels in maps], None


def _palette_table(palette: list[int]) -> Array:
    return np.array([*palette, *[0] * (768 - len(palette))], np.uint8).reshape(256, 3)


def _as_stored(code: Code, channels: int, palette: list[int] | None) -> list[Code]:
    """An ignored value or colour, in the form that the labels have."""
    if len(code) == 1:
        return [code * channels]
    if palette is not None:
        return [(float(index),) for index in np.flatnonzero((_palette_table(palette) == code).all(1))]
    if channels != 3 and len(set(code)) > 1:
        raise UserError(f"--ignore names the colour {show(code)}, but the labels are not in colour. Give a number.")
    return [code if channels == 3 else code[:1] * channels]


def _can_be_classes(maps: list[Array]) -> bool:
    if maps[0].shape[2] == 3:
        return all(pixels.dtype.kind != "f" and pixels.min() >= 0 and pixels.max() < 256 for pixels in maps)
    return maps[0].shape[2] == 1 and all(p.dtype.kind != "f" or not (p[np.isfinite(p)] % 1).any() for p in maps)


def _guess_kind(maps: list[Array], known: list[Array], palette: list[int] | None) -> str:
    if not _can_be_classes(maps):
        return "values"
    count = len(distinct(np.concatenate(known)[None])[0])
    if palette is not None or count <= 32:
        return "classes"
    if count > MAX_CLASSES and any(pixels.dtype != np.uint8 for pixels in maps):
        return "values"
    raise UserError(f"the labels hold {count} different values. Say what they are: --kind classes or --kind values.")


def _classes(maps: list[Array], ignore: list[Code], palette: list[int] | None, lossy: bool) -> ClassEncoding:
    if not _can_be_classes(maps):
        raise UserError("class labels must be whole numbers or 8-bit colours. For these, pass --kind values.")
    census = take_census(maps, ignore)
    exact = palette is not None or any(pixels.dtype != np.uint8 for pixels in maps)
    codes = sorted(census.counts if exact else census.drawn(lossy))
    total = sum(census.counts[code] for code in codes)
    if not 2 <= len(codes) <= MAX_CLASSES or total < 0.6 * census.counts.total():
        raise UserError(
            f"the labels hold {len(census.counts)} different value(s), of which {len(codes)} fill areas; a task needs "
            f"2 to {MAX_CLASSES} classes. Check the files and --ignore; for measurements, pass --kind values."
        )
    return ClassEncoding([list(code) for code in codes], [census.counts[code] / total for code in codes], palette)


def _class_marker(encoding: ClassEncoding) -> float | None:
    *others, last = encoding.codes
    return last[0] if last in ([255], [65535]) and len(others) >= 2 and others[-1] < [100] else None


def _value_marker(values: Array) -> float | None:
    """The lowest or highest value, if many pixels have it and a gap parts it from the rest."""
    if values.shape[1] != 1:
        return None
    levels, counts = np.unique(values, return_counts=True)
    levels = levels.astype(float)
    if len(levels) < 8:
        return None
    for end, inner in ((0, 1), (-1, -2)):
        usual = levels[end] in (0, -1, 255, 65535) or abs(levels[end]) >= 999
        apart = abs(levels[end] - levels[inner]) > 4 * np.median(np.diff(levels))
        if usual and apart and counts[end] > max(1e-4 * len(values), 3 * counts[inner]):
            return float(levels[end])
    return None
