"""A timm vision transformer, as it is or as a mixture of experts: the paper's UniDense-ViT."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from unidense_pl.errors import UserError, first_line
from unidense_pl.hardware import numbers_beside
from unidense_pl.models.backbone import Backbone
from unidense_pl.moe.convert import Affine, convert_attention, convert_mlp
from unidense_pl.moe.layers import MoEBlock, attend
from unidense_pl.moe.router import Router, Usage

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
LOCAL = "local-dir:"  # timm's prefix for a folder
EVEN_DEPTHS = 3, 6, 9, 12


class ViTBackbone(Backbone):
    """A pretrained timm ViT as it is, with no experts.

    Args:
        source: A timm model name, or `local-dir:FOLDER` for one saved on disk.
        depths: The blocks whose output it gives, in twelfths of its depth.
        blueprint: Set when a checkpoint is loaded; leave it out.
    """

    def __init__(
        self, source: str = DINOV2_SMALL, depths: Sequence[int] = EVEN_DEPTHS, blueprint: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.source = source
        if blueprint is None:
            self.vit = _pretrained(source)
            self.blueprint: dict[str, Any] = _describe(self.vit)
            _check_rebuildable(source, self.vit, self.blueprint)
        else:
            self.vit = _create(blueprint["architecture"], pretrained=False, **blueprint["sizes"])
            self.blueprint = blueprint
        self._tap(depths)
        self.stride = self.vit.patch_embed.patch_size[0]

    def at_depths(self, depths: Sequence[int]) -> Self:
        """A twin with the very same layers, which gives other blocks."""
        twin = copy.copy(self)
        twin._tap(depths)
        return twin

    def _tap(self, depths: Sequence[int]) -> None:
        self.taps = sorted({math.ceil(len(self.vit.blocks) * depth / 12) - 1 for depth in depths})
        self.widths = [self.vit.embed_dim] * len(self.taps)

    def encode(self, images: Tensor) -> Tensor:
        mean, deviation = (numbers_beside(images, self.blueprint[key])[:, None, None] for key in ("mean", "std"))
        return (self.to_stride(images) - mean) / deviation

    def start(self, encoded: Tensor) -> list[Tensor]:
        patches = self.vit.patch_embed(encoded)
        tokens = self.vit.norm_pre(self.vit._pos_embed(patches))
        return [self.run(self.vit.blocks[0], tokens)]

    def forward(
        self, encoded: Tensor, routers: Sequence[Router], started: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Usage]]:
        (tokens,) = started or self.start(encoded)
        remaining = iter(routers)
        maps = []
        usage: list[Usage] = []
        for index, block in enumerate(self.vit.blocks[: self.taps[-1] + 1]):
            if index:
                tokens = self.run_transformer(block, tokens, remaining, usage)
            if index in self.taps:
                patches = self.vit.norm(tokens[:, self.vit.num_prefix_tokens :])
                maps.append(patches.unflatten(1, (encoded.shape[2] // self.stride, -1)).permute(0, 3, 1, 2))
        return maps[::-1], usage


class MoEViTBackbone(ViTBackbone):
    """A pretrained timm ViT with every second block converted to experts.

    Args:
        source: A timm model name, or `local-dir:FOLDER` for one saved on disk.
        copies: Experts made from each attention head and from each slice of an MLP.
        slices: Pieces that an MLP is cut into, which is its top k.
        grouped: Route among the copies of each piece, which keeps the pretrained function. False is the paper's G = 1.
        blueprint: Set when a checkpoint is loaded; leave it out.
    """

    def __init__(
        self,
        source: str = DINOV2_SMALL,
        copies: int = 3,
        slices: int = 4,
        grouped: bool = True,
        blueprint: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(source, EVEN_DEPTHS, blueprint)
        blocks = self.vit.blocks
        for index in range(1, len(blocks), 2):
            blocks[index] = _convert(blocks[index], copies, slices, grouped)
        for block in blocks[::2]:
            block.attn = _DenseAttention(block.attn)


class _DenseAttention(nn.Module):
    """timm's layer, through `attend`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.qkv = layer.qkv
        self.proj = layer.proj
        self.heads = layer.num_heads

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = attend(queries, keys, values)
        return self.proj(heads.transpose(1, 2).flatten(2))


def _create(name: str, **options: Any) -> Any:
    return timm.create_model(name, num_classes=0, global_pool="", dynamic_img_size=True, **options)


def _pretrained(source: str) -> Any:
    try:
        vit = _create(source, pretrained=True)
    except TypeError:  # other families do not take a ViT's arguments
        vit = None
    except Exception as error:  # a download that breaks off raises the HTTP library's own errors
        raise UserError(
            f"cannot load the timm weights {source!r} ({first_line(error)}). Check the name, or try again. Without a "
            f"network, run `hf download timm/{DINOV2_SMALL} --local-dir FOLDER` elsewhere, and pass "
            f"`--backbone {LOCAL}FOLDER`, or to `fit` `--model.backbone.source {LOCAL}FOLDER`."
        ) from error
    has_patches = type(vit) is VisionTransformer and type(vit.patch_embed) is PatchEmbed  # a hybrid has a CNN there
    if not has_patches or not all(map(_is_plain, vit.blocks)):
        raise UserError(f"{source!r} is not a plain ViT, so it cannot be converted. Use one such as {DINOV2_SMALL}.")
    return vit


def _is_plain(block: Any) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention or type(block.mlp) is not Mlp:
        return False
    layers = {name.split(".")[0] for name, _ in block.attn.named_parameters()}
    inner_norms = block.attn.q_norm, block.mlp.norm
    return layers == {"qkv", "proj"} and all(isinstance(norm, nn.Identity) for norm in inner_norms)


def _describe(vit: Any) -> dict[str, Any]:
    sizes = {
        "img_size": list(vit.patch_embed.img_size),
        "patch_size": vit.patch_embed.patch_size[0],
        "embed_dim": vit.embed_dim,
        "depth": len(vit.blocks),
        "num_heads": vit.blocks[0].attn.num_heads,
    }
    config = vit.pretrained_cfg
    return {"architecture": config["architecture"], "sizes": sizes, **{k: list(config[k]) for k in ("mean", "std")}}


def _check_rebuildable(source: str, vit: Any, blueprint: dict[str, Any]) -> None:
    """Better now than after training, when its checkpoint would not load."""
    with torch.device("meta"):
        shell = _create(blueprint["architecture"], pretrained=False, **blueprint["sizes"])
    ours, theirs = ({name: tensor.shape for name, tensor in model.state_dict().items()} for model in (shell, vit))
    if ours != theirs:
        raise UserError(f"{source!r} departs from timm's {blueprint['architecture']} in more than its sizes.")


def _convert(block: Any, copies: int, slices: int, grouped: bool) -> MoEBlock:
    attn = block.attn
    mlp = block.mlp
    attention = convert_attention(Affine.of(attn.qkv), Affine.of(attn.proj), attn.num_heads, copies, grouped)
    experts = convert_mlp(Affine.of(mlp.fc1), mlp.act, Affine.of(mlp.fc2), slices, copies, grouped)
    return MoEBlock(block.norm1, attention, block.norm2, experts, block.ls1, block.ls2)
