"""Scores for a user's task, pooled over all labelled pixels and in the labels' own unit."""

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding, NormalEncoding, ValueEncoding
from unidense_pl.labels.images import Array, palette_table
from unidense_pl.labels.support import Support
from unidense_pl.predictor.scores import Scores

SAME_COLOUR = 8  # how far a lossy format moves the commonest value of an area
BINARY = [[0], [1]], [[0], [255]]


class ClassScorer:
    """A class that the task never learned counts, as one that it always misses."""

    measure = "1 - mean IoU"

    def __init__(self, learned: ClassEncoding, truth: ClassEncoding, labelled: Support) -> None:
        self.truth = truth
        self.ignored = labelled.ignored
        self.titles = learned.titles
        self.images = 0
        self.numbers = np.array(_match(learned, truth))
        for index in np.flatnonzero(self.numbers < 0):
            self.numbers[index] = len(self.titles)
            self.titles.append(f"{truth.titles[index]} (never learned)")
        if len(self.titles) == len(learned.codes) + len(truth.codes):
            raise UserError(
                f"the labels hold {truth.describe()}, and the task knows none of them: it has {learned.describe()}. "
                "Save them as the support labels were."
            )
        self.confusion = np.zeros((len(self.titles),) * 2, np.int64)

    def expected(self, stored: Array) -> Array:
        """A label as `Predictor.decide` would give it, with NaN where it has none."""
        numbers = self.truth.encode(stored, self.ignored)
        return np.where(np.isnan(numbers), numbers, self.numbers.astype(np.float32)[np.nan_to_num(numbers).astype(int)])

    def errors(self, decided: Array, expected: Array) -> Array:
        return np.where(np.isnan(expected), expected, decided != expected)[..., 0]

    def add(self, decided: Array, stored: Array) -> float | None:
        """Returns this image's own error, if it has a labelled pixel."""
        expected = self.expected(stored)
        count = len(self.titles)
        known = ~np.isnan(expected)
        cells = expected[known].astype(int) * count + decided[known]
        confusion = np.bincount(cells, minlength=count**2).reshape(count, count)
        self.confusion = self.confusion + confusion
        self.images = self.images + 1
        either = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
        return float(1 - (confusion.diagonal()[either > 0] / either[either > 0]).mean()) if known.any() else None

    def scores(self) -> Scores:
        hits = self.confusion.diagonal()
        true = self.confusion.sum(1)
        predicted = self.confusion.sum(0)
        union = true + predicted - hits
        rows = {}
        for n, title in enumerate(self.titles):
            wholes = {"IoU": union[n] if true[n] else 0, "precision": predicted[n], "recall": true[n]}
            rows[title] = {name: float(hits[n] / whole) if whole else None for name, whole in wholes.items()}
            rows[title]["share"] = float(true[n] / true.sum())
        mean = float((hits[true > 0] / union[true > 0]).mean())
        return Scores({"mean IoU": mean, "pixel accuracy": float(hits.sum() / true.sum())}, rows, self.images)


def _match(learned: ClassEncoding, truth: ClassEncoding) -> list[int]:
    """Each true class's number in the task, or -1: by name, by colour or by id, whichever both sides have."""
    if learned.names and truth.names:
        return [learned.names.index(name) if name in learned.names else -1 for name in truth.names]
    sides = learned, truth
    if any(side.palette is None and len(side.codes[0]) == 3 for side in sides) or all(side.palette for side in sides):
        ours, theirs = (
            palette_table(side.palette)[np.ravel(side.codes)].astype(int) if side.palette else np.array(side.codes)
            for side in sides
        )
    else:
        ours, theirs = (np.array(side.codes) for side in sides)
    if ours.tolist() in BINARY and theirs.tolist() in BINARY:
        return [0, 1]
    gaps = abs(theirs[:, None] - ours).max(2)
    spaced = (abs(ours[:, None] - ours).max(2) < 4 * SAME_COLOUR).sum() == len(ours)
    slack = np.where(spaced & (theirs.max(1) > 4 * SAME_COLOUR), SAME_COLOUR, 0)  # small numbers are ids
    return np.where(gaps.min(1) <= slack, gaps.argmin(1), -1).tolist()


class ValueScorer:
    def __init__(self, learned: ValueEncoding, truth: ValueEncoding, labelled: Support) -> None:
        if len(truth.low) not in (1, len(learned.low)):
            raise UserError(f"the labels have {len(truth.low)} channels, and the task has {len(learned.low)}.")
        self.learned = learned
        self.truth = truth
        self.ignored = labelled.ignored
        self.measure = "angle in degrees" if isinstance(learned, NormalEncoding) else "absolute error"
        self.sums: Array | float = 0
        self.pixels = self.images = 0

    def expected(self, stored: Array) -> Array:
        return np.where(self.truth.known(stored, self.ignored)[..., None], stored.astype(np.float32), np.nan)

    def errors(self, decided: Array, expected: Array) -> Array:
        return self._differences(decided, expected).mean(2)

    def add(self, decided: Array, stored: Array) -> float | None:
        differences = self._differences(decided, self.expected(stored))
        differences = differences[~np.isnan(differences[..., 0])]
        self.sums += np.stack([x.sum(0, dtype=float) for x in (differences, differences**2)])
        self.pixels = self.pixels + len(differences)
        self.images = self.images + 1
        return float(differences.mean(dtype=float)) if len(differences) else None

    def scores(self) -> Scores:
        def figures(means: Array) -> dict[str, float]:
            return {f"mean {self.measure}": float(means[0].mean()), "root mean square": float(means[1].mean() ** 0.5)}

        means = np.divide(self.sums, self.pixels)
        channels = range(means.shape[1]) if means.shape[1] > 1 else ()
        return Scores(figures(means), {f"channel {n}": {**figures(means[:, n])} for n in channels}, self.images)

    def _differences(self, decided: Array, expected: Array) -> Array:
        if not (isinstance(self.learned, NormalEncoding) and isinstance(self.truth, NormalEncoding)):
            return abs(decided - expected)
        ours = self.learned.vectors(decided)
        theirs = self.truth.vectors(expected)
        sine = np.linalg.norm(np.cross(ours, theirs), axis=2, keepdims=True)
        return np.degrees(np.arctan2(sine, (ours * theirs).sum(2, keepdims=True)))


Scorer = ClassScorer | ValueScorer


def scorer(learned: Encoding, labelled: Support) -> Scorer:
    truth = labelled.encoding
    if isinstance(learned, ClassEncoding) and isinstance(truth, ClassEncoding):
        return ClassScorer(learned, truth, labelled)
    assert isinstance(learned, ValueEncoding) and isinstance(truth, ValueEncoding)
    return ValueScorer(learned, truth, labelled)
