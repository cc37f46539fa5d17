"""Listing a user's folders, and pairing images with labels by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from unidense_pl.data.images import IMAGE_SUFFIXES, LABEL_SUFFIXES
from unidense_pl.errors import UserError

ROLE = re.compile(r"[-_ .](image|img|rgb|colou?r|mask|label|annotation|gt|seg|depth)s?$", re.IGNORECASE)


class Pairs(NamedTuple):
    images: list[Path]
    labels: list[Path]
    unpaired: list[Path]


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """At any depth and in a fixed order, without what operating systems and editors leave behind."""
    found, seen = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        children[:] = [
            name
            for name in children
            if not name.startswith((".", "__MACOSX")) and Path(parent, name).resolve() not in seen
        ]
        found += [Path(parent, n) for n in names if not n.startswith(".") and Path(n).suffix.lower() in suffixes]
    return sorted(found)


def find_pairs(support: Path, images: Path | None = None, labels: Path | None = None) -> Pairs:
    images = images or support / "images"
    labels = labels or next((support / n for n in ("labels", "masks") if (support / n).is_dir()), support / "labels")
    for folder, option in ((images, "--images"), (labels, "--labels")):
        if not folder.is_dir():
            raise UserError(f"there is no folder {folder}. Put images/ and labels/ in {support}, or pass {option}.")
    if images.resolve() == labels.resolve():
        raise UserError(f"images and labels are both in {images}. Keep them in two folders.")

    left_images, left_labels = list_files(images, IMAGE_SUFFIXES), list_files(labels, LABEL_SUFFIXES)
    pairs: dict[Path, Path] = {}
    for loose in (False, True):  # equal names first, then names that differ by an ending such as _mask
        by_image, by_label = _by_name(left_images, images, loose), _by_name(left_labels, labels, loose)
        for name in sorted(by_image.keys() & by_label.keys()):
            for rivals in (by_image[name], by_label[name]):
                if len(rivals) > 1:
                    raise UserError(f"{rivals[0]} and {rivals[1]} would both pair as {name!r}. Rename or remove one.")
            pairs[by_image[name][0]] = by_label[name][0]
        used = set(pairs.values())
        left_images, left_labels = [p for p in left_images if p not in pairs], [p for p in left_labels if p not in used]
    if not pairs:
        raise UserError(
            f"no image in {images} has a label of the same name in {labels}. "
            "Name them alike, as images/a.jpg and labels/a.png."
        )
    ordered = sorted(pairs)
    return Pairs(ordered, [pairs[image] for image in ordered], left_images + left_labels)


def _by_name(paths: list[Path], folder: Path, loose: bool) -> dict[str, list[Path]]:
    named = defaultdict(list)
    for path in paths:
        name = unicodedata.normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())
        named[ROLE.sub("", name).casefold() if loose else name].append(path)
    return named
