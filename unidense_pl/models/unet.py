"""Stable Diffusion's UNet as a mixture of experts, at timestep 0 and without text."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.models.backbone import Backbone
from unidense_pl.models.diffusion import SD15, config_of, load_part, streamline
from unidense_pl.models.norm import group_norm
from unidense_pl.moe.convert import Affine, convert_attention, convert_mlp
from unidense_pl.moe.layers import GEGLU, MoEBlock
from unidense_pl.moe.router import Router, Usage


class DenseBlock(nn.Module):
    """A diffusers transformer block without its cross-attention."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1 = block.norm1
        self.attention = block.attn1
        self.norm2 = block.norm3
        self.mlp = block.ff

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Layer(nn.Module):
    """A residual block and the transformer that may follow it."""

    def __init__(self, resnet: nn.Module, transformer: Any = None, block: nn.Module | None = None) -> None:
        super().__init__()
        self.resnet = resnet
        self.block = block
        if transformer is not None:
            self.norm = transformer.norm
            self.enter = transformer.proj_in
            self.leave = transformer.proj_out

    def transform(self, x: Tensor, *routers: Router) -> tuple[Tensor, Sequence[Usage]]:
        """The transformer, with the two routers that its block takes if that has experts."""
        assert self.block is not None
        tokens = self.enter(group_norm(self.norm, x)).permute(0, 2, 3, 1).flatten(1, 2)
        tokens, *usage = self.block(tokens, *routers) if routers else [self.block(tokens)]
        return x + self.leave(tokens.unflatten(1, x.shape[-2:]).permute(0, 3, 1, 2)), usage


class Level(nn.Module):
    """The layers at one resolution, and the step to the next."""

    def __init__(self, layers: list[Layer], resamplers: Sequence[nn.Module] | None) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.resample = resamplers[0] if resamplers else None


class MoEUNetBackbone(Backbone):
    """The frozen VAE encoder, then the UNet with every second transformer block converted to experts.

    Args:
        source: Stable Diffusion 1.x, as a hub name or a folder that holds `unet/` and `vae/`.
        copies: Experts made from each attention head and from each slice of a GEGLU.
        slices: Pieces that a GEGLU is cut into, which is its top k.
        grouped: Route among the copies of each piece, which keeps the pretrained function. False is the paper's G = 1.
        blueprint: Set when a checkpoint is loaded; leave it out.
    """

    def __init__(
        self,
        source: str = SD15,
        copies: int = 3,
        slices: int = 4,
        grouped: bool = True,
        blueprint: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.source = source
        unet = load_part("UNet2DConditionModel", source, "unet", (blueprint or {}).get("unet"))
        vae = load_part("AutoencoderKL", source, "vae", (blueprint or {}).get("vae"))
        self.blueprint = {"unet": config_of(unet), "vae": config_of(vae)}
        usual = {"use_linear_projection": False, "transformer_layers_per_block": 1, "mid_block_scale_factor": 1}
        if any(unet.config[key] != value for key, value in usual.items()):
            raise UserError(f"{source!r} does not have the architecture of Stable Diffusion 1.x. Use {SD15}.")

        self.encoder = nn.Sequential(vae.encoder, vae.quant_conv).requires_grad_(False)
        self.latent_scale = vae.config.scaling_factor
        self.stride = 2 ** (len(vae.config.block_out_channels) - 1)
        self.widths = list(reversed(unet.config.block_out_channels))

        _fold_time(unet)
        streamline(nn.ModuleList([unet, vae]))
        numbers = count()

        def level(block: Any, resamplers: Sequence[nn.Module] | None = None) -> Level:
            layers = []
            for index, resnet in enumerate(block.resnets):
                if index >= len(getattr(block, "attentions", ())):
                    layers.append(Layer(resnet))
                    continue
                transformer = block.attentions[index]
                dense = transformer.transformer_blocks[0]
                inner = convert_block(dense, copies, slices, grouped) if next(numbers) % 2 else DenseBlock(dense)
                layers.append(Layer(resnet, transformer, inner))
            return Level(layers, resamplers)

        self.stem = unet.conv_in
        self.down: Any = nn.ModuleList(level(block, block.downsamplers) for block in unet.down_blocks)
        self.middle = level(unet.mid_block)
        self.up: Any = nn.ModuleList(level(block, block.upsamplers) for block in unet.up_blocks)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        mean, _ = self.piecewise(self._encode, 2 * self.to_stride(images) - 1, images.shape[-2:]).chunk(2, 1)
        return mean.float() * self.latent_scale

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.run(self.encoder, pixels)

    def start(self, encoded: Tensor) -> list[Tensor]:
        stem = self.stem(encoded)
        return [stem, self._run_layer(self.down[0].layers[0], stem, iter(()), [])]

    def forward(
        self, encoded: Tensor, routers: Sequence[Router], started: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Usage]]:
        remaining = iter(routers)
        skips = list(started or self.start(encoded))
        usage: list[Usage] = []
        for number, level in enumerate(self.down):
            layers = list(level.layers)
            for layer in layers[1:] if number == 0 else layers:  # `start` has run the very first
                skips.append(self._run_layer(layer, skips[-1], remaining, usage))
            if level.resample is not None:
                skips.append(level.resample(skips[-1]))

        x = skips[-1]
        for layer in self.middle.layers:
            x = self._run_layer(layer, x, remaining, usage)

        maps = []
        for level in self.up:
            for layer in level.layers:
                x = self._run_layer(layer, torch.cat([x, skips.pop()], 1), remaining, usage)
            maps.append(x)
            if level.resample is not None:
                x = level.resample(x, skips[-1].shape[-2:])
        return maps, usage

    def _run_layer(self, layer: Layer, x: Tensor, routers: Iterator[Router], usage: list[Usage]) -> Tensor:
        x = self.run(layer.resnet, x)
        if layer.block is None:
            return x
        own_routers = islice(routers, 2 if isinstance(layer.block, MoEBlock) else 0)
        x, used = self.run(layer.transform, x, *own_routers)
        usage.extend(used)
        return x


@torch.no_grad()
def _fold_time(unet: Any) -> None:
    """At a fixed timestep, what the time embedding adds after a block's first convolution is a bias."""
    embedding = unet.time_embedding(unet.time_proj(torch.zeros(1, device=unet.device)))[0]
    for block in (*unet.down_blocks, unet.mid_block, *unet.up_blocks):
        for resnet in block.resnets:
            resnet.conv1.bias = nn.Parameter(resnet.conv1.bias + resnet.time_emb_proj(resnet.nonlinearity(embedding)))


def convert_block(block: Any, copies: int, slices: int, grouped: bool) -> MoEBlock:
    attn = block.attn1
    geglu, _, down = block.ff.net
    qkv = Affine(torch.cat([layer.weight.detach() for layer in (attn.to_q, attn.to_k, attn.to_v)]), None)
    attention = convert_attention(qkv, Affine.of(attn.to_out[0]), attn.heads, copies, grouped)
    mlp = convert_mlp(Affine.of(geglu.proj), GEGLU(), Affine.of(down), slices, copies, grouped)
    return MoEBlock(block.norm1, attention, block.norm3, mlp)
