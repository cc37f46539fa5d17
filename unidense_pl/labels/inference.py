"""Working out what a set of labels means: its kind, its classes or range, and what marks a hole."""

from collections.abc import Sequence

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding, NormalEncoding, SoftEncoding, ValueEncoding, show
from unidense_pl.labels.label import Label, palette_table
from unidense_pl.labels.mask_classes import Code, distinct, known_pixels, take_census
from unidense_pl.labels.numbering import numbering_of
from unidense_pl.labels.rasters.raster import Array
from unidense_pl.labels.reach import with_reach
from unidense_pl.labels.soft import fades_out, is_graded, is_mostly_nothing
from unidense_pl.labels.storage import Form
from unidense_pl.labels.zoning import Zoning

MAX_CLASSES = 256
SURELY_CLASSES = 32  # up to this many different whole values are taken for classes without asking
MOST_EXAMINED = 30  # labels, for signs of objects
LEAST_COVERED = 0.6  # the share of a set's labelled pixels that its classes must account for
# The shares of unit vectors at which labels are taken for normals, and under which `--kind normals` is refused.
SURELY_NORMALS = 0.95
LEAST_NORMALS = 0.5

NO_MARKER: Code = ()  # `none`: whatever else looks like a marker for holes is data
LARGE_MARKER = 999  # a value of this size or more may be a marker, as -9999 often is
APART = 4  # a gap or a value stands apart if it is over this many times the others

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
            elif word == "none":
                codes.append(NO_MARKER)
            elif word != "nan":  # NaN always means unlabelled
                codes.append((float(word),))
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
    if drawn and kind not in (None, "classes", "objects"):
        raise UserError(
            f"{labels[0].name} holds polygons, which are classes or objects and not {kind}. Leave out --kind."
        )
    if not kind:
        kind = "classes" if drawn else _guess_kind(labels, maps, values, form, ignore)
    if kind == "objects":
        if not _can_be_classes(maps):
            raise UserError("objects' ids must be whole numbers or 8-bit colours. For these, pass --kind values.")
        if wary and not drawn and form.channels == 1:
            _refuse_marker(_class_marker(np.unique(values).tolist()), ignore)
        return Zoning.of(labels, form, ignore).encoding(labels)

    keyed = [label.name for label in labels if label.keyed]
    if keyed and kind != "classes":
        raise UserError(
            f"{keyed[0]} has colours and transparency, which could be holes or a fourth channel. "
            "Save it as .npy or a float TIFF, with NaN for holes."
        )

    encoding: Encoding
    if kind == "classes":
        encoding = _classes(labels, maps, ignore, form)
        marker = None if drawn else _class_marker([code[0] for code in encoding.codes if len(code) == 1])
        if wary and encoding.codes == [[0], [1], [255]]:
            _check_one_foreground(labels, maps, ignore)
    elif kind == "normals":
        encoding, share = _normals(values)
        if share < LEAST_NORMALS:
            raise UserError(
                f"{labels[0].name} and the other labels are not unit vectors in three channels. Store -1 to 1 as "
                "floats or over the whole range of an 8-bit or 16-bit image, or pass --kind values."
            )
        marker = None
    else:
        low = values.min(0).astype(float).tolist()
        high = values.max(0).astype(float).tolist()
        if is_mostly_nothing(values):
            encoding = SoftEncoding(low, high, _dtype(values))
        else:
            encoding = with_reach(ValueEncoding(low, high, _dtype(values), _suits_logarithm(values)), values, ignore)
        marker = _value_marker(values)
        if marker == 0 and isinstance(encoding, SoftEncoding) and fades_out(maps):
            marker = None
    if wary:
        _refuse_marker(marker, ignore)
    return encoding


def _refuse_marker(marker: float | None, ignore: list[Code]) -> None:
    if marker is not None:
        word = show([marker])
        raise UserError(
            f"the value {word} stands apart from the other labels, as a marker for holes would. "
            f"Pass {ignoring(ignore, word)} if it means 'unlabelled', or {ignoring(ignore, 'none')} if it is data."
        )


def ignoring(ignored: Sequence[Code], word: str) -> str:
    """The option for one more word, as it can be pasted."""
    return "--ignore=" + ",".join([*map(show, ignored), word])


def _can_be_classes(maps: list[Array]) -> bool:
    channels = maps[0].shape[2]
    if channels == 3:
        return all(pixels.dtype.kind != "f" and pixels.min() >= 0 and pixels.max() < 256 for pixels in maps)
    return channels == 1 and all(map(_holds_whole_numbers, maps))


def _holds_whole_numbers(pixels: Array) -> bool:
    if pixels.dtype.kind != "f":
        return True
    fractions = pixels[np.isfinite(pixels)] % 1
    return not fractions.any()


def _guess_kind(labels: list[Label], maps: list[Array], values: Array, form: Form, ignore: list[Code]) -> str:
    count = len(distinct(values[None])[0]) if _can_be_classes(maps) else None
    if count is not None and form.channels == 1 and _name_objects(maps, count, form, ignore):
        return "objects"
    exact_grey = form.channels == 1 and form.palette is None and not any(label.lossy for label in labels)
    could_be_soft = exact_grey and count is not None and count > 3 and values.min() == 0
    if could_be_soft and is_mostly_nothing(values) and is_graded(maps, float(values.max())):
        return "values"
    if count is not None and (form.palette is not None or count <= SURELY_CLASSES):
        return "classes"
    _, unit_share = _normals(values)
    if unit_share > SURELY_NORMALS:
        return "normals"
    if count is None or (count > MAX_CLASSES and values.dtype != np.uint8):
        return "values"
    raise UserError(f"the labels hold {count} different values. Say what they are: --kind classes or --kind values.")


def _name_objects(maps: list[Array], count: int, form: Form, ignore: list[Code]) -> bool:
    """Whether each of the `count` values is one object. It takes stronger signs if they are few."""
    masks = [np.where(known_pixels(pixels, ignore), pixels[..., 0], 0) for pixels in maps[:MOST_EXAMINED]]
    numbering = numbering_of(masks)
    if not numbering.separate or count <= SURELY_CLASSES:
        return numbering.separate and numbering.counting
    if not numbering.nearly_gapless and form.palette is None:
        raise UserError(
            f"the labels hold {count} different values, most in one piece. Say what they are: --kind objects, "
            "--kind classes or --kind values."
        )
    return numbering.nearly_gapless


def _dtype(values: Array) -> str:
    return values.dtype.name if values.dtype in (np.uint8, np.uint16) else "float32"


def _normals(values: Array) -> tuple[NormalEncoding, float]:
    """The values read as normals, and the share of unit vectors among those that are neither black nor grey."""
    dtype = _dtype(values)
    if dtype == "float32":
        low = -1 if values.min() < 0 else 0
        high = 1
    else:
        low = 0
        high = np.iinfo(dtype).max
    encoding = NormalEncoding([low] * 3, [high] * 3, dtype)
    not_black = values.any(1)
    lengths = np.linalg.norm(encoding.vectors(values[not_black]), axis=1)
    lengths = lengths[lengths > 0.1]  # grey is the zero vector
    if values.shape[1] != 3 or not len(lengths):
        return encoding, 0
    is_unit = abs(lengths - 1) < 0.05
    return encoding, float(is_unit.mean())


def _suits_logarithm(values: Array) -> bool:
    """Whether the logarithm makes the values less lopsided, as it does depth, whose errors grow with distance."""
    if values.shape[1] != 1 or not 0 < values.min() < values.max():
        return False
    every = len(values) // 10**6 + 1  # a million values are enough
    sample = values[::every].astype(float)
    return bool(_skewness(np.log(sample)) < _skewness(sample))


def _skewness(sample: Array) -> float:
    """Without its sign."""
    third_moment = ((sample - sample.mean()) ** 3).mean()
    return abs(third_moment) / (sample.std() ** 3 + 1e-300)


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
    if len(codes) > MAX_CLASSES or total < LEAST_COVERED * census.counts.total():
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


def _check_one_foreground(labels: list[Label], maps: list[Array], ignore: list[Code]) -> None:
    """If no mask has both 1 and 255, they are probably one class that was saved in two ways."""
    ones = [index for index, pixels in enumerate(maps) if (pixels == 1).any()]
    full = [index for index, pixels in enumerate(maps) if (pixels == 255).any()]
    if not set(ones) & set(full):
        raise UserError(
            f"{labels[ones[0]].name} marks its objects with 1 and {labels[full[0]].name} with 255. Save all masks in "
            f"the same way; or pass {ignoring(ignore, '255')} if that means 'unlabelled', or "
            f"{ignoring(ignore, 'none')} if these are two classes."
        )


def _class_marker(ids: Sequence[float]) -> float | None:
    """The only negative id, or a last id of 255 or 65535 that stands apart from the rest."""
    if len(ids) < 3:
        return None
    if ids[0] < 0 <= ids[1]:
        return ids[0]
    *others, last = ids
    if last not in (255, 65535):
        return None
    others_are_small = others[-1] < 100
    after_a_jump = len(ids) > 5 and last - others[-1] > APART * np.median(np.diff(others))
    return last if others_are_small or after_a_jump else None


def _value_marker(values: Array) -> float | None:
    """The lowest or highest value, if many pixels have it and it stands apart from the rest."""
    if values.shape[1] != 1:
        for extreme in (values.min(), values.max()):
            if _is_far_out(extreme, values):
                return float(extreme)
        return None
    levels, counts = np.unique(values, return_counts=True)
    levels = levels.astype(float)
    if len(levels) < 8:  # too few to have a usual gap
        return None
    for end, inner in ((0, 1), (-1, -2)):  # the lowest level and the highest, each with its neighbour
        usual = levels[end] in (0, -1, 255, 65535) or abs(levels[end]) >= LARGE_MARKER
        apart = abs(levels[end] - levels[inner]) > APART * np.median(np.diff(levels))
        spike = counts[end] > max(1e-4 * len(values), 3 * int(counts[inner]))
        if usual and spike and apart:
            return float(levels[end])
    return None


def _is_far_out(end: float, values: Array) -> bool:
    marked = (values == end).all(1)
    rest = values[~marked].astype(np.float32)
    if not marked.any() or not len(rest):
        return False
    return bool(abs(end) >= LARGE_MARKER and abs(end) > APART * abs(rest).max())
