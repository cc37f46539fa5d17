"""Inferring which label is which image's, where their names share an id and differ by fixed words."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import PurePath
from typing import Any

Words = tuple[str, ...]
Names = Mapping[Any, PurePath]  # of files or drawings, from their folder
Split = dict[Any, tuple[Words, Words]]  # each one's folders, and the words of its stem
Family = dict[tuple[Words, Words], list[Any]]  # the files with the same fixed words, by their folders and ids
Pairing = dict[Any, Any]  # from images to labels

WORD = re.compile(r"\d+|[^\W\d_]+")
IMAGE_WORD = re.compile(r"im(g|age)|rgb|photo|raw|input")
# The surest first. A "mask" may only be the field of view, and a "segmentation" may be of objects.
LABEL_WORDS = r"label|lbl|class|manual|truth|^gt|annot|target", r"mask", r"seg|depth|disp|normal|matte|alpha|edge"
LEAST_FAMILY = 0.1  # words are fixed if this share of the names have them


def words_of(text: str) -> Words:
    words = WORD.findall(unicodedata.normalize("NFC", text).casefold())
    return tuple((word.lstrip("0") or "0") if word.isdigit() else word for word in words)


def label_rank(words: Iterable[str]) -> tuple[int, ...]:
    """How much these words sound like labels. A greater one does more."""
    words = list(words)
    return tuple(sum(bool(re.search(pattern, word)) for word in words) for pattern in LABEL_WORDS)


def infer_pairings(images: Names, labels: Names) -> list[Pairing]:
    """The likeliest ways to pair them. If both are the same files, a word has to say which are the labels."""
    ours = _split(images)
    theirs = _split(labels)
    pairings = _infer(ours, theirs, one_folder=images is labels)
    flat = [not any(folders for folders, _ in names.values()) for names in (ours, theirs)]
    if pairings or flat[0] == flat[1]:
        return pairings
    # Only one side has subfolders, so they cannot be part of an id.
    return _infer(_without_folders(ours), _without_folders(theirs), one_folder=False)


def _without_folders(names: Split) -> Split:
    return {item: ((), words) for item, (_, words) in names.items()}


def _infer(images: Split, labels: Split, one_folder: bool) -> list[Pairing]:
    if not one_folder:
        pairing = _matches(_without_fixed_words(images), _without_fixed_words(labels))
        if 2 * len(pairing) >= len(labels):
            return [pairing]
    return _by_affixes(images, labels, one_folder)


def _split(names: Names) -> Split:
    """A folder that all are in is left out if its name says "images" or "labels"."""
    folders = [set(name.parent.parts) for name in names.values()]
    shared = set.intersection(*folders) if folders else set()
    roles = {part for part in shared if IMAGE_WORD.search(part.lower()) or any(label_rank(words_of(part)))}

    def own_folders(name: PurePath) -> Words:
        return tuple(part for part in name.parent.parts if part not in roles)

    return {item: (own_folders(name), words_of(name.stem)) for item, name in names.items()}


def _without_fixed_words(names: Split) -> Family:
    everywhere = set.intersection(*(set(words) for _, words in names.values())) if names else set()
    family: Family = defaultdict(list)
    for item, (folders, words) in names.items():
        if own := tuple(word for word in words if word.isdigit() or word not in everywhere):
            family[folders, own].append(item)
    return family


def _matches(images: Family, labels: Family) -> Pairing:
    """Empty if an id is there twice, so that the rule cannot be right."""
    shared = sorted(images.keys() & labels.keys())
    if any(len(images[key]) > 1 or len(labels[key]) > 1 for key in shared):
        return {}
    return {images[key][0]: labels[key][0] for key in shared}


def _families(names: Split) -> dict[tuple[Words, Words], Family]:
    """For each common start and ending of the stems."""
    least = LEAST_FAMILY * len(names)
    starts = Counter(words[:end] for _, words in names.values() for end in range(len(words)))
    endings = Counter(words[start:] for _, words in names.values() for start in range(1, len(words) + 1))
    families: dict[tuple[Words, Words], Family] = defaultdict(lambda: defaultdict(list))
    for item, (folders, words) in names.items():
        firsts = [first for first in range(len(words)) if starts[words[:first]] >= least]
        lasts = [last for last in range(1, len(words) + 1) if endings[words[last:]] >= least]
        for first, last in product(firsts, lasts):
            if first < last:
                families[words[:first], words[last:]][folders, words[first:last]].append(item)
    least_ids = max(least, min(2, len(names)))
    return {affixes: family for affixes, family in families.items() if len(family) >= least_ids or len(names) <= 5}


def _by_affixes(images: Split, labels: Split, one_folder: bool) -> list[Pairing]:
    candidates = []
    for (image_affixes, ours), (label_affixes, theirs) in product(_families(images).items(), _families(labels).items()):
        image_words = Counter(sum(image_affixes, ()))
        label_words = Counter(sum(label_affixes, ()))
        only_image = list(image_words - label_words)
        only_label = list(label_words - image_words)
        sounds = label_rank(only_label)
        if one_folder and (sounds <= label_rank(only_image) or not any(sounds)):
            continue
        pairing = _matches(ours, theirs)
        renumbered = any(map(str.isdigit, only_image)) and any(map(str.isdigit, only_label))
        if renumbered and (len(pairing) < 2 or all(map(str.isdigit, only_image + only_label))):
            continue  # as day1_a and day2_a, which are two samples
        if pairing and 2 * len(pairing) >= min(len(ours), len(theirs)):
            plain_image = not only_image or any(map(IMAGE_WORD.search, only_image))
            candidates.append((sounds, plain_image, pairing))
    most = max((len(pairing) for *_, pairing in candidates), default=0)
    # A rule that drops no other word from the images' names is likelier than one that pairs more.
    ranked = [
        ((sounds, plain, len(pairing)), pairing)
        for sounds, plain, pairing in candidates
        if 2 * len(pairing) > most or (plain and len(pairing) > 1)
    ]
    best = max((rank for rank, _ in ranked), default=None)
    distinct = {frozenset(pairing.items()): pairing for rank, pairing in ranked if rank == best}
    return list(distinct.values())
