"""MoE layers against diffusers' dense ones of equal FLOPs: forward and backward, with experts frozen."""

import torch
from clock import Clock
from diffusers.models.attention import BasicTransformerBlock
from problem import randomise

from unidense_pl.adaptation.loop import precast
from unidense_pl.hardware import best_precision
from unidense_pl.models.unet import convert_block
from unidense_pl.moe.router import RouterSet

TOKENS = {320: 1024, 640: 256, 1280: 64}  # at each width, for an image of 256 pixels
IMAGES = 10
REPEATS = 9


def layer_ratios(device: torch.device) -> list[tuple[str, float]]:
    ratios = []
    for width, tokens in TOKENS.items():
        dense = BasicTransformerBlock(width, 8, width // 8).to(device)
        with best_precision(device):
            moe = precast(convert_block(dense, 3, 4, grouped=True))
            dense = precast(dense)
        x = torch.randn(IMAGES, tokens, width, device=device, requires_grad=True)
        for name, plain, layer in (("attention", dense.attn1, moe.attention), ("MLP", dense.ff, moe.mlp)):
            randomise(routers := RouterSet([layer.gate]))
            clocks = [Clock(device, REPEATS) for _ in range(2)]
            (router,) = routers.to(device)()
            for _ in range(1 + REPEATS):  # in turns, so that a busy machine slows both
                for clock, routed in zip(clocks, (False, True), strict=True):
                    clock.start()
                    with best_precision(device):
                        output = layer(x, router)[0] if routed else plain(x)
                    torch.autograd.grad(output, [x, router.weight][: 1 + routed], output.detach())
                    clock.stop()
            dense_seconds, moe_seconds = (clock.figures()["seconds"] for clock in clocks)
            ratios.append((f"MoE {name} at width {width}", moe_seconds / dense_seconds))
    return ratios
