"""Which fits a user's options call for: of which plans, and whether a teacher first labels further images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unidense_pl.labels.rasters.raster import Picture
from unidense_pl.labels.support import Support
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.choice import can_choose
from unidense_pl.predictor.fitting import Fit, Fitter
from unidense_pl.predictor.plan import Candidate, fast_candidates, usual_candidates
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.teaching import with_predicted


class Learned(NamedTuple):
    predictor: Predictor
    judged: Fit  # of the labels alone. A teacher has seen them all, so its pupil has no held-out image


@dataclass(frozen=True)
class Learner:
    fitter: Fitter
    bases: Sequence[Base]
    size: int | None
    fast: bool
    unlabelled: Sequence[Picture]

    def learn(self, support: Support, report: Callable[[str], None] | None = None) -> Learned:
        own = self._fit(support, self.fast)
        if not self.unlabelled:
            return Learned(own.predictor, own)
        teacher = self._fit(support, fast=False) if self.fast else own
        taught = with_predicted(support, teacher.predictor, self.unlabelled, report)
        fitter = replace(self.fitter, flip=self.fitter.flip and not own.mirror_is_wrong, lengths=[own.length])
        chosen = Candidate(own.base, own.predictor.viewer.plan)
        return Learned(fitter.fit(support, [chosen], taught).predictor, own)

    def _fit(self, support: Support, fast: bool) -> Fit:
        flip = self.fitter.flip
        if fast:
            candidates = fast_candidates(self.bases[0], support, flip)
        else:
            candidates = [one for base in self.bases for one in usual_candidates(base, support, flip, self.size)]
        fitter = replace(self.fitter, tie=1) if fast else self.fitter
        fit = fitter.fit(support, candidates if can_choose(support.groups) else candidates[:1])
        if fit.mirror_is_wrong and len(fit.predictor.viewer.plan.looks) == 1:  # it takes two to tell a confidence
            upright = replace(self, fitter=replace(self.fitter, flip=False))
            return upright._fit(support, fast)._replace(mirror_is_wrong=True)
        return fit
