"""Of the plans that were tried, the cheapest that does about as well as the best."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from unidense_pl.labels.support import Support
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.trials import Trial

LEAST_GROUPS = 4  # with fewer different images, the first plan is kept


class Option(NamedTuple):
    trial: Trial
    looks: Sequence[bool]  # which of its own are taken

    @property
    def cost(self) -> int:
        return self.trial.plan_with(self.looks).cost


def can_choose(groups: Iterable[int]) -> bool:
    return len(set(groups)) >= LEAST_GROUPS


def chosen_trial(trials: Sequence[Trial], support: Support, tie: float) -> Trial:
    """`support` holds the images to judge by, which come first among those that the trials have seen.

    A plan ties if its squared error is within the factor `tie` of the best's.
    """
    options = [Option(trial, looks) for trial in trials for looks in _subsets(len(trial.viewer.plan.looks))]
    judges = [index for index in trials[0].outputs if index < len(support)]
    if len(options) == 1 or not can_choose(support.groups[index] for index in judges):
        return trials[0]
    errors = torch.stack([_errors(options, support, index) for index in judges]).sum(0)
    best = min(compress(options, errors <= tie * errors.min()), key=lambda option: option.cost)
    best.trial.keep_looks(best.looks)
    return best.trial


def _subsets(looks: int) -> Iterator[list[bool]]:
    """All of them; and the first with the last, which differ most. It takes two for them to agree or not."""
    yield [True] * looks
    if looks > 2:
        yield [True, *[False] * (looks - 2), True]


def _errors(options: Sequence[Option], support: Support, index: int) -> Tensor:
    """Each option's squared error on one image, as the ridge regression weighs it."""
    task = support.encoding.task
    size = options[0].trial.viewer.plan.coarse
    label = support.label(index, size)
    targets, weights = task.targets(label), task.pixel_weights(label)
    outputs = (Viewer.mean(list(compress(trial.outputs[index], looks))).cpu() for trial, looks in options)
    return torch.stack([(weights * (output - targets).square()).mean() for output in outputs])
