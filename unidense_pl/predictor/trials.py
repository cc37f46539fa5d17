"""Trying plans on the support images: each gets a readout, and is judged on images that the readout has not seen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from unidense_pl.adaptation.ridge import Ridge
from unidense_pl.errors import UserError
from unidense_pl.labels.support import Support
from unidense_pl.models.readout import Features
from unidense_pl.parallel import background_map
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.progress import progress

RIDGE_FOLDS = 5
# The ridge penalty is this over the number of images. Choosing it by cross-validation on ten images is too noisy.
PENALTIES = {"classes": 0.4, "objects": 0.4, "soft": 0.4, "values": 2.5, "normals": 2.5}
# The features of some images are kept for the refiner, within both of these limits.
KEPT_BYTES = 3 * 2**29
KEPT_IMAGES = 64
MIRROR_LOSS = 0.5  # a mirror is wrong if it costs this share of what the readout gains over a constant


class Trial:
    """It is given the images one by one. `solve` then sets its viewer's readout, and the held-out outputs."""

    def __init__(self, viewer: Viewer, support: Support, originals: int) -> None:
        self.viewer = viewer
        self.support = support
        self.originals = originals  # the user's own images, which come first
        self.upright = Ridge(viewer.model.readout, support.encoding.task, RIDGE_FOLDS)
        self.mirrored = Ridge(viewer.model.readout, support.encoding.task, RIDGE_FOLDS)
        self.mirror_is_wrong = False
        # For some images by their index, and in the lists for each look:
        self.folds: dict[int, int] = {}
        self.seen: dict[int, list[Features]] = {}
        self.outputs: dict[int, list[Tensor]] = {}  # of a readout that has not seen them or their near-duplicates

    def add(self, index: int, seen: list[Features], label: Tensor, room: int) -> None:
        """Up to `room` images are kept: the originals, evenly spread, and then others."""
        flipped = [look.flipped for look in self.viewer.plan.looks]
        group = self.support.groups[index]
        fold = self.upright.add(list(compress(seen, self._upright_looks)), label, group)
        if any(flipped):
            self.mirrored.add(list(compress(seen, flipped)), label, group)
        is_due = index >= min(len(self.seen) * math.ceil(self.originals / room), self.originals)
        if fold is not None and is_due and len(self.seen) < room:
            self.folds[index] = fold
            self.seen[index] = [features.map(torch.Tensor.bfloat16) for features in seen]

    def solve(self) -> None:
        if not self.seen:
            raise UserError("too few pixels have a label to learn from. Label more of them, or more images.")
        penalty = PENALTIES[self.support.encoding.kind] / self.upright.images
        if self.mirrored.images:
            own, in_mirror, constant = self.upright.held_out_errors(self.mirrored, penalty)
            # A readout of upright images does as well on mirrored ones, unless a mirror changes the values.
            self.mirror_is_wrong = in_mirror - own > MIRROR_LOSS * abs(constant - own)
            if self.mirror_is_wrong:
                self.keep_looks(self._upright_looks)
            else:
                self.upright.absorb(self.mirrored)
        self.viewer.model.readout, readouts = self.upright.solve(penalty)
        self.outputs = {n: self.viewer.outputs(readouts[self.folds[n]], seen) for n, seen in self.seen.items()}
        del self.upright, self.mirrored  # their moments are large

    def keep_looks(self, wanted: Sequence[bool]) -> None:
        self.viewer.plan = self.plan_with(wanted)
        self.seen = {index: list(compress(seen, wanted)) for index, seen in self.seen.items()}
        self.outputs = {index: list(compress(outputs, wanted)) for index, outputs in self.outputs.items()}

    def plan_with(self, wanted: Sequence[bool]) -> Plan:
        return replace(self.viewer.plan, looks=tuple(compress(self.viewer.plan.looks, wanted)))

    @property
    def _upright_looks(self) -> list[bool]:
        return [not look.flipped for look in self.viewer.plan.looks]


def run_trials(viewers: Sequence[Viewer], support: Support, originals: int, verbose: bool) -> list[Trial]:
    """A trial for each, in order. All keep the same images."""
    trials = []
    room = 0
    for viewer in viewers:
        trial = Trial(viewer, support, originals)
        device = viewer.model.readout.fine.weight.device
        examples = _examples(support, viewer.plan)
        for index, (image, label) in enumerate(progress(examples, "looking", len(support), disable=not verbose)):
            seen = viewer.look(image.to(device))
            room = room or _room(seen, sum(map(_breadth, viewers)) / _breadth(viewer))
            trial.add(index, seen, label.to(device), room)
        trial.solve()
        trials.append(trial)
    return trials


def _examples(support: Support, plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
    label_size = 2 * plan.coarse[0], 2 * plan.coarse[1]
    return background_map(lambda n: (support.image(n, plan.size), support.label(n, label_size)), range(len(support)))


def _breadth(viewer: Viewer) -> int:
    """Proportional to the size of an image's features."""
    return viewer.model.readout.fine.in_channels * sum(math.prod(look.size) for look in viewer.plan.looks)


def _room(seen: list[Features], factor: float) -> int:
    """How many images can be kept. All trials' features are `factor` times those `seen`."""
    numbers = sum(maps.numel() for features in seen for maps in features if maps is not None)
    image_bytes = round(factor * numbers * torch.bfloat16.itemsize)
    return max(1, min(KEPT_IMAGES, KEPT_BYTES // image_bytes))
