"""Listing a user's folders, and pairing images with labels by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from unidense_pl.errors import UserError
from unidense_pl.labels.images import IMAGE_SUFFIXES, LABEL_SUFFIXES, Picture
from unidense_pl.labels.polygons import Drawing, read_drawings

ROLE = re.compile(
    r"[-_ .](image|img|rgb|colou?r|mask|label|annotation|gt|seg|segmentation|depth|normal)s?$", re.IGNORECASE
)
LABEL_FOLDERS = ("labels", "masks", "annotations")
MOST_LISTED = 100  # of the files without a partner

Pictures = str | Path | Sequence[Picture] | None  # a folder, or a list
Item = TypeVar("Item")


class Pairs(NamedTuple):
    images: Sequence[Picture]
    labels: Sequence[Picture | Drawing]
    unpaired: Sequence[object] = ()

    def left_out(self) -> str:
        listed = ", ".join(map(str, self.unpaired[:MOST_LISTED]))
        unlisted = len(self.unpaired) - MOST_LISTED
        more = f", and {unlisted} more" if unlisted > 0 else ""
        return f"Left out, having no partner: {listed}{more}"


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """At any depth and in a fixed order, without what operating systems and editors leave behind."""
    found = []
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        # The walk enters only the folders that stay in this list. One that was seen is a link, perhaps in a circle.
        children[:] = [
            name
            for name in children
            if not name.startswith((".", "__MACOSX")) and Path(parent, name).resolve() not in seen
        ]
        found += [Path(parent, n) for n in names if not n.startswith(".") and Path(n).suffix.lower() in suffixes]
    return sorted(found)


def list_images(images: Path, skipped: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """One image, or those in a folder."""
    if not images.exists():
        raise UserError(f"there is no image or folder at {images}.")
    found = list(filterfalse(skipped, list_files(images, IMAGE_SUFFIXES))) if images.is_dir() else [images]
    if not found:
        raise UserError(f"{images} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return found


def gather_pairs(folder: str | Path | None, images: Pictures, labels: Pictures) -> Pairs:
    """Lists pair by position, and folders by name."""
    if isinstance(images, str | Path | None) and isinstance(labels, str | Path | None):
        paths = (None if path is None else Path(path).expanduser() for path in (images, labels))
        return find_pairs(Path(folder or ".").expanduser(), *paths)
    if isinstance(images, str | Path | None) or isinstance(labels, str | Path | None):
        raise UserError("give images and labels both as folders or both as lists.")
    if len(images) != len(labels) or not len(images):
        raise UserError(f"got {len(images)} images and {len(labels)} labels. Give one or more pairs.")
    return Pairs(images, labels)


def find_pairs(support: Path, images: Path | None = None, labels: Path | None = None) -> Pairs:
    if images is None:
        flat = not (support / "images").is_dir() and any(support.glob("*.json"))  # as labelling tools save them
        images = support if flat else support / "images"
    if not images.is_dir():
        raise UserError(f"there is no folder {images}. Put images/ and labels/ in {support}, or pass --images.")
    if labels is None:
        usual = (support / name for name in LABEL_FOLDERS)
        labels = next((folder for folder in usual if folder.is_dir()), None)
    left_labels = _list_labels(support, images, labels)
    left_images: dict[Path, PurePath] = {
        path: path.relative_to(images) for path in list_files(images, IMAGE_SUFFIXES) if path not in left_labels
    }

    # Equal names first, then names that differ by an ending such as _mask. A COCO file may name other folders.
    rules: list[Callable[[str], str]] = [str, _without_role]
    if all(isinstance(label, Drawing) for label in left_labels):
        rules.append(_without_folders)
    pairs: dict[Path, Path | Drawing] = {}
    for rule in rules:
        by_image = _by_name(left_images, rule)
        by_label = _by_name(left_labels, rule)
        for name in sorted(by_image.keys() & by_label.keys()):
            for rivals in (by_image[name], by_label[name]):
                if len(rivals) > 1:
                    raise UserError(f"{rivals[0]} and {rivals[1]} would both pair as {name!r}. Rename or remove one.")
            image = by_image[name][0]
            label = by_label[name][0]
            pairs[image] = label
            del left_images[image], left_labels[label]
    if not pairs:
        raise UserError(
            f"no image in {images} has a label of the same name in {labels or support}. "
            "Name them alike, as images/a.jpg and labels/a.png."
        )
    ordered = sorted(pairs)
    return Pairs(ordered, [pairs[image] for image in ordered], [*left_images, *left_labels])


def _without_role(name: str) -> str:
    return ROLE.sub("", name).casefold()


def _without_folders(name: str) -> str:
    return name.split("/")[-1].casefold()


def _list_labels(support: Path, images: Path, labels: Path | None) -> dict[Path | Drawing, PurePath]:
    """Label files, or failing those the drawings in JSON files, each with the name to pair it by."""
    if labels is None:
        places = [(images, list_files(images, {".json"})), (support, sorted(support.glob("[!.]*.json")))]
    elif labels.is_file():
        places = [(labels.parent, [labels])]
    else:
        among_images = labels.resolve() == images.resolve()
        files = [] if among_images else list_files(labels, LABEL_SUFFIXES)
        if files:
            return {path: path.relative_to(labels) for path in files}
        places = [(labels, list_files(labels, {".json"}))]
    for folder, files in places:
        if drawings := read_drawings(files, folder):
            return {drawing: drawing.image for drawing in drawings}
    if labels is not None and labels.resolve() == images.resolve():
        raise UserError(f"images and labels are both in {images}. Keep them in two folders.")
    raise UserError(
        f"there are no label images, LabelMe files or COCO file at {labels or support / 'labels'}. "
        f"Put images/ and labels/ in {support}, or pass --labels."
    )


def _by_name(names: Mapping[Item, PurePath], rule: Callable[[str], str]) -> dict[str, list[Item]]:
    named = defaultdict(list)
    for item, name in names.items():
        stem = name.with_suffix("").as_posix()
        composed = unicodedata.normalize("NFC", stem)  # macOS may store an accent apart from its letter
        named[rule(composed)].append(item)
    return named
