"""The faster convolutions against torch's own in fp64."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error

from unidense_pl.models import convolution, winograd


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_outputs_and_gradients_at_any_size(doubled, bf16, monkeypatch):
    monkeypatch.setattr(winograd, "BLOCK_KERNELS", 1)
    rng = random.Random(0)
    for _ in range(25):
        monkeypatch.setattr(convolution, "LEAST_PIXELS", rng.choice([0, 0, 10**6]))
        monkeypatch.setattr(winograd, "BAND_TILES", rng.choice([1, 7, 256]))
        layer = convolution.Convolution(rng.randint(1, 40), rng.randint(1, 40), 3, padding=1, bias=rng.random() < 0.7)
        x = torch.randn(rng.randint(1, 3), layer.in_channels, rng.randint(1, 19), rng.randint(1, 19))
        x = x.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format])).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = layer(x, doubled)
        large = x.repeat_interleave(1 + doubled, 2).repeat_interleave(1 + doubled, 3)
        expected = F.conv2d(large.double(), *(p.double() for p in layer.parameters()), padding=1)
        direction, leaves = torch.randn_like(output) + 1, [x, *layer.parameters()]
        ours, theirs = ([y, *torch.autograd.grad(y, leaves, direction.to(y))] for y in (output, expected))
        assert max(map(relative_error, ours, theirs)) < (0.02 if bf16 else 2e-5)
