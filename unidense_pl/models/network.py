"""The network that all tasks share, and that network bound to one task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unidense_pl.hardware import full_precision
from unidense_pl.models import sharp_head, unet, vit  # noqa: F401 (a checkpoint can name only imported classes)
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.convolution import store_channels_last
from unidense_pl.models.heads import Head
from unidense_pl.models.part import build_part
from unidense_pl.models.readout import Features, Readout
from unidense_pl.moe.router import Router, RouterSet, Usage, side_by_side


class Inputs(NamedTuple):
    """RGB images in [0, 1], what the backbone's frozen encoder makes of them, and perhaps its `start` too."""

    images: Tensor
    encoded: Tensor
    started: Sequence[Tensor] = ()
    corners: Tensor | None = None  # if only a quarter of each image is to be decoded

    def take(self, rows: slice | Tensor) -> "Inputs":
        """Whole images."""
        return Inputs(self.images[rows], self.encoded[rows], [tensor[rows] for tensor in self.started])

    @classmethod
    def joined(cls, parts: Sequence["Inputs"]) -> "Inputs":
        images = torch.cat([part.images for part in parts])
        encoded = torch.cat([part.encoded for part in parts])
        started = [torch.cat(tensors) for tensors in zip(*(part.started for part in parts), strict=True)]
        corners = [part.corners for part in parts if part.corners is not None]
        return cls(images, encoded, started, torch.cat(corners) if corners else None)


class UniDense(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        store_channels_last(self)

    def encode(self, images: Tensor, batch_size: int | None = None) -> Inputs:
        parts = images.split(batch_size or len(images))
        return Inputs(images, torch.cat([self.backbone.encode(part) for part in parts]))

    def start(self, inputs: Inputs, batch_size: int | None = None) -> Inputs:
        """For several tasks or steps on the same images, while the backbone's weights stay as they are."""
        parts = map(self.backbone.start, inputs.encoded.split(batch_size or len(inputs.encoded)))
        return inputs._replace(started=[torch.cat(tensors) for tensors in zip(*parts, strict=True)])

    def forward(self, inputs: Inputs, routers: Sequence[Router]) -> tuple[Features, list[Usage]]:
        maps, usage = self.backbone(inputs.encoded, routers, inputs.started)
        if inputs.corners is not None:
            return self.head.quarters(maps, inputs.images, inputs.corners), usage
        return self.head(maps, inputs.images), usage

    def side_by_side(
        self, inputs: Sequence[Inputs], routers: Sequence[Sequence[Router]]
    ) -> tuple[list[Features], list[Usage]]:
        """Equally many images for each of several tasks, in one pass, which reads each weight once for all of them."""
        features, usage = self(Inputs.joined(inputs), side_by_side(routers))
        return features.chunk(len(inputs)), usage

    def recompute_activations(self, enabled: bool) -> None:
        self.backbone.recompute = self.head.recompute = enabled

    @contextmanager
    def compiling(self, enabled: bool) -> Iterator[None]:
        """Passes inside run compiled blocks. Each size of batch compiles anew, so this is for those that recur."""
        self.backbone.compiled = self.head.compiled = enabled
        try:
            yield
        finally:
            self.backbone.compiled = self.head.compiled = False

    @property
    def is_stock(self) -> bool:
        return self.backbone.is_stock and self.head.is_stock

    def architecture(self) -> dict[str, Any]:
        """Plain data from which `shell` and `pretrained` build this network again."""
        return {"backbone": self.backbone.record(), "head": self.head.record()}

    @classmethod
    def shell(cls, architecture: dict[str, Any]) -> "UniDense":
        """For `load_state_dict(..., assign=True)`. The package's own parts need no download for it."""
        return cls._build(architecture, shell=True)

    @classmethod
    def pretrained(cls, architecture: dict[str, Any]) -> "UniDense":
        """As it was before stage 1."""
        return cls._build(architecture, shell=False)

    @classmethod
    def _build(cls, architecture: dict[str, Any], shell: bool) -> "UniDense":
        backbone = build_part(architecture["backbone"], shell=shell)
        return cls(backbone, build_part(architecture["head"], backbone, shell=shell))


class TaskModel(nn.Module):
    """The shared network with one task's routers, readout and embedding. Without projections it has no embedding."""

    embedding: Tensor | None

    def __init__(
        self,
        network: UniDense,
        routers: RouterSet,
        readout: Readout,
        projections: nn.ModuleList | None = None,
        embedding: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.routers = routers
        self.readout = readout
        self.projections = projections
        self.register_buffer("embedding", embedding)

    def on(self, network: UniDense) -> "TaskModel":
        """The same task, with the same tensors, on a twin of the network."""
        return TaskModel(network, self.routers, self.readout, self.projections, self.embedding)

    def features(self, inputs: Inputs) -> tuple[Features, list[Usage]]:
        return self.network(inputs, self.conditioned())

    def maps(self, inputs: Inputs) -> list[Tensor]:
        """The backbone's own, before the head."""
        return self.network.backbone(inputs.encoded, self.conditioned(), inputs.started)[0]

    def conditioned(self) -> Sequence[Router]:
        """Its routers, with the embedding's shifts."""
        with full_precision(self.readout.fine.weight.device):
            shifts = [projection(self.embedding) for projection in self.projections or ()]
        return self.routers(shifts)

    def forward(self, inputs: Inputs) -> tuple[Tensor, list[Usage]]:
        features, usage = self.features(inputs)
        return self.readout(features), usage
