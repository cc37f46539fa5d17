"""From support images of one scale to a predictor: routers, the plan with its readout, the refiner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import embed, learn_task, seeded_weights, task_model
from unidense_pl.hardware import best_precision
from unidense_pl.labels.crowding import with_crowds
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.support import Support
from unidense_pl.models.network import TaskModel
from unidense_pl.predictor.band_mixer import BandMixer
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.choice import chosen_trial
from unidense_pl.predictor.familiarity import Familiarity
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.plan import Candidate, sized
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.refiner_length import best_length
from unidense_pl.predictor.refiner_training import train_refiner
from unidense_pl.predictor.resemblance import support_centroids
from unidense_pl.predictor.scale import Scale
from unidense_pl.predictor.trials import run_trials

STEP_SIDE = 224  # the least side of the images on which routers are tuned
STEP_PIXELS = 4 * 224**2  # in one router step, which bounds its time and memory
STEP_IMAGES = 10  # the most in one router step


class Fit(NamedTuple):
    predictor: Predictor
    base: Base
    held_out: dict[int, Tensor]  # by their index, some support images' maps from readouts that have not seen them
    mirror_is_wrong: bool
    length: int  # of the refiner's training


@dataclass(frozen=True)
class Fitter:
    scale: Scale
    flip: bool
    tie: float  # a cheaper plan is taken if its squared error is within this factor of the best's
    lengths: Sequence[int]  # factors on the refiner's steps, of which the best is taken
    seed: int
    verbose: bool

    @torch.no_grad()
    def fit(self, support: Support, candidates: Sequence[Candidate], taught: Support | None = None) -> Fit:
        """`taught` is the support with further images after it, which are learned from and judge nothing."""
        first = candidates[0].base  # only a lone base has routers
        taught = with_crowds(taught or support, len(support), self.seed)
        mixer = None
        if support.bands.count != 3:
            mixer = BandMixer(support.bands.count)
            mixer.fit(support)
        with best_precision(first.device):
            routed = self._routed(first, support, mixer)
            viewers = [self._viewer(routed, mixer, candidate) for candidate in candidates]
            trials = run_trials(viewers, taught, len(support), self.verbose)
            trial = chosen_trial(trials, support, self.tie)
            base = candidates[trials.index(trial)].base
            viewer = trial.viewer
            mirror_is_wrong = trial.mirror_is_wrong
            held_out = {index: viewer.mean(outputs) for index, outputs in trial.outputs.items()}
            own = [index for index in held_out if index < len(support)]
            familiarity = Familiarity.of({index: trial.seen[index] for index in own}, support.groups, self.seed)
            del trial, trials  # their features are large
            flip = self.flip and not mirror_is_wrong
            own_held_out = {index: held_out[index] for index in own}
            length = best_length(self.lengths, viewer, support, own_held_out, flip, self.seed, self.verbose)
            viewer.refiner = train_refiner(taught, held_out, own, viewer.plan, flip, self.seed, self.verbose, length)
            centroids = support_centroids(viewer, support, self.seed)
        about_files = support.encoding, support.bands, support.ignore, self.scale
        predictor = Predictor(viewer, base.identity, *about_files, centroids, familiarity)
        return Fit(predictor, base, own_held_out, mirror_is_wrong, length)

    def _viewer(self, routed: TaskModel, mixer: BandMixer | None, candidate: Candidate) -> Viewer:
        base, plan = candidate
        model = routed.on(base.reading(plan.depths).network)
        with seeded_weights(self.seed):
            if plan.depths is not None:
                model.readout = model.network.head.readout(routed.readout.fine.out_channels).to(base.device)
            if mixer is not None:
                model.readout = mixer.to(base.device).widened(model.readout)
        return Viewer(model, plan, mixer=mixer).eval()

    def _routed(self, base: Base, support: Support, mixer: BandMixer | None) -> TaskModel:
        """With a checkpoint, the task's embedding and routers. They are learned on small images, and serve any size."""
        task = support.encoding.task
        if base.meta is None:
            return task_model(base.network, None, task.channels, self.seed)
        size = sized(support, max(base.trained_size, STEP_SIDE), base.network.backbone.stride)
        scenes = (support.image(index, size) for index in range(len(support)))
        images = torch.cat([image if mixer is None else mixer(image)[0] for image in scenes]).to(base.device)
        labels = torch.cat([support.label(index, size) for index in range(len(support))]).to(base.device)
        fitting = round(STEP_PIXELS / (size[0] * size[1]))
        batch_size = min(STEP_IMAGES, max(1, fitting))
        if base.looks_closely:  # such looks gain nothing from tuned routers
            model = task_model(base.network, base.meta, task.channels, self.seed)
            model.embedding = embed(base.meta, task, images, labels, batch_size)
            return model
        # Whether values can be mirrored is tested later.
        mirror = base.recipe.mirror and self.flip and isinstance(support.encoding, ClassEncoding)
        recipe = replace(base.recipe, batch_size=batch_size, mirror=mirror)
        return learn_task(
            base.network, base.meta, task, images, labels, recipe, self.seed, verbose=self.verbose
        ).model()
