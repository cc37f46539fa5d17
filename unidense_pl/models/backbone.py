"""The interface that heads and stages expect of a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from unidense_pl.models.part import Part
from unidense_pl.moe.layers import MoEAttention, MoEBlock, MoEMLP
from unidense_pl.moe.router import Gate, Router, Usage


class Backbone(Part, ABC):
    """Images to feature maps, through MoE layers whose routers the caller supplies."""

    source: str  # where its pretrained weights are from, if it has a name for that
    widths: list[int]  # of the feature maps, deepest or coarsest first
    stride: int  # image sides that are multiples of this are not resampled

    @property
    def moe_layers(self) -> list[MoEAttention | MoEMLP]:
        """In the order in which `forward` takes their routers."""
        return [layer for layer in self.modules() if isinstance(layer, MoEAttention | MoEMLP)]

    @property
    def gates(self) -> list[Gate]:
        return [layer.gate for layer in self.moe_layers]

    def encode(self, images: Tensor) -> Tensor:
        """The part that no stage trains, for RGB images in [0, 1]. Callers reuse it across tasks and steps."""
        return self.to_stride(images)

    def start(self, encoded: Tensor) -> list[Tensor]:
        """The layers before the first router, which give the same for every task."""
        return []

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
