"""What every implementation is given: the same random weights, routers and rendered views."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn

from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.data.batches import Views
from unidense_pl.data.rooms.labels import view_files
from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.moe.experts import GroupedLinear
from unidense_pl.tasks.taskonomy import TASKONOMY

TASK = TASKONOMY.task("reshading")


@dataclass(frozen=True)
class Sizes:
    side: int
    batch: int  # in stage 1
    shots: int
    steps: int
    queries: int
    adaptations: int  # timed after one to warm up, as are episodes
    updates: int  # timed in stage 1, likewise
    narrow: bool = False  # a network of the same build, small enough for a quick check
    compiled: bool = False  # as with compile.yaml

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.steps)


PAPER = Sizes(side=256, batch=16, shots=10, steps=30, queries=4, adaptations=1, updates=3, compiled=True)
SMALL = Sizes(side=128, batch=2, shots=10, steps=4, queries=1, adaptations=2, updates=2)
CHECK = Sizes(side=128, batch=1, shots=2, steps=2, queries=1, adaptations=1, updates=1, narrow=True)
TINY = Sizes(side=64, batch=1, shots=2, steps=1, queries=1, adaptations=1, updates=1, narrow=True)


def save_diffusion(folder: Path, narrow: bool) -> None:
    """Stable Diffusion 1.5's architecture with random weights, which take the same time as real ones."""
    torch.manual_seed(0)
    unet, vae = ((64, 64, 128, 128), (32, 64, 64, 64)) if narrow else ((320, 640, 1280, 1280), (128, 256, 512, 512))
    UNet2DConditionModel(block_out_channels=unet, cross_attention_dim=768).save_pretrained(folder / "unet")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=vae, layers_per_block=2).save_pretrained(folder / "vae")


@torch.no_grad()
def diverge(block: nn.Module) -> None:
    """Make an expert's copies differ, so that a wrong choice of expert shows."""
    generator = torch.Generator().manual_seed(0)
    for layer in block.modules():
        if isinstance(layer, GroupedLinear):
            layer.weight *= 1 + 0.2 * torch.randn(*layer.weight.shape[:2], 1, generator=generator)


@torch.no_grad()
def randomise(*parts: nn.Module) -> None:
    """Weights that depend only on their order and shape. As routers they use experts unevenly, and all of them."""
    generator = torch.Generator().manual_seed(1)
    for part in parts:
        for name, parameter in part.named_parameters():
            if parameter.ndim > 1:
                inputs = len(parameter) if "weights" in name else parameter[0].numel()
                parameter.copy_(0.5 * inputs**-0.5 * torch.randn(parameter.shape, generator=generator))
            elif name.endswith("bias"):
                parameter.zero_()


def rooms(count: int, side: int, device: torch.device, first: int = 0) -> Views:
    generators = map(np.random.default_rng, range(first, first + count))
    views = [view_files(photograph(furnish(rng), rng, side)) for rng in generators]
    files = {kind: torch.from_numpy(np.stack([np.atleast_3d(view[kind]) for view in views])) for kind in views[0]}
    files = {kind: pixels.permute(0, 3, 1, 2).int().contiguous().to(device) for kind, pixels in files.items()}
    return Views([""] * count, files, torch.zeros(count, dtype=torch.bool, device=device))
