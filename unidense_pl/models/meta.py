"""What stage 2 learns: meta-routers, and the task encoder that conditions them (Eq. 15)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from unidense_pl.moe.router import Gate, RouterSet

EMBEDDING = 192


class TaskEncoder(nn.Module):
    """Three ViT blocks over an image beside its label. The extra token's output is that example's embedding."""

    def __init__(self, width: int = EMBEDDING, side: int = 128) -> None:
        super().__init__()
        self.side = side
        self.vit = VisionTransformer(
            img_size=(side, 2 * side), patch_size=16, num_classes=0, embed_dim=width, depth=3, num_heads=3
        )

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        pair = [
            F.interpolate(half, (self.side, self.side), mode="bilinear", antialias=True)
            for half in (images, three_channels(targets))
        ]
        pixels = 2 * torch.cat(pair, -1) - 1  # from -1 to 1
        return self.vit(pixels).float()


def three_channels(targets: Tensor) -> Tensor:
    """A fixed linear map from any number of channels: the means of three equal runs, which overlap if they must."""
    channels = targets.shape[1]
    means = []
    for third in range(3):
        start = math.floor(third * channels / 3)
        end = math.ceil((third + 1) * channels / 3)
        means.append(targets[:, start:end].mean(1))
    return torch.stack(means, 1)


class MetaRouters(nn.Module):
    """Unless `conditioned`, they have no task encoder and no projections."""

    def __init__(self, gates: Sequence[Gate], conditioned: bool = True) -> None:
        super().__init__()
        self.routers = RouterSet(gates)
        self.encoder = TaskEncoder() if conditioned else None
        self.projections = nn.ModuleList(nn.Linear(EMBEDDING, gate.width, bias=False) for gate in gates if conditioned)
        for parameter in self.projections.parameters():
            nn.init.normal_(parameter, std=0.02)
