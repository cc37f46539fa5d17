"""The labelled images behind a task: finding them, understanding their labels, and reading those for the shards."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unidense_pl.data.episodes import spread_evenly
from unidense_pl.data.manifest import SPLITS
from unidense_pl.data.own.tasks_file import LabelSource
from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing, with_common_ids
from unidense_pl.labels.duplicates import signature
from unidense_pl.labels.encodings import ClassEncoding, NormalEncoding
from unidense_pl.labels.images import shown
from unidense_pl.labels.inference import MAX_CLASSES
from unidense_pl.labels.mask_classes import distinct
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.pairs import find_pairs, settle_blanks
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import LabelSource as AnyLabel
from unidense_pl.labels.support import Support, Zoned, load_label
from unidense_pl.labels.survey import check_shapes, read_support
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress

SPLIT = "{split}"
SAMPLED_PAIRS = 1000  # a larger set is understood from this many, and from any that bring something new


class Listing(NamedTuple):
    """A source's pairs, in the order of their images' paths."""

    images: list[Path]
    labels: Sequence[Path | Drawing]
    splits: dict[Path, str]  # those that the user's folders give
    unpaired: list[str]
    remarks: list[str]


class ImageFacts(NamedTuple):
    shape: tuple[int, ...]
    deep: bool  # whether it has more than 8 bits, or holes
    white: float
    signature: Array
    checksum: int


class LabelFacts(NamedTuple):
    """Of a label as the shards will hold it."""

    class_pixels: Array | None
    lows: Array  # for each channel; NaN if no pixel has a label
    highs: Array
    checksum: int


def list_pairs(source: LabelSource) -> Listing:
    labels: dict[Path, Path | Drawing] = {}
    splits: dict[Path, str] = {}
    unpaired: dict[str, None] = {}
    remarks: dict[str, None] = {}
    paired = set()
    for split in SPLITS if SPLIT in f"{source.images}{source.labels}" else [None]:
        pairs = _pairs_of(source, split)
        unpaired |= dict.fromkeys(map(str, pairs.unpaired))
        remarks |= dict.fromkeys(pairs._replace(unpaired=()).report())
        for image, label in zip(pairs.images, pairs.labels, strict=True):
            assert isinstance(image, Path) and isinstance(label, Path | Drawing)
            if image in splits:
                raise UserError(f"{image} is in both {splits[image]} and {split}. Keep it in one.")
            labels[image] = label
            paired |= {str(image), str(label)}
            if split is not None:
                splits[image] = split
    images = sorted(labels)
    ordered: Sequence[Path | Drawing] = [labels[image] for image in images]
    if drawings := [label for label in ordered if isinstance(label, Drawing)]:
        if len(drawings) < len(ordered):
            raise UserError("some splits have masks and others polygons. Save all labels in the same way.")
        ordered = with_common_ids(drawings)
    # Where the splits share a folder, each leaves the others' files over.
    return Listing(images, ordered, splits, [name for name in unpaired if name not in paired], list(remarks))


def _pairs_of(source: LabelSource, split: str | None) -> Pairs:
    paths = []
    for key, pattern in (("images", source.images), ("labels", source.labels)):
        path = Path(os.path.abspath(str(pattern).replace(SPLIT, split or "")))  # noqa: PTH100 (links stay as named)
        if "*" not in str(path) and not (path.is_dir() if key == "images" else path.exists()):
            hint = f"{SPLIT} stands for train, val and test" if SPLIT in str(pattern) else "Paths start at this file"
            raise UserError(f"there is no folder {path} for its `{key}`. {hint}.")
        paths.append(path)
    return settle_blanks(find_pairs(paths[0].parent, *paths, objects=source.kind == "objects"), source.empty)


def image_facts(path: Path) -> ImageFacts:
    scene = Scene.rgb(path)
    pixels = shown(scene.raster)
    plain = pixels.dtype == np.uint8 and scene.holes() is None
    levelled = pixels if plain else scene.tensor(scene.size)[0].permute(1, 2, 0).numpy()
    return ImageFacts(pixels.shape, not plain, scene.bands.white, signature(levelled), zlib.crc32(pixels.tobytes()))


def understand_labels(
    source: LabelSource, listing: Listing, images: Mapping[Path, ImageFacts], workers: int | None
) -> Support:
    """As `adapt` would, in memory that does not grow with the number of labels."""
    rows = list(range(len(listing.images)))
    if len(rows) > SAMPLED_PAIRS:
        rows = _representatives(listing, images, workers)
    sample = Pairs([listing.images[row] for row in rows], [listing.labels[row] for row in rows])
    support = read_support(sample, source.kind, None if source.ignore is None else list(source.ignore))
    if support.bands.count != 3:
        raise UserError("its images have an alpha channel that varies, and the stages read grey or RGB. Remove it.")
    labels: Sequence[AnyLabel] = listing.labels
    if isinstance(first := support.labels[0], Zoned):
        labels = [Zoned(label, first.zoning) for label in listing.labels]
    return replace(support, images=listing.images, labels=labels, layouts=())


def _representatives(listing: Listing, images: Mapping[Path, ImageFacts], workers: int | None) -> list[int]:
    """An even sample, the brightest image, and each label with a form, a class or an extreme that none before had."""
    everything = np.arange(len(listing.images))
    rows = set(spread_evenly(everything, SAMPLED_PAIRS).tolist())
    rows.add(int(np.argmax([images[image].white for image in listing.images])))
    seen: set[object] = set()
    lows, highs = [], []
    jobs = ((image, images[image].shape, label) for image, label in zip(listing.images, listing.labels, strict=True))
    surveyed = progress(parallel_map(_survey, jobs, workers), "checking labels", len(everything), unit="label")
    for row, (marks, low, high) in enumerate(surveyed):
        if not marks <= seen and len(rows) < 2 * SAMPLED_PAIRS:
            rows.add(row)
            seen |= marks
        lows.append(low)
        highs.append(high)
    return sorted(rows | {int(np.argmin(lows)), int(np.argmax(highs))})


def _survey(job: tuple[Path, tuple[int, ...], Path | Drawing]) -> tuple[set[object], float, float]:
    image, shape, source = job
    label = load_label(source)
    pixels = label.pixels
    check_shapes(image, shape, label.name, pixels.shape)
    form = pixels.dtype.name, pixels.shape[2], label.lossy, hash(tuple(label.palette or ()))
    marks: set[object] = {form}
    if pixels.shape[2] == 1 or (pixels.shape[2] == 3 and pixels.dtype == np.uint8):
        values = np.nan_to_num(distinct(pixels)[0])
        if len(values) <= MAX_CLASSES and not (values % 1).any():
            marks |= set(map(tuple, values.tolist()))
    known = pixels[np.isfinite(pixels)].astype(float)
    return marks, known.min(initial=np.inf), known.max(initial=-np.inf)


def shard_label(one: Support, size: int) -> Array:
    """The only label of `one`, as floats with NaN for holes: classes' numbers, values, or normals in [0, 1]."""
    small = one.resized(0, (size, size))
    if isinstance(one.encoding, ClassEncoding | NormalEncoding):
        label = one.encoding.encode(small, one.ignored)
    else:
        label = np.where(one.encoding.known(small, one.ignored)[..., None], small, np.nan).astype(np.float32)
    if one.patchy and (holes := one.scene(0).holes()) is not None:
        label[nearest(holes, (size, size))] = np.nan
    return label


def label_facts(size: int, one: Support) -> LabelFacts:
    label = shard_label(one, size)
    class_pixels = None
    if isinstance(one.encoding, ClassEncoding):
        class_pixels = np.bincount(label[~np.isnan(label)].astype(int), minlength=len(one.encoding.codes))
    lows, highs = (extreme.reduce(label, (0, 1)) for extreme in (np.fmin, np.fmax))
    return LabelFacts(class_pixels, lows, highs, zlib.crc32(label.tobytes()))
