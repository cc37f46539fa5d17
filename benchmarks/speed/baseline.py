"""UniDense as a careful researcher would write it from the paper: stock diffusers, and a loop over experts.

Tuned, it has channels-last, cached latents and huge pages. What costs next to nothing comes from the package, so that
the maths is the same: the routing rule, losses, aggregation, task encoder and ridge start.
"""

import torch
import torch.nn.functional as F
from clock import Clock
from diffusers import AutoencoderKL, UNet2DConditionModel
from problem import TASK, Sizes, diverge, randomise
from torch import Tensor, nn

from unidense_pl.adaptation.fewshot import embed
from unidense_pl.adaptation.ridge import solve_readout
from unidense_pl.data.batches import Views
from unidense_pl.hardware import best_precision
from unidense_pl.models.heads import Aggregation
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.readout import Features, Readout
from unidense_pl.models.unet import convert_block
from unidense_pl.moe.information import RunningInformation
from unidense_pl.moe.router import Choice, Router, RouterSet
from unidense_pl.tasks.taskonomy import TASKONOMY


def linears(stacked: nn.Module) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Linear(*w.shape[::-1], stacked.bias is not None, device="meta") for w in stacked.weight)
    for name, tensor in stacked.named_parameters():
        for layer, own in zip(layers, tensor.detach(), strict=True):
            setattr(layer, name, nn.Parameter(own.clone()))
    return layers


def through(experts: nn.ModuleList, rows: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([expert(part) for expert, part in zip(experts, rows.split(counts), strict=True)])


class Block(nn.Module):
    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        diverge(block := convert_block(dense, 3, 4, grouped=True))
        attention = block.attention
        mlp = block.mlp
        self.gates = (attention.gate, mlp.gate)
        self.norm1 = block.norm1
        self.norm2 = block.norm2
        self.key_value, self.queries, self.outputs = (
            attention.key_value,
            *map(linears, (attention.query, attention.output)),
        )
        layers = zip(linears(mlp.up), linears(mlp.down), strict=True)
        self.mlps = nn.ModuleList(nn.Sequential(up, mlp.activation, down) for up, down in layers)
        self.attention_bias = attention.bias
        self.mlp_bias = mlp.bias
        self.routers = []
        self.usage = []

    def forward(self, x: Tensor, **_: object) -> Tensor:
        self.usage = []
        tokens = self.norm1(x).flatten(0, 1)
        choice, order, counts = self.route(0, tokens)
        heads = choice.experts.shape[1]
        queries = through(self.queries, tokens[order // heads], counts)[order.argsort()]
        queries = queries.view(*x.shape[:2], heads, -1).transpose(1, 2)
        keys, values = self.key_value(tokens).view(*x.shape[:2], 2, heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 2)
        x = self.add(x, through(self.outputs, attended[order], counts), choice, order) + self.attention_bias

        tokens = self.norm2(x).flatten(0, 1)
        choice, order, counts = self.route(1, tokens)
        rows = through(self.mlps, tokens[order // choice.experts.shape[1]], counts)
        return self.add(x, rows, choice, order) + self.mlp_bias

    def route(self, layer: int, tokens: Tensor) -> tuple[Choice, Tensor, list[int]]:
        choice = self.gates[layer](tokens, self.routers[layer])
        self.usage.append(choice.usage)
        return choice, choice.experts.flatten().argsort(), choice.counts.tolist()

    def add(self, x: Tensor, rows: Tensor, choice: Choice, order: Tensor) -> Tensor:
        gated = (rows * choice.gates.flatten()[order, None]).to(x.dtype)
        return x.flatten(0, 1).index_add(0, order // choice.experts.shape[1], gated).view_as(x)


class Baseline(nn.Module):
    def __init__(self, source: str, sizes: Sizes, device: torch.device, tuned: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.device = device
        self.tuned = tuned
        self.latents = {}
        self.vae = AutoencoderKL.from_pretrained(source, subfolder="vae").requires_grad_(False)
        self.vae.decoder.conv_out = nn.Identity()
        self.unet = UNet2DConditionModel.from_pretrained(source, subfolder="unet")
        levels = [*self.unet.down_blocks, self.unet.mid_block, *self.unet.up_blocks]
        self.blocks = []
        for number, transformer in enumerate(t for level in levels for t in getattr(level, "attentions", ())):
            transformer.transformer_blocks[0].attn2 = transformer.transformer_blocks[0].norm2 = None
            if number % 2:
                transformer.transformer_blocks[0] = Block(transformer.transformer_blocks[0])
                self.blocks.append(transformer.transformer_blocks[0])
        for level in self.unet.up_blocks:
            last = getattr(level, "attentions", level.resnets)[-1]
            last.register_forward_hook(lambda _, __, out: self.maps.append(out[0] if isinstance(out, tuple) else out))

        gates = [gate for block in self.blocks for gate in block.gates]
        self.tasks = TASKONOMY.base_tasks(1)
        self.aggregation = Aggregation(self.unet.config.block_out_channels[::-1], 256)
        self.to_latent = nn.Conv2d(256, 4, 1)
        self.width = self.vae.config.block_out_channels[0]
        self.routers = nn.ModuleList(RouterSet(gates) for _ in self.tasks)
        self.readouts = nn.ModuleList(Readout(task.kind.channels, self.width, 3) for task in self.tasks)
        self.meta = MetaRouters(gates)
        self.information = RunningInformation(gates, len(self.tasks))
        self.balance = nn.Parameter(torch.ones(len(self.tasks)))
        randomise(self.aggregation, self.to_latent, self.routers, self.readouts, self.meta)
        self.to(device, memory_format=torch.channels_last if tuned else torch.preserve_format)
        self.requires_grad_(False)

    @torch.no_grad()
    def encode(self, views: Views, cache: bool = True) -> Tensor:
        if not (self.tuned and cache and id(views) in self.latents):
            mean = self.vae.encode(2 * views.images() - 1).latent_dist.mean
            self.latents[id(views)] = mean.float() * self.vae.config.scaling_factor
        return self.latents[id(views)]

    def forward(self, latents: Tensor, routers: list[Router]) -> Features:
        for number, block in enumerate(self.blocks):
            block.routers = routers[2 * number : 2 * number + 2]
        self.maps = []
        self.unet(latents, 0, None)
        latent = self.to_latent(self.aggregation(self.maps)) / self.vae.config.scaling_factor
        return Features(self.vae.decoder(self.vae.post_quant_conv(latent)))

    def conditioned(self, weights: list[Tensor], support: Views) -> list[Router]:
        embedding = embed(self.meta, TASK.kind, support.images(), support.labels(TASK), 10)
        with torch.autocast(self.device.type, enabled=False):
            return [
                Router(w, None, project(embedding)) for w, project in zip(weights, self.meta.projections, strict=True)
            ]

    @torch.no_grad()
    def predict(self, views: Views, task: tuple[list[Router], Readout] | None = None) -> Tensor:
        routers, readout = task or (self.routers[0](), self.readouts[0])
        with best_precision(self.device):
            return readout(self(self.encode(views, cache=False), routers))

    def adapt(self, support: Views, new_images: bool = True) -> tuple[list[Router], Readout]:
        if new_images:
            self.latents.clear()
        weights = [weight.detach().clone().requires_grad_() for weight in self.meta.routers.weights]
        readout = Readout(TASK.kind.channels, self.width, 3).to(self.device)
        labels = support.labels(TASK)
        with torch.no_grad(), best_precision(self.device):
            routers = self.conditioned(weights, support)
            features = self(self.encode(support), routers).chunk(len(labels))
            solve_readout(readout, TASK.kind, zip(features, labels.split(1), strict=True))
            del features
        recipe = self.sizes.recipe
        groups = {"params": weights, "lr": recipe.router_lr}, {"params": readout.parameters(), "lr": recipe.readout_lr}
        optimizer = torch.optim.Adam(groups)
        for _ in range(recipe.steps):
            with best_precision(self.device):
                loss = TASK.kind.loss(readout(self(self.encode(support), routers)), labels).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return routers, readout

    def episodes(self, support: Views, query: Views, clock: Clock) -> list[float]:
        optimizer = torch.optim.Adam(self.meta.requires_grad_().parameters(), 5e-4)
        results = []
        for _ in clock:
            routers, readout = self.adapt(support, new_images=False)
            with best_precision(self.device):
                output = readout(self(self.encode(query), self.conditioned([r.weight for r in routers], support)))
                loss = TASK.kind.loss(output, query.labels(TASK)).mean()
            loss.backward()
            for weight, router in zip(self.meta.routers.weights, routers, strict=True):
                weight.grad = router.weight.grad
            optimizer.step()
            optimizer.zero_grad()
            results.append(loss.item())
        return results

    def steps(self, views: Views, clock: Clock) -> list[float]:
        trained = [
            p for name, p in self.named_parameters() if not name.startswith(("vae", "meta")) and "time" not in name
        ]
        optimizer = torch.optim.AdamW([parameter.requires_grad_() for parameter in trained], 1e-4)
        results = []
        for _ in clock:
            with best_precision(self.device):
                latents = self.encode(views)
                losses = []
                used = []
            for index, task in enumerate(self.tasks):
                with best_precision(self.device):
                    output = self.readouts[index](self(latents, self.routers[index]()))
                    loss = task.kind.loss(output, views.labels(task)).mean()
                probability = self.information.flatten([usage for block in self.blocks for usage in block.usage])
                balanced = loss / (2 * self.balance[index] ** 2) + torch.log1p(self.balance[index] ** 2)
                (balanced - 1e-3 * self.information.surrogate(index, probability)).backward()
                losses.append(loss.detach())
                used.append(probability.detach())
            self.information.update(torch.stack(used))
            optimizer.step()
            optimizer.zero_grad()
            results.append(torch.stack(losses).mean().item())
        return results
