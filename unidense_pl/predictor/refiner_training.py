"""Training the refiner: many cheap steps on small crops of what the readout gives for images that it has not seen.

Places are (x, y) from -1 to 1 across an image, as `grid_sample` takes them. A "cell" is one of the refiner's outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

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
from unidense_pl.tasks.task import Classes, Strengths, Task, labelled

CROP = 48  # a crop's side, in cells
BATCH = 8
PASSES = 8  # the crops cover the images about this many times
LEAST_STEPS = 50
LEAST_SOFT_STEPS = 200
MOST_STEPS = 600
MOST_BAND_STEPS = 7200  # steps times bands, since all crops are held in memory
ADAM_RATE = 3e-3
MUON_RATE = 0.02
RISING = 0.05  # the share of the steps over which the rates rise at first
FALLING = 0.7  # the share over which they fall at the end
# The most by which a crop is changed.
ZOOM = 0.35  # as a logarithm
STRETCH = 0.175  # as a logarithm
TURN = 0.2  # in radians
SHIFT = 0.35  # as a share of its side
INSET = 0.4  # a crop's middle stays this share of its side away from the image's edges
USUAL_TRUST = 0.7  # the readout errs in other places than the refiner, so a mixture beats both
# The trusts that are tried, each with a factor on its error. Zero is favoured, as a small gain on few images is luck.
TRUSTS = {0.0: 0.9, USUAL_TRUST: 1.0, 1.0: 1.0}
JUDGED_BATCHES = 16
# A class is rare if it is in fewer images than both this share of them and this count.
COMMON_SHARE = 0.65
COMMON_COUNT = 20

Batch = tuple[Tensor, Tensor, Tensor]  # images, the readout's maps, labels


def train_refiner(
    support: Support,
    held_out: Mapping[int, Tensor],
    own: list[int],
    plan: Plan,
    flip: bool,
    seed: int,
    verbose: bool,
    length: int = 1,
) -> Refiner:
    """`held_out` has the readout's maps for some images, by their index. The user labelled those in `own`.

    `length` is a factor on the steps, and takes no more memory.
    """
    grid = plan.grid
    assert grid is not None
    task = support.encoding.task
    device = next(iter(held_out.values())).device
    classes = isinstance(task, Classes)
    soft = isinstance(task, Strengths)
    generator = torch.Generator().manual_seed(seed)
    with seeded_weights(seed):
        refiner = Refiner(task.channels, classes, support.bands.count)
    if classes:
        refiner.ties = _ties(support, list(held_out), plan.coarse)
    small = torch.cat([support.image(index, plan.coarse) for index in held_out])
    refiner.mean = small.mean((0, 2, 3))[:, None, None]
    refiner.deviation = small.std().clamp_min(0.01)
    small = refiner.standardise(small).to(device)
    maps = {n: follow_edges(held, image[None]) for (n, held), image in zip(held_out.items(), small, strict=True)}

    def batches(indices: list[int], count: int) -> Iterator[Batch]:
        own_maps = [maps[index] for index in indices]
        sources, centres = _centres(support, indices, own_maps, count * BATCH, generator)
        frames = _frames(centres, grid, classes, flip, generator)
        image_crops, label_crops = _cut(support, indices, sources, frames, grid)
        for rows in torch.arange(len(sources)).split(BATCH):
            images = refiner.standardise(image_crops[rows].to(device, torch.float32))
            guesses = [_sample(own_maps[sources[row]], frames[row, None].to(device), CROP) for row in rows]
            if classes:  # values may depend on brightness
                images = _disturb(images, generator)
            yield images, torch.cat(guesses), label_crops[rows].to(device)

    def loss(twin: Refiner, batch: Batch) -> Tensor:
        images, guesses, labels = batch
        output = resize(twin(images, guesses).contiguous(), labels.shape[-2:])  # as a prediction is enlarged
        pixel_loss = task.loss(output, labels).mean()
        return pixel_loss + _dice(task, output, labels) if classes else pixel_loss

    # For values such as depth it would only learn the support images by heart, so some are kept back to judge it.
    judges = [] if classes or soft else judges_among(support, own)
    pupils = [index for index in maps if index not in judges]
    cells_to_see = PASSES * len(pupils) * math.prod(grid)
    cells_per_step = BATCH * CROP**2
    most_steps = min(MOST_STEPS, MOST_BAND_STEPS // support.bands.count)
    steps = min(max(cells_to_see // cells_per_step, LEAST_SOFT_STEPS if soft else LEAST_STEPS), most_steps)
    refiner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rounds = chain.from_iterable(batches(pupils, steps) for _ in range(length))
    with progress(rounds, "refining", length * steps, disable=not verbose) as bar:
        _descend(refiner, bar, loss, length * steps)

    trust = 0.0 if plan.looks[0].blurred else USUAL_TRUST
    if soft:  # any share of the readout's blur would show
        trust = 1.0
    if judges:
        unseen = list(batches(judges, JUDGED_BATCHES))
        errors = {}
        for share, handicap in TRUSTS.items():
            refiner.trust.fill_(share)
            errors[share] = handicap * sum(float(loss(refiner, batch)) for batch in unseen)
        trust = min(errors, key=lambda share: errors[share])
    refiner.trust.fill_(trust)
    return refiner


def judges_among(support: Support, indices: list[int]) -> list[int]:
    """Every third image, with its near-duplicates."""
    groups = list(dict.fromkeys(support.groups[index] for index in indices))
    return [index for index in indices if support.groups[index] in groups[1::3]] or indices[1::3]


def _descend(refiner: Refiner, batches: Iterable[Batch], loss: Callable[[Refiner, Batch], Tensor], steps: int) -> None:
    """Kernels that start from random learn faster with Muon than with Adam."""
    parameters = dict(refiner.named_parameters())
    kernels = {name: p for name, p in parameters.items() if name.startswith("body.") and p.ndim > 1}
    others = [p for name, p in parameters.items() if name not in kernels]
    optimizers = [torch.optim.Adam(others, ADAM_RATE, fused=True), Muon(kernels.values(), MUON_RATE)]

    def rate_scale(step: int) -> float:
        rising = (step + 1) / (RISING * steps)
        falling = (1 - step / steps) / FALLING
        return min(rising, falling, 1)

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
    task = support.encoding.task
    present = torch.cat([task.targets(support.label(n, size)).amax((2, 3)) for n in indices])  # [images, classes]
    rare = (present.sum(0) < min(COMMON_SHARE * len(indices), COMMON_COUNT)).float()
    keep_common = torch.diag(1 - rare)
    average_rare = rare.outer(rare) / rare.sum().clamp_min(1)
    return keep_common + average_rare


def _centres(
    support: Support, indices: list[int], maps: list[Tensor], count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """`count` labelled places, as each one's image and its place there.

    For classes, a third are drawn evenly, a third equally for each true class, and a third for each predicted class.
    For soft labels, half are drawn evenly and half by their strength.
    """
    task = support.encoding.task
    size = [2 * side for side in maps[0].shape[-2:]]
    labels = torch.cat([support.label(index, size) for index in indices])
    known = labelled(labels)[:, 0]
    chances = known / known.sum()
    if isinstance(task, Strengths):
        strengths = (labels - task.constant(labels)).abs().sum(1).nan_to_num()
        chances += strengths / strengths.sum().clamp_min(1e-9)
    if isinstance(task, Classes):
        numbers = labels[:, 0].nan_to_num().long()
        totals = numbers[known].bincount(minlength=task.channels)
        chances += known / totals.clamp_min(1)[numbers] / totals.count_nonzero()
        mass = sum(_confidence(held).sum((2, 3), keepdim=True) for held in maps) + 1  # of each class
        predicted = torch.cat([(_confidence(held) / mass).mean(1, keepdim=True) for held in maps]).cpu()
        predicted = resize(predicted, size)[:, 0] * known
        chances += predicted / predicted.sum().clamp_min(1e-9)
    cumulative = chances.flatten().double().cumsum(0)
    draws = torch.rand(count, generator=generator).double() * cumulative[-1]
    pixels = torch.searchsorted(cumulative, draws)
    sources, rows, columns = torch.unravel_index(pixels, chances.shape)
    x = (2 * columns + 1) / size[1] - 1
    y = (2 * rows + 1) / size[0] - 1
    return sources, torch.stack([x, y], 1)


def _confidence(scores: Tensor) -> Tensor:
    """The cube leaves little weight to a class where its score is low."""
    return scores.clamp_min(0).pow(3)


def _frames(centres: Tensor, grid: tuple[int, int], warp: bool, flip: bool, generator: torch.Generator) -> Tensor:
    """[crops, 2, 3]: from places in a crop to places in its image, near a centre. Unwarped, their cells coincide."""
    cells = torch.tensor(grid[::-1])  # in x and y
    x, y, zoom, wide, tall, turn, mirror = 2 * torch.rand(7, len(centres), generator=generator) - 1
    middle = (centres + 1) / 2 * cells  # counted in cells
    middle = middle + SHIFT * CROP * torch.stack([x, y], 1)
    inset = (cells / 2).clamp(max=INSET * CROP)
    middle = middle.clamp(inset, cells - inset).round()

    strength = 1.0 if warp else 0.0
    log_scales = ZOOM * zoom[:, None] + STRETCH * torch.stack([wide, tall], 1)
    scales = (strength * log_scales).exp()
    if flip:
        scales[:, 0] *= mirror.sign()
    angle = strength * TURN * turn
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)

    linear = rotation * scales[:, None] * CROP / cells[:, None]
    offset = 2 * middle / cells - 1
    return torch.cat([linear, offset[..., None]], 2)


def _cut(
    support: Support, indices: list[int], sources: Tensor, frames: Tensor, grid: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The crops of the images and of the labels. Only one whole image is in memory at a time."""
    size = 2 * grid[0], 2 * grid[1]
    images = torch.empty(len(frames), support.bands.count, 2 * CROP, 2 * CROP, dtype=torch.float16)
    labels = None
    for source, index in enumerate(indices):
        rows = (sources == source).nonzero()[:, 0]
        if not len(rows):
            continue
        images[rows] = _sample(support.image(index, size), frames[rows], 2 * CROP).half()
        cut = _sample(support.label(index, size), frames[rows], 2 * CROP, "nearest")
        if labels is None:
            labels = cut.new_empty(len(frames), *cut.shape[1:])
        labels[rows] = cut
    assert labels is not None
    return images, labels


def _sample(maps: Tensor, frames: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):  # bf16 cannot tell neighbouring pixels' places apart
        places = F.affine_grid(frames, [len(frames), 1, side, side], align_corners=False)
        return F.grid_sample(maps.expand(len(frames), -1, -1, -1), places, mode, "reflection", align_corners=False)


def _disturb(images: Tensor, generator: torch.Generator) -> Tensor:
    """Another crop's texture, and new contrast, brightness and tint, so that it learns shapes, not these images."""
    count, bands, _, _ = images.shape
    other = images.roll(1, 0)
    blend = 0.3 * torch.rand(count, 1, 1, 1, generator=generator).to(images.device)
    draws = torch.randn(count, 2 + bands, 1, 1, generator=generator).to(images.device)
    contrast, brightness, tint = draws.split([1, 1, bands], 1)
    images = images + blend * (other - other.mean((2, 3), keepdim=True))
    return images * (0.5 * contrast).exp() + 0.5 * brightness + 0.25 * tint


def _dice(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    probability = logits.softmax(1) * labelled(labels)
    truth = task.targets(labels)
    both = (probability * truth).sum((0, 2, 3))
    either = (probability + truth).sum((0, 2, 3))
    return 1 - ((2 * both + 1) / (either + 1)).mean()
