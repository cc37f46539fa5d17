"""Sharing images out between training, validation and test, with near-duplicates on one side."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from unidense_pl.data.seeds import seeded
from unidense_pl.labels.duplicates import duplicate_groups
from unidense_pl.labels.rasters.raster import Array

HELD_SHARE = 0.15  # of a task's images, for validation and again for test
USUAL_SHOTS = 10  # a small task keeps this many for training if it can
STRICTER = 0.95, 0.99, 0.999  # correlations for images that nearly all look alike, as those of a fixed camera do


def group_images(signatures: Array, tasks: Sequence[Array]) -> tuple[Array, bool]:
    """Near-duplicates, and whether some had to be told apart more finely. `tasks` has the images of each to split."""
    groups = duplicate_groups(signatures)
    refined = False
    for images in tasks:
        for similar in STRICTER:
            sizes = np.bincount(groups[images])
            if np.count_nonzero(sizes) >= 3 and sizes.max() <= (1 - HELD_SHARE) * len(images):
                break
            members = np.flatnonzero(groups == sizes.argmax())
            finer = duplicate_groups(signatures[members], similar)
            groups[members] = groups.max() + 1 + finer
            refined |= bool(finer.any())
    return groups, refined


def assign_splits(groups: Array, given: Mapping[int, str], needs: Sequence[Array]) -> list[str]:
    """Each image's split. Those that are `given` one keep it, and their near-duplicates follow them.

    Each of `needs` holds the images of a task or a class, which should be in all three. The rarest choose first.
    """
    split_of = {groups[image]: split for image, split in given.items()}
    for images in sorted(needs, key=len):
        sizes = Counter(groups[images].tolist())
        wanted = max(1, min(round(HELD_SHARE * len(images)), (len(images) - USUAL_SHOTS) // 2))
        free = seeded(0, "splits").permutation([group for group in sizes if group not in split_of]).tolist()
        if free and not any(split_of.get(group) == "train" for group in sizes):
            split_of[max(free, key=sizes.__getitem__)] = "train"
        for split in ("test", "val"):
            count = sum(size for group, size in sizes.items() if split_of.get(group) == split)
            free = [group for group in free if group not in split_of]
            for group in free:
                if count + sizes[group] <= wanted:
                    split_of[group] = split
                    count += sizes[group]
            if free and not count:  # every group is larger than what is wanted
                split_of[min(free, key=sizes.__getitem__)] = split
        for group in free:
            split_of.setdefault(group, "train")
    return [given.get(image) or split_of.get(group, "train") for image, group in enumerate(groups)]


def leaked_images(groups: Array, splits: Sequence[str]) -> list[int]:
    """Those outside the training split that have a near-duplicate in it."""
    trained = {group for group, split in zip(groups, splits, strict=True) if split == "train"}
    return [image for image, split in enumerate(splits) if split != "train" and groups[image] in trained]
