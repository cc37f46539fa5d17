"""The interface that heads and stages expect of a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unidense_pl.moe.layers import MoEAttention, MoEBlock, MoEMLP
from unidense_pl.moe.router import Gate, Router, Usage

CACHED_PIXELS = 2**14


class Part(nn.Module):
    """A backbone or a head."""

    arguments: dict[str, Any]  # with the pretrained weights, these build it
    blueprint: dict[str, Any] | None = None  # with `arguments`, this builds its empty shell with no download
    recompute = False  # activation checkpointing

    def run(self, block: Callable[..., Any], *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    @staticmethod
    def piecewise(layers: Callable[[Tensor], Tensor], x: Tensor, size: Sequence[int]) -> Tensor:
        """For a VAE on images of `size`. A CPU is faster on few at a time, whose maps stay in its cache."""
        count = max(1, CACHED_PIXELS // (size[0] * size[1]))
        return torch.cat([layers(part) for part in x.split(count)]) if x.is_cpu and len(x) > count else layers(x)


class Backbone(Part, ABC):
    """Images to feature maps, through MoE layers whose routers the caller supplies."""

    widths: list[int]  # of the feature maps, deepest or coarsest first
    stride: int  # image sides that are multiples of this are not resampled

    @property
    def gates(self) -> list[Gate]:
        """One for each MoE layer, in the order in which `forward` takes routers."""
        return [layer.gate for layer in self.modules() if isinstance(layer, MoEAttention | MoEMLP)]

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """The part that no stage trains, for RGB images in [0, 1]. Callers reuse it across tasks and steps."""

    @abstractmethod
    def start(self, encoded: Tensor) -> list[Tensor]:
        """The layers before the first router, which give the same for every task."""

    @abstractmethod
    def forward(
        self, encoded: Tensor, routers: Sequence[Router], started: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Usage]]:
        """`started` is the result of `start`, if the caller has it."""

    def run_transformer(
        self, block: nn.Module, tokens: Tensor, routers: Iterator[Router], usage: list[Usage]
    ) -> Tensor:
        """A MoE block takes the next two routers and appends to `usage`; a dense one does neither."""
        if not isinstance(block, MoEBlock):
            return self.run(block, tokens)
        tokens, *used = self.run(block, tokens, next(routers), next(routers))
        usage.extend(used)
        return tokens

    def to_stride(self, images: Tensor) -> Tensor:
        height, width = (max(1, round(side / self.stride)) * self.stride for side in images.shape[-2:])
        return resize(images, (height, width))


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return nn.functional.interpolate(maps, tuple(size), mode="bilinear")
