"""From a task's entry and its labels to its definition in the benchmark."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unidense_pl.data.own.labelled import LabelFacts
from unidense_pl.data.own.tasks_file import TaskEntry
from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import LEAST_SHARE, ClassEncoding, Encoding, NormalEncoding, show
from unidense_pl.labels.inference import parse_ignore
from unidense_pl.labels.support import Support
from unidense_pl.tasks.benchmark import MASK_THRESHOLD, MEAN_IOU, BenchmarkTask
from unidense_pl.tasks.rules import BinaryMaps, Rule
from unidense_pl.tasks.task import Masks


def listed_classes(entry: TaskEntry, support: Support) -> dict[str, int]:
    """The title of each class that the task lists, and its number among the labels' classes."""
    encoding = support.encoding
    if not isinstance(encoding, ClassEncoding):
        return {}
    if len(encoding.codes) < 2:
        raise UserError(f"its labels hold only the class {encoding.titles[0]}. Check the files and `ignore`.")
    found: dict[str, int] = {}
    for title, word in entry.classes:
        number = _class_number(word, support, encoding)
        if number in found.values():
            raise UserError(f"`classes` has the class {word} twice.")
        unnamed = entry.name if len(entry.classes) == 1 and not encoding.names else encoding.distinct_names[number]
        found[title or unnamed] = number
    return found


def _class_number(word: str, support: Support, encoding: ClassEncoding) -> int:
    if word in (encoding.names or ()):
        return (encoding.names or []).index(word)
    try:
        codes = [code for named in parse_ignore(word) or () for code in support.form.stored(named)]
    except UserError:  # neither a number nor a colour that these labels could hold
        codes = []
    matches = [number for number, code in enumerate(encoding.codes) if tuple(code) in codes]
    if len(matches) != 1:
        ignored = f", and ignore {', '.join(map(show, support.ignored))}" if support.ignored else ""
        raise UserError(
            f"`classes` has {word}, which is no class of its labels. They hold {', '.join(encoding.titles)}{ignored}."
        )
    return matches[0]


def fitted_encoding(encoding: Encoding, training: Sequence[LabelFacts]) -> Encoding:
    """With the classes' shares or the values' range of the training split alone."""
    lows = np.fmin.reduce([facts.lows for facts in training])
    highs = np.fmax.reduce([facts.highs for facts in training])
    if np.isnan(lows).any():
        raise UserError("no pixel of its training images has a label. Check the files and `ignore`.")
    if isinstance(encoding, ClassEncoding):
        pixels = np.array([facts.class_pixels for facts in training]).sum(0)
        return replace(encoding, shares=(pixels / pixels.sum()).clip(min=LEAST_SHARE).tolist())
    if isinstance(encoding, NormalEncoding):
        return encoding
    return replace(encoding, low=lows.tolist(), high=highs.tolist(), reach=None)


def define_task(entry: TaskEntry, encoding: Encoding, listed: dict[str, int], **place: Any) -> BenchmarkTask:
    """`place` says where the shards hold it: its `file`, `image_set` and `first_bit`."""
    signed = not isinstance(encoding, ClassEncoding) and min(encoding.low) < 0  # it may be a direction
    kind = replace(encoding.task, flippable=entry.flip and encoding.flippable and not signed)
    whole = BenchmarkTask(entry.name, entry.name, kind, rule=Rule(), metrics=(MEAN_IOU,), **place)
    if listed:
        masks = Masks(len(listed), MASK_THRESHOLD, flippable=entry.flip)
        return replace(whole, kind=masks, rule=BinaryMaps(tuple(listed.values())), classes=listed)
    if isinstance(encoding, ClassEncoding):
        return replace(whole, classes={title: number for number, title in enumerate(encoding.distinct_names)})
    if isinstance(encoding, NormalEncoding):
        return replace(whole, metrics=("true_angle",))
    return replace(whole, rule=encoding.rule, metrics=("mae", "true_rmse"))
