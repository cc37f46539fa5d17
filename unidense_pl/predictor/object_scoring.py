"""Scoring objects: a predicted one matches a true one if their IoU is over a half."""

from collections import Counter

import numpy as np

from unidense_pl.labels.annotations.drawing import name_key
from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.objects import classes_of
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.predictor.scores import Scores


class ObjectScorer:
    """Predictions and labels are [height, width, 2]: ids, and zones. A label's zones are NaN where it has none."""

    measure = "1 - object accuracy"

    def __init__(self, learned: ObjectEncoding, truth: ObjectEncoding) -> None:
        self.learned = learned
        self.truth = truth
        self.matches = 0
        self.matches_by_class: Counter[str] = Counter()
        self.predicted: Counter[str] = Counter()
        self.true: Counter[str] = Counter()
        self.shared_pixels = 0
        self.all_pixels = 0  # of objects, on both sides together
        self.images = 0

    def expected(self, stored: Array) -> Array:
        return np.where(np.isnan(stored[..., 1:]), np.nan, stored)

    def errors(self, decided: Array, expected: Array) -> Array:
        """All pixels of the objects that have no match."""
        ours, theirs = _ids(decided, expected)
        our_matches, their_matches = _matches(ours, theirs)
        wrong = ~np.isin(ours, [0, *our_matches]) | ~np.isin(theirs, [0, *their_matches])
        return np.where(np.isnan(expected[..., 0]), np.nan, wrong)

    def add(self, decided: Array, stored: Array, holes: Array | None = None) -> float | None:
        expected = self.expected(stored)
        if holes is not None:
            expected[nearest(holes, stored.shape)] = np.nan
        ours, theirs = _ids(decided, expected)
        our_names = _class_names(self.learned, ours, decided)
        their_names = _class_names(self.truth, theirs, expected)
        pairs = list(zip(*_matches(ours, theirs), strict=True))
        self.matches += len(pairs)
        self.matches_by_class.update(our_names[a] for a, b in pairs if our_names[a] == their_names[b])
        self.predicted.update(our_names.values())
        self.true.update(their_names.values())
        self.shared_pixels += int(((ours > 0) & (theirs > 0)).sum())
        self.all_pixels += int(np.count_nonzero(ours) + np.count_nonzero(theirs))
        self.images += 1
        if np.isnan(expected).all():
            return None
        return 1 - _accuracy(len(pairs), len(our_names), len(their_names))

    def scores(self) -> Scores:
        overall = _figures(self.matches, self.predicted.total(), self.true.total())
        overall["Dice"] = 2 * self.shared_pixels / self.all_pixels if self.all_pixels else 1.0
        names = sorted({*self.predicted, *self.true}) if min(self.learned.rim, self.truth.rim) > 2 else []
        rows: dict[str, dict[str, float | None]] = {
            name: {**_figures(self.matches_by_class[name], self.predicted[name], self.true[name])} for name in names
        }
        constant = 1 - _accuracy(0, 0, self.true.total())
        return Scores(overall, rows, self.images, self.measure, 1 - overall["object accuracy"], constant)


def _figures(matches: int, predicted: int, true: int) -> dict[str, float]:
    counts = {"matches": matches, "objects": predicted, "true objects": true}
    return {"object accuracy": _accuracy(matches, predicted, true), **counts}


def _accuracy(matches: int, predicted: int, true: int) -> float:
    """Matches, over matches plus false objects plus missed ones."""
    return matches / (predicted + true - matches) if predicted + true else 1.0


def _ids(decided: Array, expected: Array) -> tuple[Array, Array]:
    """Without unlabelled pixels, and without the predicted objects that lie mostly on those."""
    known = ~np.isnan(expected[..., 0])
    ours = decided[..., 0].astype(np.int64)
    areas = np.bincount(ours.ravel())
    judged = 2 * np.bincount(ours[known], minlength=len(areas)) > areas
    return ours * (judged[ours] & known), np.nan_to_num(expected[..., 0]).astype(np.int64)


def _matches(ours: Array, theirs: Array) -> tuple[list[int], list[int]]:
    """The ids on both sides, pair by pair."""
    base = theirs.max() + 1
    pairs, both = np.unique((ours * base + theirs)[(ours > 0) & (theirs > 0)], return_counts=True)
    our_ids, their_ids = np.divmod(pairs, base)
    either = np.bincount(ours.ravel())[our_ids] + np.bincount(theirs.ravel())[their_ids] - both
    matched = 2 * both > either
    return our_ids[matched].tolist(), their_ids[matched].tolist()


def _class_names(encoding: ObjectEncoding, ids: Array, layers: Array) -> dict[int, str]:
    classes = classes_of(ids, np.nan_to_num(layers[..., 1]).astype(np.uint8), encoding.rim)
    names = list(map(name_key, encoding.object_classes))
    return {number: names[classes[number] - 1] for number in np.unique(ids[ids > 0]).tolist()}
