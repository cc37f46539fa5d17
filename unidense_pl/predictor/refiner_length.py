"""How long a refiner should train. Longer finds thin structures better, and learns broad areas by heart."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from unidense_pl.labels.support import Support
from unidense_pl.predictor.choice import can_choose
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.refiner_training import judges_among, train_refiner
from unidense_pl.predictor.self_check import refined_scores
from unidense_pl.tasks.task import Classes, Strengths

TIE = 1.01  # the shorter is taken if its error is within this factor of the best's


def best_length(
    lengths: Sequence[int],
    viewer: Viewer,
    support: Support,
    held_out: Mapping[int, Tensor],
    flip: bool,
    seed: int,
    verbose: bool,
) -> int:
    """Of `lengths`, which are in order, the one that does best on images that its refiner has not seen."""
    has_edges = isinstance(support.encoding.task, Classes | Strengths)
    if len(lengths) == 1 or not has_edges or not can_choose(support.groups[index] for index in held_out):
        return lengths[0]
    judges = {index: held_out[index] for index in judges_among(support, list(held_out))}
    pupils = {index: maps for index, maps in held_out.items() if index not in judges}
    errors = {}
    for length in lengths:
        refiner = train_refiner(support, pupils, list(pupils), viewer.plan, flip, seed, verbose, length)
        scores, _ = refined_scores(Viewer(viewer.model, viewer.plan, refiner, viewer.mixer), support, judges)
        errors[length] = scores.error
    return next(length for length in lengths if errors[length] <= TIE * min(errors.values()))
