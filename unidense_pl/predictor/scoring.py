"""Scoring a user's task with the benchmark's metrics, pooled over all labelled pixels and in the labels' own unit."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import name_key
from unidense_pl.labels.encodings import ClassEncoding, Encoding, NormalEncoding, ObjectEncoding, ValueEncoding
from unidense_pl.labels.label import palette_table
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.labels.support import Support
from unidense_pl.predictor.object_scoring import ObjectScorer
from unidense_pl.predictor.scores import Scores
from unidense_pl.tasks.metrics import AbsoluteError, Angle, ClassIoU, RootMeanSquare, RootMeanSquareAngle

SAME_COLOUR = 8  # how far a lossy format moves the commonest value of an area
BINARY = [[0], [1]], [[0], [255]]
SAMPLE_PIXELS = 2**19
BAND_PIXELS = 2**18  # an image is scored in bands of about this many, which bounds the memory


class ClassScorer:
    """A class that the task never learned counts, as one that it always misses."""

    measure = "1 - mean IoU"

    def __init__(self, learned: ClassEncoding, truth: ClassEncoding, labelled: Support) -> None:
        self.truth = truth
        self.ignored = labelled.ignored
        self.titles = learned.titles
        self.numbers = np.array(_match(learned, truth))
        for index in np.flatnonzero(self.numbers < 0):
            self.numbers[index] = len(self.titles)
            self.titles.append(f"{truth.titles[index]} (never learned)")
        if len(self.titles) == len(learned.codes) + len(truth.codes):
            raise UserError(
                f"the labels hold {truth.describe()}, and the task knows none of them: it has {learned.describe()}. "
                "Save them as the support labels were."
            )
        self.overlap = ClassIoU(len(self.titles))
        self.images = 0

    def expected(self, stored: Array) -> Array:
        """A label as `Predictor.decide` would give it, with NaN where it has none."""
        numbers = self.truth.encode(stored, self.ignored)
        renumbered = self.numbers.astype(np.float32)[np.nan_to_num(numbers).astype(int)]
        return np.where(np.isnan(numbers), numbers, renumbered)

    def errors(self, decided: Array, expected: Array) -> Array:
        return np.where(np.isnan(expected), expected, decided != expected)[..., 0]

    def add(self, decided: Array, stored: Array, holes: Array | None = None) -> float | None:
        """Returns this image's own error, if it has a labelled pixel. `holes` are where the image has no data."""
        own = ClassIoU(len(self.titles))
        for predicted, labels in _bands(decided, stored, holes, self.expected):
            band = _planes(predicted), _planes(labels)
            own.update(*band)
            self.overlap.update(*band)
        self.images += 1
        found, true, predicted_counts = own.counts()
        if not true.any():
            return None
        # A class that is predicted but absent counts here, so that such an image ranks as a bad one.
        return 1 - float((found / (true + predicted_counts - found)).nanmean())

    def scores(self) -> Scores:
        found, true, predicted = self.overlap.counts()
        overlaps = self.overlap.compute().view(-1)
        dice = 2 * overlaps / (1 + overlaps)
        shares = true / true.sum()
        columns = {"IoU": overlaps, "precision": found / predicted, "recall": found / true, "share": shares}
        columns["Dice"] = dice
        rows = {
            title: {name: None if column[n].isnan() else float(column[n]) for name, column in columns.items()}
            for n, title in enumerate(self.titles)
        }
        overall = {"mean IoU": float(overlaps.nanmean()), "pixel accuracy": float(found.sum() / true.sum())}
        overall["mean Dice"] = float(dice.nanmean())
        constant = 1 - float(shares.max() / true.count_nonzero())  # the commonest class everywhere
        return Scores(overall, rows, self.images, self.measure, 1 - overall["mean IoU"], constant)


def _match(learned: ClassEncoding, truth: ClassEncoding) -> list[int]:
    """Each true class's number in the task, or -1: by name, by colour or by id, whichever both sides have."""
    if learned.names and truth.names:
        numbers = {name_key(name): number for number, name in enumerate(learned.names)}
        return [numbers.get(name_key(name), -1) for name in truth.names]
    in_colour = any(side.palette is None and len(side.codes[0]) == 3 for side in (learned, truth))
    if in_colour or (learned.palette and truth.palette):
        ours, theirs = _colours(learned), _colours(truth)
    else:
        ours, theirs = np.array(learned.codes), np.array(truth.codes)
    if ours.tolist() in BINARY and theirs.tolist() in BINARY:
        return [0, 1]
    gaps = abs(theirs[:, None] - ours).max(2)
    far_apart = (abs(ours[:, None] - ours).max(2) < 4 * SAME_COLOUR).sum() == len(ours)
    large = theirs.max(1) > 4 * SAME_COLOUR  # small numbers are ids, which must match exactly
    slack = np.where(far_apart & large, SAME_COLOUR, 0)
    return np.where(gaps.min(1) <= slack, gaps.argmin(1), -1).tolist()


def _colours(encoding: ClassEncoding) -> Array:
    if encoding.palette:
        return palette_table(encoding.palette)[np.ravel(encoding.codes)].astype(int)
    return np.array(encoding.codes)


class ValueScorer:
    """Values are scored channel by channel, and normals as whole vectors."""

    def __init__(self, learned: ValueEncoding, truth: ValueEncoding, labelled: Support) -> None:
        if len(truth.low) not in (1, len(learned.low)):
            raise UserError(f"the labels have {len(truth.low)} channels, and the task has {len(learned.low)}.")
        self.learned = learned
        self.truth = truth
        self.ignored = labelled.ignored
        self.normals = isinstance(learned, NormalEncoding)
        self.measure = "angle in degrees" if self.normals else "absolute error"
        self.mean_metric = Angle if self.normals else AbsoluteError
        root_metric = RootMeanSquareAngle if self.normals else RootMeanSquare
        parts = 1 if self.normals else len(learned.low)
        self.means = [self.mean_metric() for _ in range(parts)]
        self.roots = [root_metric() for _ in range(parts)]
        self.every = (len(labelled) * math.prod(labelled.shape) // SAMPLE_PIXELS) | 1
        self.sample: list[Tensor] = []  # of the labels, for the constant
        self.images = 0

    def expected(self, stored: Array) -> Array:
        return np.where(self.truth.known(stored, self.ignored)[..., None], stored.astype(np.float32), np.nan)

    def errors(self, decided: Array, expected: Array) -> Array:
        errors, counted = self.mean_metric().pixels(*self._comparable(decided, expected))
        return torch.where(counted, errors, torch.nan)[0, 0].numpy()

    def add(self, decided: Array, stored: Array, holes: Array | None = None) -> float | None:
        own = self.mean_metric()
        for predicted, labels in _bands(decided, stored, holes, self.expected):
            prediction, truth = self._comparable(predicted, labels)
            own.update(prediction, truth)
            self.sample.append(truth.flatten(2)[..., :: self.every].clone())
            parts = zip(prediction.chunk(len(self.means), 1), truth.chunk(len(self.means), 1), strict=True)
            for mean, root, part in zip(self.means, self.roots, parts, strict=True):
                mean.update(*part)
                root.update(*part)
        self.images += 1
        return float(own.compute()) if own.denominator else None

    def scores(self) -> Scores:
        def figures(mean: float, root: float) -> dict[str, float]:
            return {f"mean {self.measure}": mean, "root mean square": root}

        means = [float(metric.compute()) for metric in self.means]
        roots = [float(metric.compute()) for metric in self.roots]
        overall = figures(fmean(means), fmean(root**2 for root in roots) ** 0.5)
        channels = range(len(means)) if len(means) > 1 else ()
        rows: dict[str, dict[str, float | None]] = {f"channel {n}": {**figures(means[n], roots[n])} for n in channels}
        return Scores(overall, rows, self.images, self.measure, fmean(means), self._constant_error())

    def _constant_error(self) -> float:
        labels = torch.cat(self.sample, 2)[..., None]
        metric = self.mean_metric()
        metric.update(self.learned.task.constant(labels).expand_as(labels), labels)
        return float(metric.compute())

    def _comparable(self, decided: Array, expected: Array) -> tuple[Tensor, Tensor]:
        """As the metrics take them: with equally many channels, and normals in [0, 1]."""
        if self.normals:
            decided, expected = self.learned.scaled(decided), self.truth.scaled(expected)
        prediction = _planes(decided)
        return prediction, _planes(expected).expand_as(prediction)


def _bands(
    decided: Array, stored: Array, holes: Array | None, expected: Callable[[Array], Array]
) -> Iterator[tuple[Array, Array]]:
    step = max(1, BAND_PIXELS // stored.shape[1])
    missing = None if holes is None else nearest(holes, stored.shape)
    for top in range(0, len(stored), step):
        rows = slice(top, top + step)
        labels = expected(stored[rows])
        if missing is not None:
            labels[missing[rows]] = np.nan
        yield decided[rows], labels


def _planes(pixels: Array) -> Tensor:
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]


Scorer = ClassScorer | ObjectScorer | ValueScorer


def scorer(learned: Encoding, labelled: Support) -> Scorer:
    truth = labelled.encoding
    if isinstance(learned, ObjectEncoding) and isinstance(truth, ObjectEncoding):
        return ObjectScorer(learned, truth)
    if isinstance(learned, ClassEncoding) and isinstance(truth, ClassEncoding):
        return ClassScorer(learned, truth, labelled)
    assert isinstance(learned, ValueEncoding) and isinstance(truth, ValueEncoding)
    return ValueScorer(learned, truth, labelled)
