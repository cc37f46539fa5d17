"""Training the refiner: many cheap steps on small crops of what the readout gives for images that it has not seen.

Places are (x, y) from -1 to 1 across an image, as `grid_sample` takes them. A "cell" is one of the refiner's outputs.
"""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.fewshot import seeded_weights
from unidense_pl.adaptation.loop import Phase, tune
from unidense_pl.data.support import Support
from unidense_pl.models.backbone import resize
from unidense_pl.models.refiner import Refiner, follow_edges
from unidense_pl.models.viewing import Plan
from unidense_pl.progress import progress
from unidense_pl.tasks.task import Classes, Task, labelled

CROP, BATCH = 48, 8
PASSES, LEAST_STEPS, MOST_STEPS = 8, 50, 600
ADAM_RATE, MUON_RATE = 3e-3, 0.02
ZOOM, STRETCH, TURN = 0.35, 0.175, 0.2  # the most, as logarithms and in radians
CLASS_TRUST = 0.6  # the readout errs in other places than the refiner, so a mixture beats both


def train_refiner(
    support: Support, held_out: Mapping[int, Tensor], plan: Plan, flip: bool, seed: int, verbose: bool
) -> Refiner:
    """`held_out` has the readout's maps for some of the support images, by their index."""
    assert plan.grid is not None
    task, device = support.encoding.task, next(iter(held_out.values())).device
    classes, generator = isinstance(task, Classes), torch.Generator().manual_seed(seed)
    with seeded_weights(seed):
        refiner = Refiner(task.channels, classes)
    small = torch.cat([support.image(index, plan.coarse) for index in held_out])
    refiner.mean, refiner.deviation = small.mean((0, 2, 3))[:, None, None], small.std().clamp_min(0.01)
    small = refiner.standardise(small).to(device)
    maps = [follow_edges(held, image[None]) for held, image in zip(held_out.values(), small, strict=True)]

    steps = min(max(PASSES * len(maps) * math.prod(plan.grid) // (BATCH * CROP**2), LEAST_STEPS), MOST_STEPS)
    sources, centres = _centres(support, list(held_out), maps, steps * BATCH, generator)
    frames = _frames(centres, plan.grid, classes, flip, generator)
    image_crops, label_crops = _cut(support, list(held_out), sources, frames, plan.grid)

    def batches() -> Iterator[list[tuple[Tensor, Tensor, Tensor]]]:
        for rows in torch.arange(len(sources)).split(BATCH):
            images = refiner.standardise(image_crops[rows].to(device, torch.float32))
            guesses = [_sample(maps[sources[row]], frames[row, None].to(device), CROP) for row in rows.tolist()]
            images = _disturb(images, generator) if classes else images  # values may depend on brightness
            yield [(images, torch.cat(guesses), label_crops[rows].to(device))]

    def loss(twin: Refiner, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        images, guesses, labels = batch
        output = twin(images, guesses).contiguous()
        return task.loss(output, labels).mean() + (_dice(task, output, labels) if classes else 0)

    refiner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with progress(batches(), "refining", steps, disable=not verbose) as bar:
        tuned = tune(refiner, iter(bar), loss, [Phase(steps, {"": ADAM_RATE}, muon={"body": MUON_RATE})])
    refiner.load_state_dict(refiner.state_dict() | tuned)

    if classes:
        refiner.trust.fill_(CLASS_TRUST)
    else:
        # A small gain on its own crops is mostly memory of them, and a large one is a rule that holds elsewhere.
        some = [batch for (batch,), _ in zip(batches(), range(16), strict=False)]
        before = sum(float(task.loss(guesses, labels).mean()) for _, guesses, labels in some)
        after = sum(float(loss(refiner, batch)) for batch in some)
        refiner.trust.fill_(min(max(2 * (1 - after / (before + 1e-9)), 0), 1))
    return refiner


def _centres(
    support: Support, indices: list[int], maps: list[Tensor], count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Labelled places. For classes, a third each are drawn evenly, by true class and by predicted class."""
    task, size = support.encoding.task, [2 * side for side in maps[0].shape[-2:]]
    labels = torch.cat([support.label(index, size) for index in indices])
    known = labelled(labels)[:, 0]
    chances = known / known.sum()
    if isinstance(task, Classes):
        numbers = labels[:, 0].nan_to_num().long()
        totals = numbers[known].bincount(minlength=task.channels)
        chances += known / totals.clamp_min(1)[numbers] / totals.count_nonzero()
        totals = sum(held.clamp_min(0).pow(3).sum((2, 3), keepdim=True) for held in maps) + 1
        predicted = torch.cat([(held.clamp_min(0).pow(3) / totals).mean(1, keepdim=True) for held in maps]).cpu()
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
    images, labels = torch.empty(len(frames), 3, 2 * CROP, 2 * CROP, dtype=torch.float16), None
    for source, index in enumerate(indices):
        rows = (sources == source).nonzero()[:, 0]
        if not len(rows):
            continue
        images[rows] = _sample(support.image(index, size), frames[rows], 2 * CROP).half()
        cut = _sample(support.label(index, grid), frames[rows], CROP, "nearest")
        labels = cut.new_empty(len(frames), *cut.shape[1:]) if labels is None else labels
        labels[rows] = cut
    assert labels is not None
    return images, labels


def _sample(maps: Tensor, frames: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):  # bf16 cannot tell neighbouring pixels' places apart
        places = F.affine_grid(frames, [len(frames), 1, side, side], align_corners=False)
        return F.grid_sample(maps.expand(len(frames), -1, -1, -1), places, mode, "reflection", align_corners=False)


def _disturb(images: Tensor, generator: torch.Generator) -> Tensor:
    """Another crop's texture, and new contrast, brightness and tint, so that it learns shapes rather than these images."""
    count, other = len(images), images.roll(1, 0)
    blend = 0.3 * torch.rand(count, 1, 1, 1, generator=generator).to(images.device)
    contrast, brightness, tint = torch.randn(count, 5, 1, 1, generator=generator).to(images.device).split([1, 1, 3], 1)
    images = images + blend * (other - other.mean((2, 3), keepdim=True))
    return images * (0.5 * contrast).exp() + 0.5 * brightness + 0.25 * tint


def _dice(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    probability, truth = logits.softmax(1) * labelled(labels), task.targets(labels)
    both, either = (probability * truth).sum((0, 2, 3)), (probability + truth).sum((0, 2, 3))
    return 1 - ((2 * both + 1) / (either + 1)).mean()
