"""Masks from names alone, with no checkpoint, against labelled images.

    python benchmarks/names.py IMAGES LABELS NAMES [--alone person car]

LABELS has masks of ids, and NAMES gives each id's name, as for a set of `segments`. Other ids are not scored.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np

import unidense_pl
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.language.names import read_names
from unidense_pl.language.sets import mask_ids

LARGE = 0.1  # a name is shown large from this share of an image on


def overlaps(found: np.ndarray, truth: np.ndarray, count: int) -> np.ndarray:
    """Each name's intersection, union and true pixels. Ids count the names from 1, and a true 0 is unlabelled."""
    found, truth = found[truth > 0], truth[truth > 0]
    both, ours, theirs = (np.bincount(ids, minlength=count + 1)[1:] for ids in (truth[found == truth], found, truth))
    return np.stack([both, ours + theirs - both, theirs])


def all_names(names: list[str], images: list[Path], truths: list[np.ndarray]) -> None:
    segmenter = unidense_pl.segmenter(names)
    totals = np.zeros((3, len(names)))
    seconds = []
    for image, truth in zip(images, truths, strict=True):
        start = time.perf_counter()
        found = segmenter.predict(image)
        seconds.append(time.perf_counter() - start)
        totals += overlaps(found, truth, len(names))
    both, either, shown = totals
    for which, kept in {"shown": shown > 0, "shown or predicted": either > 0}.items():
        print(f"mIoU of the {kept.sum()} names that are {which}: {(both[kept] / either[kept]).mean():.3f}")
    print(f"{median(seconds):.2f} seconds an image", flush=True)


def one_name(name: str, number: int, images: list[Path], truths: list[np.ndarray]) -> None:
    segmenter = unidense_pl.segmenter([name])
    large = []
    marked = []
    for image, truth in zip(images, truths, strict=True):
        share = (truth == number).mean()
        if share >= LARGE:
            large.append(overlaps(segmenter.predict(image), np.where(truth == number, 1, 2 * (truth > 0)), 2)[:2, 0])
        elif not share:
            marked.append(segmenter.predict(image).mean())
    if large:
        both, either = np.sum(large, 0)
        print(f"{name}: an IoU of {both / either:.3f} on the {len(large)} images that show it large")
    if marked:
        print(f"{name}: {fmean(marked):.2%} of the {len(marked)} images without it, at worst {max(marked):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "labels", "names"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--alone", nargs="*", default=[], help="names to try against the background too")
    arguments = parser.parse_args()
    by_id = read_names(arguments.names)
    names = list(by_id.values())
    numbers = np.zeros(2**16, np.uint8)
    numbers[list(map(int, by_id))] = range(1, len(names) + 1)
    pairs = find_pairs(arguments.images, arguments.images, arguments.labels)
    truths = [numbers[mask_ids(label)] for label in pairs.labels]
    all_names(names, pairs.images, truths)
    for name in arguments.alone:
        one_name(name, 1 + names.index(name), pairs.images, truths)


if __name__ == "__main__":
    main()
