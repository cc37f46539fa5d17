"""`adapt`: from a user's labelled images to a predictor."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from unidense_pl.adaptation.fewshot import learn_task, task_model
from unidense_pl.adaptation.ridge import Ridge
from unidense_pl.errors import UserError
from unidense_pl.hardware import best_device, best_precision
from unidense_pl.labels.encodings import KINDS, ClassEncoding, Kind
from unidense_pl.labels.inference import Ignore, parse_ignore
from unidense_pl.labels.pairs import Pictures, gather_pairs
from unidense_pl.labels.support import Support, read_support
from unidense_pl.models.network import TaskModel
from unidense_pl.models.readout import Features
from unidense_pl.parallel import background_map
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.plan import make_plan, sized
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.refiner_training import train_refiner
from unidense_pl.predictor.scores import Scores
from unidense_pl.progress import progress

MAX_SHOTS = 1000
SIZES = range(64, 2049)
RIDGE_FOLDS = 5
VALIDATION_FOLDS = 3
MANY_SHOTS = 30  # from this many images on, one fold is enough to validate
# The ridge penalty is this over the number of images. Choosing it by cross-validation on ten images is too noisy.
PENALTIES = {"classes": 0.4, "values": 2.5, "normals": 2.5}
# The features of some images are kept for the refiner, within both of these limits.
KEPT_BYTES = 2**30
KEPT_IMAGES = 64
STEP_SIDE = 224  # the least side of the images on which routers are tuned
STEP_PIXELS = 4 * 224**2  # in one router step, which bounds its time and memory
STEP_IMAGES = 10  # the most in one router step


def adapt(
    support: str | Path | None = None,
    *,
    images: Pictures = None,
    labels: Pictures = None,
    kind: Kind | None = None,
    ignore: Ignore | None = None,
    checkpoint: str | Path | None = None,
    backbone: str | None = None,
    flip: bool = True,
    size: int | None = None,
    validate: bool = False,
    seed: int = 0,
    report: Callable[[str], None] | None = print,
) -> Predictor:
    """Learn a task from labelled images.

    Args:
        support: A folder that holds `images/` and `labels/`.
        images: Another folder of images; or a list of paths, Pillow images or arrays.
        labels: The same for labels, or a COCO file. Lists pair by position, and folders by name.
        kind: What the labels are. By default this follows from them where that is clear.
        ignore: Values, or colours as `"#RRGGBB"`, that mean "unlabelled". NaN always does.
        checkpoint: A stage 2 checkpoint. Without one, the base is a pretrained ViT.
        backbone: That ViT, as a timm name or `local-dir:FOLDER`. By default DINOv2-S.
        flip: False if a mirror would change the labels, as for left and right hands.
        size: The backbone sees the area of this many pixels squared. Less is faster and coarser.
        validate: Also estimate the score by holding out support images, as the predictor's `validation`.
        seed: The same input and seed give the same predictor.
        report: Is told what was understood, before any training. None also hides progress.
    """
    say = report or (lambda _: None)
    if kind not in (None, *KINDS):
        raise UserError(f"kind is {kind!r}, and must be one of {', '.join(KINDS)}.")
    if size is not None and size not in SIZES:
        raise UserError(f"size is {size!r}, and must be from {SIZES[0]} to {SIZES[-1]}.")
    if checkpoint is not None and backbone is not None:
        raise UserError("a checkpoint brings its own backbone. Give one of the two.")
    pairs = gather_pairs(support, images, labels)
    if pairs.unpaired:
        say(pairs.left_out())
    least_shots = 2 if validate else 1
    if not least_shots <= len(pairs.images) <= MAX_SHOTS:
        raise UserError(f"got {len(pairs.images)} pairs; adapt takes 1 to {MAX_SHOTS}, and 2 or more to validate.")
    examples = read_support(pairs, kind, parse_ignore(ignore))
    say(examples.describe())
    if isinstance(examples.encoding, ClassEncoding) and len(examples.encoding.codes) < 2:
        raise UserError(
            f"the labels hold only the class {examples.encoding.titles[0]}, and a task needs 2 or more. "
            "Check the files and --ignore."
        )

    base = Base.chosen(checkpoint, backbone, examples.encoding)
    flip = flip and examples.encoding.flippable
    plan = make_plan(base, examples, flip, size)
    fit = partial(_fit, base=base, plan=plan, flip=flip, seed=seed, verbose=report is not None)
    predictor = fit(examples)
    if validate:
        predictor.validation = _validate(examples, fit)
        say(f"Estimated on support images that were held out in turn:\n{predictor.validation}")
    return predictor


@torch.no_grad()
def _fit(support: Support, base: Base, plan: Plan, flip: bool, seed: int, verbose: bool) -> Predictor:
    device = best_device()
    task = support.encoding.task
    label_size = 2 * plan.coarse[0], 2 * plan.coarse[1]
    pairs = background_map(lambda n: (support.image(n, plan.size), support.label(n, label_size)), range(len(support)))
    with best_precision(device):
        viewer = Viewer(_routed(support, base, flip, seed, verbose), plan).eval()
        ridge = Ridge(viewer.model.readout, task, RIDGE_FOLDS)
        kept: dict[int, tuple[int, list[Features]]] = {}  # some images' folds and features, by their index
        for index, (image, label) in enumerate(progress(pairs, "looking", len(support), disable=not verbose)):
            seen = viewer.look(image.to(device))
            fold = ridge.add(seen, label.to(device))
            next_to_keep = len(kept) * _spacing(seen, len(support))
            if fold is not None and index >= next_to_keep:
                kept[index] = fold, [features.map(torch.Tensor.bfloat16) for features in seen]
        if not kept:
            raise UserError("too few pixels have a label to learn from. Label more of them, or more images.")
        penalty = PENALTIES[support.encoding.kind] / ridge.images
        viewer.model.readout, readouts = ridge.solve(penalty)
        held_out = {index: viewer.read(readouts[fold], seen) for index, (fold, seen) in kept.items()}
        del kept, ridge
        viewer.refiner = train_refiner(support, held_out, plan, flip, seed, verbose)
    return Predictor(viewer, base.identity, support.encoding, support.white, support.ignore)


def _spacing(seen: list[Features], images: int) -> int:
    """One image in this many is kept, so that those which fit are evenly spread over the set."""
    numbers = sum(maps.numel() for features in seen for maps in features if maps is not None)
    image_bytes = numbers * torch.bfloat16.itemsize
    fitting = max(1, min(KEPT_IMAGES, KEPT_BYTES // image_bytes))
    return math.ceil(images / fitting)


def _routed(support: Support, base: Base, flip: bool, seed: int, verbose: bool) -> TaskModel:
    """With a checkpoint, the task's embedding and routers. They are learned on small images, and serve any size."""
    device = best_device()
    task = support.encoding.task
    if base.meta is None:
        return task_model(base.network.to(device), None, task.channels, seed)
    size = sized(support, max(base.trained_size, STEP_SIDE), base.network.backbone.stride)
    images = torch.cat([support.image(index, size) for index in range(len(support))]).to(device)
    labels = torch.cat([support.label(index, size) for index in range(len(support))]).to(device)
    fitting = round(STEP_PIXELS / (size[0] * size[1]))
    batch_size = min(STEP_IMAGES, max(1, fitting))
    recipe = replace(base.recipe, batch_size=batch_size, mirror=base.recipe.mirror and flip)
    network = base.network.to(device)
    meta = base.meta.to(device)
    return learn_task(network, meta, task, images, labels, recipe, seed, verbose=verbose).model()


def _validate(support: Support, fit: Callable[[Support], Predictor]) -> Scores:
    """Learn all over again without each third of the images; with many images, without one third only."""
    from unidense_pl.predictor.scoring import scorer  # torchmetrics is slow to import

    tally = scorer(support.encoding, support)
    everything = range(len(support))
    folds = 1 if len(support) >= MANY_SHOTS else min(VALIDATION_FOLDS, len(support))
    for fold in range(folds):
        held = everything[fold::VALIDATION_FOLDS]
        predictor = fit(support.take([index for index in everything if index not in held]))
        for index in held:
            stored = support.stored(index)
            tally.add(predictor.decided(support.images[index], stored.shape[:2]), stored)
    return tally.scores()
