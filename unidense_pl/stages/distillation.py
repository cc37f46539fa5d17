"""Teaching a `SharpHead` with no labels: its teacher is its own backbone, on the same images enlarged.

Shapes: N images, V views of them in all, K components of the teacher's features.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.adaptation.loop import add_gradient
from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.sharp_head import WIDTH, SharpHead
from unidense_pl.moe.router import RouterSet
from unidense_pl.progress import progress

MOST_IMAGES = 512
MOST_BYTES = 3 * 2**30  # for their views and tokens
ZOOM = 3
CROPS = 4  # of each image, beside the whole
LEAST_CROP = 0.65  # of a side
BATCH = 8
RATE = 2e-3
LEAST_CYCLE = 20  # steps: torch's schedule needs two of them to warm up in
TOKEN_DROPOUT = 0.1


class _Views(NamedTuple):
    """Each of the N images in turn, several times over."""

    images: Tensor  # [V, 3, H, W]
    tokens: Tensor  # the backbone's maps of them, as one
    windows: Tensor  # [V, 2, 3]: where each lies in its whole image, as `affine_grid` takes it


def image_count(backbone: Backbone, size: int) -> int:
    pixel_bytes = 3 * torch.float32.itemsize + sum(backbone.widths) * torch.half.itemsize / backbone.stride**2
    image_bytes = (1 + CROPS) * size**2 * pixel_bytes
    return max(1, min(MOST_IMAGES, int(MOST_BYTES / image_bytes)))


def distil(head: SharpHead, backbone: Backbone, images: Tensor) -> None:
    """Train `head` on RGB `images` in [0, 1]. The backbone runs only before the steps, so they are cheap."""
    targets = _principal_components(_teacher(backbone, images))
    views = _views(backbone, images)
    to_targets = nn.Conv2d(WIDTH, targets.shape[1], 1).to(images.device)
    nn.init.dirac_(to_targets.weight)
    student = nn.ModuleList([head, to_targets]).requires_grad_()

    def loss(_: nn.Module, rows: Tensor) -> Tensor:
        tokens = F.dropout2d(views.tokens[rows].float(), TOKEN_DROPOUT)
        guess = to_targets(F.avg_pool2d(head.half_size(tokens, views.images[rows]), 2)).float()
        return F.mse_loss(guess, _crop(targets[rows % len(images)], views.windows[rows], guess.shape[-2:]))

    optimizer = torch.optim.AdamW(student.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, max(head.steps, LEAST_CYCLE), pct_start=0.1)
    for _ in progress(range(head.steps), "distilling the head", head.steps, unit="step"):
        value = add_gradient(student, torch.randint(len(views.images), (BATCH,), device=images.device), loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    head.requires_grad_(False)
    if not value.isfinite():
        raise UserError("the head's distillation diverged. Try another --seed.")


@torch.no_grad()
def _maps(backbone: Backbone, images: Tensor) -> list[Tensor]:
    """Before stage 1, any new routers give the pretrained function."""
    routers = RouterSet(backbone.gates).to(images.device)
    return [one.half() for one in backbone(backbone.encode(images), routers())[0]]


def _teacher(backbone: Backbone, images: Tensor) -> Tensor:
    """The deepest map of each image, enlarged."""
    one_by_one = progress(images.split(1), "looking at enlarged images", len(images), unit="image")
    enlarged = (F.interpolate(image, scale_factor=ZOOM, mode="bicubic") for image in one_by_one)
    return torch.cat([_maps(backbone, image)[0] for image in enlarged])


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


def _views(backbone: Backbone, images: Tensor) -> _Views:
    """The images as they are, then cropped, recoloured and in turns mirrored."""
    windows = [torch.eye(2, 3).expand(len(images), 2, 3).to(images.device)]
    shown = [images]
    for number in range(CROPS):
        windows.append(_random_windows(len(images), mirrored=number % 2 == 0).to(images.device))
        shown.append(_recoloured(_crop(images, windows[-1], images.shape[-2:], "bicubic")))
    everything = torch.cat(shown)
    del shown
    first = torch.cat(_maps(backbone, everything[:1]), 1)
    tokens = first.new_empty(len(everything), *first.shape[1:])  # joining the batches would need as much again
    batches = list(zip(everything.split(BATCH), tokens.split(BATCH), strict=True))
    for batch, place in progress(batches, "looking at crops", len(batches)):
        place.copy_(torch.cat(_maps(backbone, batch), 1))
    return _Views(everything, tokens, torch.cat(windows))


def _random_windows(count: int, mirrored: bool) -> Tensor:
    sides = torch.empty(count).uniform_(LEAST_CROP, 1)
    windows = torch.zeros(count, 2, 3)
    windows[:, 0, 0] = -sides if mirrored else sides
    windows[:, 1, 1] = sides
    windows[:, :, 2] = (1 - sides)[:, None] * torch.empty(count, 2).uniform_(-1, 1)
    return windows


def _crop(maps: Tensor, windows: Tensor, size: torch.Size, mode: str = "bilinear") -> Tensor:
    with full_precision(maps.device):
        grid = F.affine_grid(windows, [len(maps), 1, *size], align_corners=False)
        return F.grid_sample(maps, grid, mode, padding_mode="border", align_corners=False)


def _recoloured(images: Tensor) -> Tensor:
    gammas = images.new_empty(len(images), 1, 1, 1).uniform_(-0.6, 0.4).exp()
    tints = images.new_empty(len(images), 3, 1, 1).uniform_(0.9, 1.1)
    return (images.clamp(1e-3, 1) ** gammas * tints).clamp(0, 1)
