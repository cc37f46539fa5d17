"""Training the refiner: many cheap steps on small crops of what the readout gives for images that it has not seen.

Places are (x, y) from -1 to 1 across an image, as `grid_sample` takes them. A "cell" is one of the refiner's outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from unidense_pl.adaptation.fewshot import seeded_weights
from unidense_pl.adaptation.loop import add_gradient, check_finite
from unidense_pl.hardware import full_precision
from unidense_pl.labels.support import Support
from unidense_pl.models.backbone import resize
from unidense_pl.predictor.multiscale import Plan
from unidense_pl.predictor.muon import Muon
from unidense_pl.predictor.refiner import Refiner, follow_edges
from unidense_pl.progress import progress
from unidense_pl.tasks.task import Classes, Task, labelled

CROP = 48
BATCH = 8
PASSES = 8
LEAST_STEPS = 50
MOST_STEPS = 600
ADAM_RATE = 3e-3
MUON_RATE = 0.02
RISING, FALLING = 0.05, 0.7  # the shares of the steps over which the rates rise at first, and fall at the end
ZOOM, STRETCH, TURN = 0.35, 0.175, 0.2  # the most, as logarithms and in radians
USUAL_TRUST = 0.7  # the readout errs in other places than the refiner, so a mixture beats both
TRUSTS = {0.0: 0.9, USUAL_TRUST: 1.0, 1.0: 1.0}  # each with a factor on its error: a small gain on few images is luck
JUDGED_BATCHES = 16
COMMON_SHARE, COMMON_COUNT = 0.65, 20  # a class in either this share or this count of the images is not rare

Batch = tuple[Tensor, Tensor, Tensor]  # images, the readout's maps, labels


def train_refiner(
    support: Support, held_out: Mapping[int, Tensor], plan: Plan, flip: bool, seed: int, verbose: bool
) -> Refiner:
    """`held_out` has the readout's maps for some of the support images, by their index."""
    grid = plan.grid
    assert grid is not None
    task = support.encoding.task
    device = next(iter(held_out.values())).device
    classes = isinstance(task, Classes)
    generator = torch.Generator().manual_seed(seed)
    with seeded_weights(seed):
        refiner = Refiner(task.channels, classes)
    if classes:
        refiner.ties = _ties(support, list(held_out), plan.coarse)
    small = torch.cat([support.image(index, plan.coarse) for index in held_out])
    refiner.mean = small.mean((0, 2, 3))[:, None, None]
    refiner.deviation = small.std().clamp_min(0.01)
    small = refiner.standardise(small).to(device)
    maps = {n: follow_edges(held, image[None]) for (n, held), image in zip(held_out.items(), small, strict=True)}

    def batches(indices: list[int], count: int) -> Iterator[Batch]:
        sources, centres = _centres(support, indices, [maps[n] for n in indices], count * BATCH, generator)
        frames = _frames(centres, grid, classes, flip, generator)
        image_crops, label_crops = _cut(support, indices, sources, frames, grid)
        for rows in torch.arange(len(sources)).split(BATCH):
            images = refiner.standardise(image_crops[rows].to(device, torch.float32))
            guesses = [_sample(maps[indices[sources[row]]], frames[row, None].to(device), CROP) for row in rows]
            images = _disturb(images, generator) if classes else images  # values may depend on brightness
            yield images, torch.cat(guesses), label_crops[rows].to(device)

    def loss(twin: Refiner, batch: Batch) -> Tensor:
        images, guesses, labels = batch
        output = resize(twin(images, guesses).contiguous(), labels.shape[-2:])  # as a prediction is enlarged
        return task.loss(output, labels).mean() + (_dice(task, output, labels) if classes else 0)

    # For values such as depth it would only learn the support images by heart, so some are kept back to judge it.
    judges = [] if classes else list(maps)[1::3]
    pupils = [index for index in maps if index not in judges]
    steps = min(max(PASSES * len(pupils) * math.prod(grid) // (BATCH * CROP**2), LEAST_STEPS), MOST_STEPS)
    refiner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with progress(batches(pupils, steps), "refining", steps, disable=not verbose) as bar:
        _descend(refiner, bar, loss, steps)

    trust = 0.0 if plan.looks[0].blurred else USUAL_TRUST
    if judges:
        unseen = list(batches(judges, JUDGED_BATCHES))
        errors = {}
        for share, handicap in TRUSTS.items():
            refiner.trust.fill_(share)
            errors[share] = handicap * sum(float(loss(refiner, batch)) for batch in unseen)
        trust = min(errors, key=errors.__getitem__)
    refiner.trust.fill_(trust)
    return refiner


def _descend(refiner: Refiner, batches: Iterable[Batch], loss: Callable[[Refiner, Batch], Tensor], steps: int) -> None:
    """Kernels that start from random learn faster with Muon than with Adam."""
    parameters = dict(refiner.named_parameters())
    kernels = {name: p for name, p in parameters.items() if name.startswith("body.") and p.ndim > 1}
    others = [p for name, p in parameters.items() if name not in kernels]
    optimizers = [torch.optim.Adam(others, ADAM_RATE, fused=True), Muon(kernels.values(), MUON_RATE)]

    def rate_scale(step: int) -> float:
        return min((step + 1) / (RISING * steps), (1 - step / steps) / FALLING, 1)

    schedules = [LambdaLR(optimizer, rate_scale) for optimizer in optimizers]
    for batch in batches:
        value = add_gradient(refiner, batch, loss)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            with full_precision(value.device):
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    check_finite(value)


def _ties(support: Support, indices: list[int], size: tuple[int, int]) -> Tensor:
    """Rare classes share one correction. With their own, it would learn their few examples by heart and miss others."""
    counts = torch.cat([support.encoding.task.targets(support.label(n, size)).amax((2, 3)) for n in indices]).sum(0)
    rare = (counts < min(COMMON_SHARE * len(indices), COMMON_COUNT)).float()
    return torch.diag(1 - rare) + rare.outer(rare) / rare.sum().clamp_min(1)


def _centres(
    support: Support, indices: list[int], maps: list[Tensor], count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Labelled places. For classes, a third each are drawn evenly, by true class and by predicted class."""
    task = support.encoding.task
    size = [2 * side for side in maps[0].shape[-2:]]
    labels = torch.cat([support.label(index, size) for index in indices])
    known = labelled(labels)[:, 0]
    chances = known / known.sum()
    if isinstance(task, Classes):
        numbers = labels[:, 0].nan_to_num().long()
        totals = numbers[known].bincount(minlength=task.channels)
        chances += known / totals.clamp_min(1)[numbers] / totals.count_nonzero()
        mass = sum(held.clamp_min(0).pow(3).sum((2, 3), keepdim=True) for held in maps) + 1
        predicted = torch.cat([(held.clamp_min(0).pow(3) / mass).mean(1, keepdim=True) for held in maps]).cpu()
        predicted = resize(predicted, size)[:, 0] * known
        chances += predicted / predicted.sum().clamp_min(1e-9)
    cumulative = chances.flatten().double().cumsum(0)
    drawn = torch.searchsorted(cumulative, torch.rand(count, generator=generator).double() * cumulative[-1])
    sources, rows, columns = torch.unravel_index(drawn, chances.shape)
    return sources, torch.stack([(2 * columns + 1) / size[1], (2 * rows + 1) / size[0]], 1) - 1


def _frames(centres: Tensor, grid: tuple[int, int], warp: bool, flip: bool, generator: torch.Generator) -> Tensor:
    """[crops, 2, 3]: from places in a crop to places in its image, near a centre. Unwarped, their cells coincide."""
    cells = torch.tensor(grid[::-1])
    x, y, zoom, wide, tall, turn, mirror = 2 * torch.rand(7, len(centres), generator=generator) - 1
    middle = (centres + 1) / 2 * cells + 0.35 * CROP * torch.stack([x, y], 1)
    inset = (cells / 2).clamp(max=0.4 * CROP)
    middle = middle.clamp(inset, cells - inset).round()

    scales = (warp * (ZOOM * zoom[:, None] + STRETCH * torch.stack([wide, tall], 1))).exp()
    if flip:
        scales[:, 0] *= mirror.sign()
    cosine, sine = (warp * TURN * turn).cos(), (warp * TURN * turn).sin()
    turned = torch.stack([cosine, -sine, sine, cosine], 1).view(-1, 2, 2)
    return torch.cat([turned * scales[:, None] * CROP / cells[:, None], (2 * middle / cells - 1)[..., None]], 2)


def _cut(
    support: Support, indices: list[int], sources: Tensor, frames: Tensor, grid: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Large images are held one at a time."""
    size = 2 * grid[0], 2 * grid[1]
    images = torch.empty(len(frames), 3, 2 * CROP, 2 * CROP, dtype=torch.float16)
    labels = None
    for source, index in enumerate(indices):
        rows = (sources == source).nonzero()[:, 0]
        if not len(rows):
            continue
        images[rows] = _sample(support.image(index, size), frames[rows], 2 * CROP).half()
        cut = _sample(support.label(index, size), frames[rows], 2 * CROP, "nearest")
        labels = cut.new_empty(len(frames), *cut.shape[1:]) if labels is None else labels
        labels[rows] = cut
    assert labels is not None
    return images, labels


def _sample(maps: Tensor, frames: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):  # bf16 cannot tell neighbouring pixels' places apart
        places = F.affine_grid(frames, [len(frames), 1, side, side], align_corners=False)
        return F.grid_sample(maps.expand(len(frames), -1, -1, -1), places, mode, "reflection", align_corners=False)


def _disturb(images: Tensor, generator: torch.Generator) -> Tensor:
    """Another crop's texture, and new contrast, brightness and tint, so that it learns shapes, not these images."""
    count = len(images)
    other = images.roll(1, 0)
    blend = 0.3 * torch.rand(count, 1, 1, 1, generator=generator).to(images.device)
    contrast, brightness, tint = torch.randn(count, 5, 1, 1, generator=generator).to(images.device).split([1, 1, 3], 1)
    images = images + blend * (other - other.mean((2, 3), keepdim=True))
    return images * (0.5 * contrast).exp() + 0.5 * brightness + 0.25 * tint


def _dice(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    probability = logits.softmax(1) * labelled(labels)
    truth = task.targets(labels)
    both = (probability * truth).sum((0, 2, 3))
    either = (probability + truth).sum((0, 2, 3))
    return 1 - ((2 * both + 1) / (either + 1)).mean()
