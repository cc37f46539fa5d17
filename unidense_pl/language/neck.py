"""The neck: a feature pyramid with heads for values, alignment of images with names, and fusion with text.

Shapes: B images, N names, L text tokens, D the neck's width.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from unidense_pl.language.encoders import MAX_TOKENS
from unidense_pl.models.backbone import resize
from unidense_pl.models.readout import Features, Readout

EMBEDDING = 512
TEMPERATURE = 0.07  # at first
COLDEST = 0.01  # the lowest temperature
THRESHOLD = 0.2  # at first, the cosine above which a name fits
FINEST = 4  # cells of the first level along a patch's side
HEAD_WIDTH = 32
PLACES = 8  # the fusion learns positions on a square map of this side, and resizes it to each image's cells


def mean_token(tokens: Tensor, kept: Tensor) -> Tensor:
    return (tokens * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)


class Pyramid(nn.Module):
    """A ViT's maps all have one size, so they are first taken to 4, 2, 1 and 1/2 times that. Finest first."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        enlarging = [nn.Sequential(nn.Conv2d(inputs, width * by**2, 1), nn.PixelShuffle(by)) for by in (FINEST, 2, 1)]
        halving = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(inputs, width, 1))
        self.lateral = nn.ModuleList([*enlarging, halving])
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
            for _ in self.lateral
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        stages = list(zip(self.lateral, self.layers, maps, strict=True))
        for lateral, layer, features in reversed(stages):  # from the coarsest, which each finer one builds on
            x = lateral(features)
            if levels:
                x = x + resize(levels[0], x.shape[-2:])
            levels.insert(0, layer(x))
        return levels


class DenseHead(nn.Module):
    """Values for each pixel, from the finest level and from the pixels, whose noise and edges no level still holds."""

    def __init__(self, width: int, channels: int, fine_width: int = 16) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(width, 4 * fine_width, 1), nn.PixelShuffle(2))
        self.pixels = nn.Conv2d(3, fine_width, 3, padding=1, padding_mode="replicate")
        self.readout = Readout(channels, fine_width, kernel=3)
        for parameter in self.readout.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        centred = 4 * images - 2  # from -2 to 2
        fine = self.pixels(centred) + resize(self.expand(features), images.shape[-2:])
        return self.readout(Features(F.gelu(fine)))


class Alignment(nn.Module):
    """Cosines over a learned temperature. A name fits where its logit is above zero, whatever other names there are."""

    def __init__(self, width: int, text_width: int, has_threshold: bool) -> None:
        super().__init__()
        self.image = nn.Linear(width, EMBEDDING)
        self.text = nn.Linear(text_width, EMBEDDING)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(TEMPERATURE)))
        self.threshold = nn.Parameter(torch.tensor(THRESHOLD * has_threshold), has_threshold)

    def embed(self, names: Tensor) -> Tensor:
        """[N, EMBEDDING], from one vector for each name."""
        return F.normalize(self.text(names).float(), dim=1)

    def forward(self, features: Tensor, names: Tensor) -> Tensor:
        """[B, N, ...] for features of [B, D, ...]."""
        pixels = self.image(features.movedim(1, -1)).float()
        with torch.autocast(features.device.type, enabled=False):
            cosines = pixels @ names.T / pixels.norm(dim=-1, keepdim=True).clamp_min(1e-6)
            temperature = self.log_temperature.exp().clamp_min(COLDEST)
            return (cosines.movedim(-1, 1) - self.threshold) / temperature


class Fusion(nn.Module):
    """A transformer over an image's cells, a start token and text. The cells never see the text."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.cells = nn.Parameter(0.2 * torch.randn(1, width, PLACES, PLACES))
        self.places = nn.Parameter(0.2 * torch.randn(1 + MAX_TOKENS, width))
        self.blocks = nn.ModuleList(Block(width, width // HEAD_WIDTH, qkv_bias=True) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, text: Tensor, kept: Tensor | None) -> Tensor:
        """[B, 1 + L, D]. A token sees those of the text that are `kept`, or with None, those before it."""
        cells = (features + resize(self.cells, features.shape[-2:])).flatten(2).mT
        text = F.pad(text, (0, 0, 1, 0))  # the start token, which is zero but for its place
        text = text + self.places[: text.shape[1]]
        x = torch.cat([cells, text], 1)

        # In the mask, a row is a token that looks, and a column is one that is seen.
        first = cells.shape[1]  # the start token's place
        place = torch.arange(x.shape[1], device=x.device)
        if kept is None:
            seen_by_text = place <= place[:, None]
        else:
            seen_by_text = F.pad(kept, (first + 1, 0), value=True)[:, None, None]
        is_cell = place < first
        is_text = ~is_cell
        visible = is_cell | (seen_by_text & is_text[:, None])
        for block in self.blocks:
            x = block(x, attn_mask=visible)
        return self.norm(x[:, first:])


class Judge(nn.Module):
    """Whether a statement is true of two images.

    Beside each one's fusion with it, it gets their strongest cells times the statement, which it learns from sooner.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.strongest = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.wanted = nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width))
        self.verdict = nn.Sequential(nn.Linear(4 * width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, sides: Sequence[Tensor], fused: Sequence[Tensor], statement: Tensor) -> Tensor:
        shown = torch.cat([self.strongest(cells.amax((2, 3))) for cells in sides], 1)
        return self.verdict(torch.cat([*fused, shown * self.wanted(statement)], 1))[:, 0].float()
