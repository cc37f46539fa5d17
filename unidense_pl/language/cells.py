"""SigLIP describes a whole image with one vector. Here it gives one for each cell, with no training.

Its own tokens are noisy, and each holds something of the whole image. A self-supervised ViT, the guide, knows which
cells belong together, so a cell takes the mean of the tokens that the guide finds like it.

Shapes: B images, T tokens, D SigLIP's width, G the guide's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.language.encoders import ImageEncoder
from unidense_pl.models.vit import ViTBackbone

STEERING = 3.0  # in the later blocks, this times the guide's cosine is added to the attention's logits
POOLING_TEMPERATURE = 0.1
SMOOTHING_TEMPERATURE = 0.12
SHARED = 0.3  # this much of the mean of a view's tokens is taken from each


class Tokens(NamedTuple):
    """Of one view of an image."""

    values: Tensor  # [B, T, D], as SigLIP's pooling would average them
    guide: Tensor  # [B, T, G], of unit length


class Cells(NamedTuple):
    embeddings: Tensor  # [B, D, height, width], of unit length
    guide: Tensor  # [B, G, height, width]

    def cosines(self, texts: Tensor) -> Tensor:
        """[B, texts, height, width]. It needs full precision, as they differ by hundredths."""
        return torch.einsum("bdhw,nd->bnhw", self.embeddings, texts)

    def smoothed(self, maps: Tensor) -> Tensor:
        """Each cell takes the mean of `maps` over those that are like it."""
        guide = _directions(self.guide)
        return _like_mean(guide, guide, maps.flatten(2).mT, SMOOTHING_TEMPERATURE).mT.reshape(maps.shape)


def guide_maps(guide: ViTBackbone, images: Tensor) -> Tensor:
    (last, *_), _ = guide(guide.encode(images), [])
    return last.float()


def read_view(encoder: ImageEncoder, images: Tensor, guide: Tensor) -> tuple[Tokens, list[Tensor]]:
    """`guide` shows what `images` do, at any size. Also returns the encoder's maps."""
    model = encoder.model
    pixels = encoder.pixels(images)
    grid = encoder.grid(images)
    directions = _directions(F.interpolate(guide, grid, mode="bilinear", antialias=True))
    steering = STEERING * (directions @ directions.mT)[:, None]
    states = [model.embeddings(pixels, interpolate_pos_encoding=True)]
    for depth, block in enumerate(model.encoder.layers):
        is_late = depth >= len(model.encoder.layers) // 2  # steering the early ones would break it
        states.append(block(states[-1], steering if is_late else None))

    pooling = model.head.attention
    weight, bias = (packed.chunk(3)[-1] for packed in (pooling.in_proj_weight, pooling.in_proj_bias))
    values = F.linear(model.post_layernorm(states[-1]), weight, bias).float()
    return Tokens(values - SHARED * values.mean(1, keepdim=True), directions), encoder.taps(states, grid)


def pooled_cells(encoder: ImageEncoder, views: Sequence[Tokens], guide: Tensor) -> Cells:
    """SigLIP's pooling head, once for each cell of `guide`, with the guide's likeness in place of its attention."""
    head = encoder.model.head
    values, keys = (torch.cat(parts, 1) for parts in zip(*views, strict=True))
    pooled = head.attention.out_proj(_like_mean(_directions(guide), keys, values, POOLING_TEMPERATURE))
    embeddings = F.normalize((pooled + head.mlp(head.layernorm(pooled))).float(), dim=-1)
    return Cells(embeddings.mT.unflatten(2, guide.shape[-2:]), guide)


def _directions(maps: Tensor) -> Tensor:
    return F.normalize(maps.flatten(2).mT, dim=-1)


def _like_mean(queries: Tensor, keys: Tensor, values: Tensor, temperature: float) -> Tensor:
    return (queries @ keys.mT / temperature).softmax(-1) @ values
