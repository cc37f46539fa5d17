"""The faster convolutions against torch's own in fp64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error
from torch import nn

from unidense_pl.models import convolution
from unidense_pl.models.norm import group_norm


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_outputs_and_gradients_at_any_size(doubled, bf16, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rng = random.Random(0)
    for _ in range(25):
        longest = rng.choice([2, 19])  # a few pixels take another path
        layer = convolution.Convolution(rng.randint(1, 40), rng.randint(1, 40), 3, padding=1, bias=rng.random() < 0.7)
        layer.to(device, memory_format=torch.channels_last)
        x = torch.randn(rng.randint(1, 3), layer.in_channels, rng.randint(1, longest), rng.randint(1, longest))
        x = x.to(device, memory_format=rng.choice([torch.channels_last, torch.contiguous_format])).requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            output = layer.doubled(x) if doubled else layer(x)
        large = x.repeat_interleave(1 + doubled, 2).repeat_interleave(1 + doubled, 3)
        expected = F.conv2d(large.double(), *(p.double() for p in layer.parameters()), padding=1)
        direction, leaves = torch.randn_like(output) + 1, [x, *layer.parameters()]
        ours, theirs = ([y, *torch.autograd.grad(y, leaves, direction.to(y))] for y in (output, expected))
        assert max(map(relative_error, ours, theirs)) < (0.02 if bf16 else 2e-5)


@pytest.mark.parametrize("shape", [(1, 16, 9, 7), (3, 40, 4, 5), (2, 64, 3, 3)])
def test_group_norm_in_bf16_matches_torch_in_fp64(shape):
    norm = nn.GroupNorm(4, shape[1]).requires_grad_(False)
    for parameter in norm.parameters():
        parameter.normal_()
    x = (2 + torch.randn(shape) * torch.rand(shape[0], shape[1], 1, 1)).bfloat16().requires_grad_()
    gradient = (1 + x.detach() + torch.randn(shape)).bfloat16()
    ours, theirs = group_norm(norm, x), copy.deepcopy(norm).double()(x.double())
    assert ours.dtype == torch.bfloat16 and relative_error(ours, theirs) < 0.01
    assert relative_error(*(torch.autograd.grad(y, x, gradient)[0].float() for y in (ours, theirs))) < 0.03
