"""The weights that a user's task builds on: a stage 2 checkpoint, or a pretrained ViT."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.checkpoints import Checkpoint, digest
from unidense_pl.errors import UserError
from unidense_pl.models.heads import BareHead, VAEDecoderHead
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import UniDense
from unidense_pl.models.vit import DINOV2_SMALL, LOCAL, ViTBackbone

VALUE_DEPTHS = 8, 10, 11, 12
CLASS_DEPTHS = 2, *VALUE_DEPTHS  # an early block still holds colour and texture
SHALLOW_DEPTHS = 2, 4, 6  # often enough for textures, maps and things under a microscope


@dataclass(frozen=True)
class Base:
    network: UniDense
    meta: MetaRouters | None
    identity: dict[str, Any]  # name and sha256; without a checkpoint, the architecture too
    recipe: Recipe = Recipe(steps=0)
    trained_size: int = 0

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def to(self, device: torch.device) -> "Base":
        self.network.to(device)
        if self.meta is not None:
            self.meta.to(device)
        return self

    @property
    def looks_closely(self) -> bool:
        """Whether it can afford large looks, and several. A VAE is too costly for that."""
        return isinstance(self.network.backbone, ViTBackbone) and not isinstance(self.network.head, VAEDecoderHead)

    def reading(self, depths: Sequence[int] | None) -> "Base":
        """A twin that gives those blocks of the ViT in place of the head's features.

        A checkpoint's head was trained on small images, so close looks do without it.
        """
        if depths is None:
            return self
        assert isinstance(self.network.backbone, ViTBackbone)
        backbone = self.network.backbone.at_depths(depths)
        return replace(self, network=UniDense(backbone, BareHead(backbone)))

    @classmethod
    def chosen(cls, checkpoint: str | Path | None, backbone: str | None) -> "Base":
        return cls.plain(backbone) if checkpoint is None else cls._from_checkpoint(checkpoint)

    @classmethod
    def plain(cls, backbone: str | None) -> "Base":
        # Before stage 1 an expert's copies would be identical, and routers would have nothing to choose between.
        vit = ViTBackbone(_anchored(backbone or DINOV2_SMALL), CLASS_DEPTHS)
        return cls._pretrained(UniDense(vit, BareHead(vit)))

    @classmethod
    def recorded(
        cls, wanted: dict[str, Any], checkpoint: str | Path | None, backbone: str | None, task: str | Path
    ) -> "Base":
        """The base with the identity that a task file holds. `checkpoint` or `backbone` says where it is now."""
        if backbone is not None and (checkpoint is not None or "architecture" not in wanted):
            raise UserError(f"a checkpoint brings its own backbone, and {task} builds on {wanted['name']}.")
        if checkpoint is None and "architecture" in wanted:
            architecture = copy.deepcopy(wanted["architecture"])
            architecture["backbone"]["arguments"]["source"] = _anchored(backbone or wanted["name"])
            base = cls._pretrained(UniDense.pretrained(architecture))
        elif checkpoint is None and not Path(wanted["name"]).is_file():
            raise UserError(
                f"{task} builds on {wanted['name']}, which is not there. Say where it is with --checkpoint."
            )
        else:
            base = cls._from_checkpoint(checkpoint or wanted["name"])
        if base.identity["sha256"] != wanted["sha256"]:
            raise UserError(
                f"{task} builds on other weights than {base.identity['name']}: it needs {wanted['name']} with the "
                f"sha256 {wanted['sha256'][:12]}. Use those, or adapt again."
            )
        return base

    @classmethod
    def _from_checkpoint(cls, path: str | Path) -> "Base":
        checkpoint = Checkpoint.open(path, "meta")
        network = checkpoint.network()
        header = checkpoint.header
        identity = {"name": str(checkpoint.path.absolute()), "sha256": header["sha256"]}
        return cls(network, checkpoint.meta_routers(network), identity, Recipe(**header["recipe"]), header["size"])

    @classmethod
    def _pretrained(cls, network: UniDense) -> "Base":
        name = network.backbone.arguments["source"]
        sha256 = digest(network.backbone.state_dict())
        return cls(network, None, {"name": name, "sha256": sha256, "architecture": network.architecture()})


def _anchored(source: str) -> str:
    """A folder by its whole path, so that the task file works from any other."""
    folder = Path(source.removeprefix(LOCAL)).expanduser()
    return f"{LOCAL}{folder.absolute()}" if source.startswith(LOCAL) else source
