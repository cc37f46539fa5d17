"""Pairing a list of images with a list of labels by their names, and saying what is left over."""

import glob
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing
from unidense_pl.labels.naming import Names, Pairing, infer_pairings
from unidense_pl.labels.rasters.formats import USUAL_SUFFIXES
from unidense_pl.labels.rasters.raster import Picture

ROLE = re.compile(
    r"[-_ .](image|img|rgb|colou?r|mask|label|annotation|gt|seg|segmentation|depth|normal)s?$", re.IGNORECASE
)
PHOTOGRAPHS = {".heic", ".jfif", ".jpeg", ".jpg"}
MOST_LISTED = 20  # of the files that are left out


class Pairs(NamedTuple):
    images: Sequence[Picture]
    labels: Sequence[Picture | Drawing]
    unpaired: Sequence[object] = ()
    remarks: Sequence[str] = ()
    blank: Sequence[object] = ()  # images that an export lists without any annotation

    def report(self) -> list[str]:
        lines = list(self.remarks)
        if self.unpaired:
            lines.append(f"Left out, having no partner: {listed(self.unpaired)}")
        if self.blank:
            lines.append(
                f"Left out {len(self.blank)} images with no annotation; if they show only background, pass --empty. "
                f"They are: {listed(self.blank)}"
            )
        return lines


def listed(files: Sequence[object]) -> str:
    unlisted = len(files) - MOST_LISTED
    return ", ".join(map(str, files[:MOST_LISTED])) + (f", and {unlisted} more" if unlisted > 0 else "")


def pair_in_one_folder(names: Names, place: Path) -> Pairs | None:
    """By a word in the labels' names; or else the photographs are the images."""
    pairing = _only(infer_pairings(names, names), (place, place))
    if not pairing:
        photographs = {file: name for file, name in names.items() if file.suffix.lower() in PHOTOGRAPHS}
        others = {file: name for file, name in names.items() if file not in photographs}
        pairing = _by_rules(photographs, others, [str])
    return _pairs(pairing, names, inferred=True)


def pair_by_name(images: Names, labels: Names, any_folder: bool = False) -> Pairs | None:
    """Equal names first, then names that differ by an ending such as _mask, or by leading zeros."""
    rules: list[Callable[[str], str]] = [str, _without_role, _without_zeros]
    if any_folder:
        rules.append(_without_folders)
    return _pairs(_by_rules(images, labels, rules), [*images, *labels], inferred=False)


def pair_by_inference(images: Names, labels: Names, places: tuple[Path, Path] | None = None) -> Pairs | None:
    """`places` are where the images and the labels are, if the labels are files."""
    return _pairs(_only(infer_pairings(images, labels), places), [*images, *labels], inferred=True)


def _pairs(pairing: Pairing, everything: Collection[Any], inferred: bool) -> Pairs | None:
    if not pairing:
        return None
    images = sorted(pairing)
    paired = {*images, *pairing.values()}
    remarks = [f"Paired by what their names share, as {images[0]} with {pairing[images[0]]}."] if inferred else []
    unpaired = [item for item in everything if item not in paired]
    return Pairs(images, [pairing[image] for image in images], unpaired, remarks)


def _only(pairings: list[Pairing], places: tuple[Path, Path] | None) -> Pairing:
    if len(pairings) < 2 or places is None:
        return pairings[0] if len(pairings) == 1 else {}
    lines = [
        f"\n  --images {_pattern(places[0], list(pairing))} --labels {_pattern(places[1], list(pairing.values()))}"
        for pairing in pairings[:4]
    ]
    raise UserError(f"the files' names pair in several ways. Choose one:{''.join(lines)}")


def _pattern(place: Path, files: list[Path]) -> str:
    """One that matches these files, by how their names start and end."""
    start = _common_start([file.name for file in files])
    end = _common_start([file.name[len(start) :][::-1] for file in files])[::-1]
    folder = place.parent if "*" in place.name else place
    return shlex.quote(str(folder / "**" / f"{glob.escape(start)}*{glob.escape(end)}"))


def _common_start(texts: list[str]) -> str:
    columns = zip(*texts, strict=False)
    return "".join(letters[0] for letters in takewhile(lambda letters: len(set(letters)) == 1, columns))


def _by_rules(images: Names, labels: Names, rules: Sequence[Callable[[str], str]]) -> Pairing:
    left_images = dict(images)
    left_labels = dict(labels)
    pairing = {}
    for rule in rules:
        by_image = _by_name(left_images, rule)
        by_label = _by_name(left_labels, rule)
        for name in sorted(by_image.keys() & by_label.keys()):
            by_image[name] = [file for file in by_image[name] if file.suffix.lower() in USUAL_SUFFIXES] or by_image[
                name
            ]
            for rivals in (by_image[name], by_label[name]):
                if len(rivals) > 1:
                    raise UserError(f"{rivals[0]} and {rivals[1]} would both pair as {name!r}. Rename or remove one.")
            image = by_image[name][0]
            label = by_label[name][0]
            pairing[image] = label
            del left_images[image], left_labels[label]
    return pairing


def _without_role(name: str) -> str:
    return ROLE.sub("", name).casefold()


def _without_zeros(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", _without_role(name))


def _without_folders(name: str) -> str:
    return name.split("/")[-1].casefold()


def _by_name(names: dict[Any, PurePath], rule: Callable[[str], str]) -> dict[str, list[Any]]:
    named = defaultdict(list)
    for item, name in names.items():
        stem = name.with_suffix("").as_posix()
        composed = unicodedata.normalize("NFC", stem)  # macOS may store an accent apart from its letter
        named[rule(composed)].append(item)
    return named
