"""Working out what a set of labels means: its kind, its classes or range, and what marks a hole."""

from collections.abc import Sequence

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding, NormalEncoding, ValueEncoding, show
from unidense_pl.labels.images import MAX_CHANNELS, Array, Label, palette_table
from unidense_pl.labels.mask_classes import Code, distinct, known_pixels, take_census
from unidense_pl.labels.storage import Form

MAX_CLASSES = 256

NO_MARKER: Code = ()  # `none`: whatever else looks like a marker for holes is data

Ignore = str | float | Sequence[str | float]


def parse_ignore(ignore: Ignore | None) -> list[Code] | None:
    if ignore is None:
        return None
    text = ",".join(map(str, np.atleast_1d(ignore)))
    codes: list[Code] = []
    for word in text.lower().replace(",", " ").replace(";", " ").split():
        try:
            if word.startswith("#") and len(word) == 7:
                codes.append(tuple(bytes.fromhex(word[1:])))
            elif word != "nan":  # NaN always means unlabelled
                codes.append(NO_MARKER if word == "none" else (float(word),))
        except ValueError:
            raise UserError(f"--ignore takes numbers or colours, as 0,65535 or '#9B9B9B', not {word!r}.") from None
    return codes


def understand(labels: list[Label], form: Form, kind: str | None, ignore: list[Code], wary: bool) -> Encoding:
    """`ignore` is in the labels' `form`. If `wary`, any other likely marker for holes is refused."""
    maps = [form.conform(label) for label in labels]
    values = np.concatenate([pixels[known_pixels(pixels, ignore)] for pixels in maps])
    if not len(values):
        raise UserError(
            "no pixel has a label once the ignored values are left out. Check --ignore and the label files."
        )
    drawn = labels[0].names is not None
    if drawn and kind not in (None, "classes"):
        raise UserError(f"{labels[0].name} holds polygons, which are classes and not {kind}. Leave out --kind.")
    kind = kind or ("classes" if drawn else _guess_kind(maps, values, form))

    if kind != "classes" and (keyed := [label.name for label in labels if label.keyed]):
        raise UserError(
            f"{keyed[0]} has colours and transparency, which could be holes or a fourth channel. "
            "Save it as .npy or a float TIFF, with NaN for holes."
        )

    encoding: Encoding
    if kind == "classes":
        encoding = _classes(labels, maps, ignore, form)
        marker = None if drawn else _class_marker(encoding)
        if wary and encoding.codes == [[0], [1], [255]]:
            _check_one_foreground(labels, maps)
    elif kind == "normals":
        encoding, share = _normals(values)
        if share < 0.5:
            raise UserError(
                f"{labels[0].name} and the other labels are not unit vectors in three channels. Store -1 to 1 as "
                "floats or over the whole range of an 8-bit or 16-bit image, or pass --kind values."
            )
        marker = None
    else:
        if form.channels > MAX_CHANNELS:
            raise UserError(
                f"{labels[0].name} has {form.channels} numbers on its last axis. "
                f"Put its {MAX_CHANNELS} or fewer channels last."
            )
        low, high = values.min(0).astype(float).tolist(), values.max(0).astype(float).tolist()
        encoding = ValueEncoding(low, high, _dtype(values), _suits_logarithm(values))
        marker = _value_marker(values)
    if wary and marker is not None:
        said = "".join(f"{show(code)}," for code in ignore)
        raise UserError(
            f"the value {marker:g} stands apart from the other labels, as a marker for holes would. "
            f"Pass --ignore={said}{marker:g} if it means 'unlabelled', or --ignore={said}none if it is data."
        )
    return encoding


def _can_be_classes(maps: list[Array]) -> bool:
    if maps[0].shape[2] == 3:
        return all(pixels.dtype.kind != "f" and pixels.min() >= 0 and pixels.max() < 256 for pixels in maps)
    return maps[0].shape[2] == 1 and all(p.dtype.kind != "f" or not (p[np.isfinite(p)] % 1).any() for p in maps)


def _guess_kind(maps: list[Array], values: Array, form: Form) -> str:
    count = len(distinct(values[None])[0]) if _can_be_classes(maps) else None
    if count is not None and (form.palette is not None or count <= 32):
        return "classes"
    if _normals(values)[1] > 0.95:
        return "normals"
    if count is None or (count > MAX_CLASSES and values.dtype != np.uint8):
        return "values"
    raise UserError(f"the labels hold {count} different values. Say what they are: --kind classes or --kind values.")


def _dtype(values: Array) -> str:
    return values.dtype.name if values.dtype in (np.uint8, np.uint16) else "float32"


def _normals(values: Array) -> tuple[NormalEncoding, float]:
    """The values read as normals, and the share of unit vectors among those that are neither black nor grey."""
    dtype = _dtype(values)
    low, high = (-1 if values.min() < 0 else 0, 1) if dtype == "float32" else (0, np.iinfo(dtype).max)
    encoding = NormalEncoding([low] * 3, [high] * 3, dtype)
    lengths = np.linalg.norm(encoding.vectors(values[values.any(1)]), axis=1)
    lengths = lengths[lengths > 0.1]
    return encoding, float((abs(lengths - 1) < 0.05).mean()) if values.shape[1] == 3 and len(lengths) else 0


def _suits_logarithm(values: Array) -> bool:
    """Whether the logarithm makes the values less lopsided, as it does depth, whose errors grow with distance."""
    if values.shape[1] != 1 or not 0 < values.min() < values.max():
        return False
    sample = values[:: len(values) // 10**6 + 1].astype(float)
    plain, logarithm = (abs(((x - x.mean()) ** 3).mean()) / (x.std() ** 3 + 1e-300) for x in (sample, np.log(sample)))
    return bool(logarithm < plain)


def _classes(labels: list[Label], maps: list[Array], ignore: list[Code], form: Form) -> ClassEncoding:
    if not _can_be_classes(maps):
        raise UserError("class labels must be whole numbers or 8-bit colours. For these, pass --kind values.")
    census = take_census(maps, ignore)
    names = labels[0].names
    lossy = any(label.lossy for label in labels)
    palette = None if form.palette is None else palette_table(form.palette)
    codes = sorted(census.counts if names else census.drawn(lossy, palette))
    counts = census.pixels_of(codes[:MAX_CLASSES], lossy)
    total = sum(counts)
    if len(codes) > MAX_CLASSES or total < 0.6 * census.counts.total():
        raise UserError(
            f"the labels hold {len(census.counts)} different values, of which {len(codes)} fill areas; a task has "
            f"up to {MAX_CLASSES} classes. Check the files and --ignore; for measurements, pass --kind values."
        )
    return ClassEncoding(
        [list(code) for code in codes],
        [count / total for count in counts],
        form.palette,
        None if names is None else [names[code[0]] for code in codes],
    )


def _check_one_foreground(labels: list[Label], maps: list[Array]) -> None:
    ones, full = ([index for index, pixels in enumerate(maps) if (pixels == top).any()] for top in (1, 255))
    if not set(ones) & set(full):
        raise UserError(
            f"{labels[ones[0]].name} marks its objects with 1 and {labels[full[0]].name} with 255. Save all masks in "
            "the same way; or pass --ignore=255 if that means 'unlabelled', or --ignore=none if these are two classes."
        )


def _class_marker(encoding: ClassEncoding) -> float | None:
    ids = [code[0] for code in encoding.codes if len(code) == 1]
    if len(ids) < 3:
        return None
    if ids[0] < 0 <= ids[1]:
        return ids[0]
    apart = ids[-2] < 100 or (len(ids) > 5 and ids[-1] - ids[-2] > 4 * np.median(np.diff(ids[:-1])))
    return ids[-1] if ids[-1] in (255, 65535) and apart else None


def _value_marker(values: Array) -> float | None:
    """The lowest or highest value, if many pixels have it and it stands apart from the rest."""
    if values.shape[1] != 1:
        return next((float(end) for end in (values.min(), values.max()) if _is_far_out(end, values)), None)
    levels, counts = np.unique(values, return_counts=True)
    levels = levels.astype(float)
    if len(levels) < 8:
        return None
    for end, inner in ((0, 1), (-1, -2)):
        usual = levels[end] in (0, -1, 255, 65535) or abs(levels[end]) >= 999
        apart = abs(levels[end] - levels[inner]) > 4 * np.median(np.diff(levels))
        spike = counts[end] > max(1e-4 * len(values), 3 * counts[inner])
        if usual and spike and apart:
            return float(levels[end])
    return None


def _is_far_out(end: float, values: Array) -> bool:
    marked = (values == end).all(1)
    rest = values[~marked].astype(np.float32)
    return bool(abs(end) >= 999 and marked.any() and len(rest) and abs(end) > 4 * abs(rest).max())
