"""What a `SharpHead` learns from: crops of training images, the backbone's features of them enlarged, and their labels.

Shapes: N images, V crops of them in all, K components of the teacher's features, C channels of all base tasks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.data.batches import Views
from unidense_pl.hardware import full_precision
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.sharp_head import WIDTH, as_tokens, token_map
from unidense_pl.moe.router import RouterSet
from unidense_pl.progress import progress
from unidense_pl.tasks.benchmark import IMAGE, BenchmarkTask
from unidense_pl.tasks.task import labelled

MOST_BYTES = 3 * 2**30  # for all crops, their tokens and their labels
STEPS_PER_IMAGE = 6  # a short training gains more from its steps than from looking at further images
ZOOM = 3
CROPS = 10  # of each image, beside the whole
LEAST_CROP = 0.55  # of a side
BATCH = 8


class Lesson(NamedTuple):
    """A batch of crops."""

    images: Tensor
    tokens: Tensor  # the backbone's maps of them, as one
    teacher: Tensor  # [BATCH, K, H / 4, W / 4]
    targets: Tensor  # [BATCH, C, H, W], from 0 to 1, and NaN where there is no label


def image_count(backbone: Backbone, size: int, channels: int, steps: int) -> int:
    blank = torch.zeros(1, 3, size, size, device=next(backbone.parameters()).device)
    crop_numbers = blank.numel() + _tokens(backbone, blank).numel()
    label_numbers = 2 * channels * size**2  # upright and mirrored
    image_bytes = ((1 + CROPS) * crop_numbers + label_numbers) * torch.half.itemsize
    return max(1, int(min(steps / STEPS_PER_IMAGE, MOST_BYTES / image_bytes)))


class Lessons:
    """The backbone runs only here, once on each crop, so that the head's steps are cheap."""

    def __init__(self, backbone: Backbone, tasks: Sequence[BenchmarkTask], sets: Sequence[Views]) -> None:
        images = torch.cat([views.images() for views in sets])
        self.teacher = _principal_components(_enlarged_features(backbone, images))
        self.upright = torch.cat([_targets(tasks, views, mirrored=False) for views in sets])
        self.mirrored = torch.cat([_targets(tasks, views, mirrored=True) for views in sets])

        whole = torch.eye(2, 3).expand(len(images), 2, 3)
        windows = [random_windows(len(images), mirrored=number % 2 == 0) for number in range(CROPS)]
        self.windows = torch.cat([whole, *windows]).to(images.device)  # [V, 2, 3]: each of the N in turn, many times
        self.crops = images.new_empty(len(self.windows), *images.shape[1:], dtype=torch.half)
        first = _tokens(backbone, images[:1])
        self.tokens = first.new_empty(len(self.windows), *first.shape[1:])
        batches = torch.arange(len(self.windows), device=images.device).split(BATCH)
        for rows in progress(batches, "looking at crops", len(batches)):
            crops = crop(images[rows % len(images)], self.windows[rows], images.shape[-2:], "bicubic")
            crops = torch.where(rows[:, None, None, None] < len(images), crops, _recoloured(crops))
            self.crops[rows] = crops.half()
            self.tokens[rows] = _tokens(backbone, crops)

    def draw(self) -> Lesson:
        rows = torch.randint(len(self.windows), (BATCH,), device=self.windows.device)
        images = self.crops[rows].float()
        windows = self.windows[rows]
        wholes = rows % len(self.teacher)
        quarter = [max(1, side // 4) for side in images.shape[-2:]]
        is_mirrored = windows[:, 0, 0, None, None, None] < 0
        targets = torch.where(is_mirrored, self.mirrored[wholes], self.upright[wholes]).float()
        return Lesson(
            images,
            self.tokens[rows].float(),
            crop(self.teacher[wholes], windows, quarter),
            crop(targets, windows, images.shape[-2:], "nearest"),
        )


def _targets(tasks: Sequence[BenchmarkTask], views: Views, mirrored: bool) -> Tensor:
    """[N, C, H, W]. With `mirrored`, the values are those for a mirrored image, and the pixels stay where they are."""
    count, _, height, width = views.files[IMAGE].shape
    flips = torch.full_like(views.flips, mirrored)
    maps = []
    for task in tasks:
        if task.image_set == views.image_set and (task.kind.flippable or not mirrored):
            labels = task.kind.mirrored(views.labels(task), flips)
            maps.append(task.kind.targets(labels).clamp(0, 1).where(labelled(labels), math.nan).half())
        else:
            maps.append(flips.new_full((count, task.kind.channels, height, width), math.nan, dtype=torch.half))
    return torch.cat(maps, 1)


@torch.no_grad()
def _maps(backbone: Backbone, images: Tensor) -> list[Tensor]:
    """Before stage 1, any new routers give the pretrained function."""
    routers = RouterSet(backbone.gates).to(images.device)
    return backbone(backbone.encode(images), routers())[0]


def _tokens(backbone: Backbone, images: Tensor) -> Tensor:
    return as_tokens(_maps(backbone, images), images).half()


def _enlarged_features(backbone: Backbone, images: Tensor) -> Tensor:
    one_by_one = progress(images.split(1), "looking at enlarged images", len(images), unit="image")
    enlarged = (F.interpolate(image, scale_factor=ZOOM, mode="bicubic") for image in one_by_one)
    return torch.cat([token_map(_maps(backbone, image), image).half() for image in enlarged])


def _principal_components(maps: Tensor) -> Tensor:
    """[N, K, h, w], half whitened, so that the few strongest do not drown the rest."""
    with full_precision(maps.device):
        tokens = maps.permute(0, 2, 3, 1).float()
        tokens -= tokens.mean((0, 1, 2))
        flat = tokens.flatten(0, 2)
        variances, directions = torch.linalg.eigh((flat.T @ flat / len(flat)).cpu())  # weakest first
        variances = variances.clamp_min(1e-4 * variances[-1] + 1e-12)
        projection = (directions * variances**-0.25)[:, -WIDTH:]
        components = tokens @ projection.to(maps.device)
        return components.permute(0, 3, 1, 2) / components.std().clamp_min(1e-6)


def random_windows(count: int, mirrored: bool) -> Tensor:
    """[count, 2, 3]: where each crop lies in its whole image, as `affine_grid` takes it."""
    sides = torch.empty(count).uniform_(LEAST_CROP, 1)
    windows = torch.zeros(count, 2, 3)
    windows[:, 0, 0] = -sides if mirrored else sides
    windows[:, 1, 1] = sides
    windows[:, :, 2] = (1 - sides)[:, None] * torch.empty(count, 2).uniform_(-1, 1)
    return windows


def crop(maps: Tensor, windows: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    with full_precision(maps.device):
        grid = F.affine_grid(windows, [len(maps), 1, *size], align_corners=False)
        return F.grid_sample(maps, grid, mode, padding_mode="border", align_corners=False)


def _recoloured(images: Tensor) -> Tensor:
    gammas = images.new_empty(len(images), 1, 1, 1).uniform_(-0.6, 0.4).exp()
    tints = images.new_empty(len(images), 3, 1, 1).uniform_(0.9, 1.1)
    return (images.clamp(1e-3, 1) ** gammas * tints).clamp(0, 1)
