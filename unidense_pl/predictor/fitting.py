"""From support images of one scale to a predictor: routers, the readout, the refiner."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import embed, learn_task, seeded_weights, task_model
from unidense_pl.adaptation.ridge import Ridge
from unidense_pl.errors import UserError
from unidense_pl.hardware import best_precision
from unidense_pl.labels.crowding import with_crowds
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.support import Support
from unidense_pl.models.network import TaskModel
from unidense_pl.models.readout import Features
from unidense_pl.parallel import background_map
from unidense_pl.predictor.band_mixer import BandMixer
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.familiarity import Familiarity
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.plan import sized
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.refiner_training import train_refiner
from unidense_pl.predictor.resemblance import support_centroids
from unidense_pl.predictor.scale import Scale
from unidense_pl.predictor.self_check import SelfCheck, check
from unidense_pl.progress import progress

RIDGE_FOLDS = 5
# The ridge penalty is this over the number of images. Choosing it by cross-validation on ten images is too noisy.
PENALTIES = {"classes": 0.4, "objects": 0.4, "soft": 0.4, "values": 2.5, "normals": 2.5}
# The features of some images are kept for the refiner, within both of these limits.
KEPT_BYTES = 2**30
KEPT_IMAGES = 64
STEP_SIDE = 224  # the least side of the images on which routers are tuned
STEP_PIXELS = 4 * 224**2  # in one router step, which bounds its time and memory
STEP_IMAGES = 10  # the most in one router step
MIRROR_LOSS = 0.5  # a mirror is wrong if it costs this share of what the readout gains over a constant


@torch.no_grad()
def fit(
    support: Support, base: Base, plan: Plan, scale: Scale, flip: bool, seed: int, report: Callable[[str], None] | None
) -> tuple[Predictor, SelfCheck]:
    device = base.device
    verbose = report is not None
    mixer = None
    if support.bands.count != 3:
        mixer = BandMixer(support.bands.count)
        mixer.fit(support)
    with best_precision(device):
        model = _routed(support, base.reading(plan.depths), mixer, flip, seed, verbose)
        if mixer is not None:
            with seeded_weights(seed):
                model.readout = mixer.to(device).widened(model.readout)
        viewer = Viewer(model, plan, mixer=mixer).eval()
        taught = with_crowds(support, seed)
        held_out, seen = _solve_readout(viewer, taught, verbose)
        real = [index for index in held_out if index < len(support)]
        familiarity = Familiarity.of({index: seen[index] for index in real}, support.groups, seed)
        del seen
        if viewer.plan != plan:
            flip = False
            if report:
                report("A mirror would change these values, as it does a direction, so none is used.")
        viewer.refiner = train_refiner(taught, held_out, viewer.plan, flip, seed, verbose)
        centroids = support_centroids(viewer, support, seed)
        checked = check(viewer, support, {index: held_out[index] for index in real})
    about_files = support.encoding, support.bands, support.ignore, scale
    return Predictor(viewer, base.identity, *about_files, centroids, familiarity, checked.sharpness), checked


def _solve_readout(
    viewer: Viewer, support: Support, verbose: bool
) -> tuple[dict[int, Tensor], dict[int, list[Features]]]:
    """Sets the viewer's readout, and drops its mirrored looks if the labels contradict them.

    Returns, for some images by their index, the maps of a readout that has not seen them or their near-duplicates;
    and their features.
    """
    device = viewer.model.readout.fine.weight.device
    plan = viewer.plan
    label_size = 2 * plan.coarse[0], 2 * plan.coarse[1]
    pairs = background_map(lambda n: (support.image(n, plan.size), support.label(n, label_size)), range(len(support)))
    ridge, mirrored = (Ridge(viewer.model.readout, support.encoding.task, RIDGE_FOLDS) for _ in range(2))
    flipped = [look.flipped for look in plan.looks]
    upright = [not look.flipped for look in plan.looks]
    kept: dict[int, tuple[int, list[Features]]] = {}  # some images' folds and features, by their index
    for index, (image, label) in enumerate(progress(pairs, "looking", len(support), disable=not verbose)):
        seen = viewer.look(image.to(device))
        group = support.groups[index]
        fold = ridge.add(list(compress(seen, upright)), label.to(device), group)
        if any(flipped):
            mirrored.add(list(compress(seen, flipped)), label.to(device), group)
        next_to_keep = len(kept) * _spacing(seen, len(support))
        if fold is not None and index >= next_to_keep:
            kept[index] = fold, [features.map(torch.Tensor.bfloat16) for features in seen]
    if not kept:
        raise UserError("too few pixels have a label to learn from. Label more of them, or more images.")

    penalty = PENALTIES[support.encoding.kind] / ridge.images
    if any(flipped) and _mirror_is_wrong(ridge, mirrored, penalty):
        viewer.plan = replace(plan, looks=tuple(compress(plan.looks, upright)))
        kept = {index: (fold, list(compress(seen, upright))) for index, (fold, seen) in kept.items()}
    elif any(flipped):
        ridge.absorb(mirrored)
    viewer.model.readout, readouts = ridge.solve(penalty)
    held_out = {index: viewer.read(readouts[fold], seen) for index, (fold, seen) in kept.items()}
    return held_out, {index: seen for index, (_, seen) in kept.items()}


def _mirror_is_wrong(upright: Ridge, mirrored: Ridge, penalty: float) -> bool:
    """A readout of upright images does as well on mirrored ones, unless a mirror changes the values."""
    own, in_mirror, constant = upright.held_out_errors(mirrored, penalty)
    return in_mirror - own > MIRROR_LOSS * abs(constant - own)


def _spacing(seen: list[Features], images: int) -> int:
    """One image in this many is kept, so that those which fit are evenly spread over the set."""
    numbers = sum(maps.numel() for features in seen for maps in features if maps is not None)
    image_bytes = numbers * torch.bfloat16.itemsize
    fitting = max(1, min(KEPT_IMAGES, KEPT_BYTES // image_bytes))
    return math.ceil(images / fitting)


def _routed(support: Support, base: Base, mixer: BandMixer | None, flip: bool, seed: int, verbose: bool) -> TaskModel:
    """With a checkpoint, the task's embedding and routers. They are learned on small images, and serve any size."""
    device = base.device
    task = support.encoding.task
    if base.meta is None:
        return task_model(base.network, None, task.channels, seed)
    size = sized(support, max(base.trained_size, STEP_SIDE), base.network.backbone.stride)
    scenes = (support.image(index, size) for index in range(len(support)))
    images = torch.cat([image if mixer is None else mixer(image)[0] for image in scenes]).to(device)
    labels = torch.cat([support.label(index, size) for index in range(len(support))]).to(device)
    fitting = round(STEP_PIXELS / (size[0] * size[1]))
    batch_size = min(STEP_IMAGES, max(1, fitting))
    if base.looks_closely:  # such looks gain nothing from tuned routers
        model = task_model(base.network, base.meta, task.channels, seed)
        model.embedding = embed(base.meta, task, images, labels, batch_size)
        return model
    mirror = base.recipe.mirror and flip and isinstance(support.encoding, ClassEncoding)  # values are tested later
    recipe = replace(base.recipe, batch_size=batch_size, mirror=mirror)
    return learn_task(base.network, base.meta, task, images, labels, recipe, seed, verbose=verbose).model()
