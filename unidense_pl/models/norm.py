"""Group norm in the type of its input, with a faster backward pass where torch's is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VECTOR = 16  # on a CPU, torch's bf16 backward pass for channels-last groups narrower than this is ten times as slow


def group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _by_channel(norm, x)
    with torch.autocast(x.device.type, enabled=False):  # on a GPU, it would store the largest maps in fp32
        weight = norm.weight.to(x.dtype)
        bias = norm.bias.to(x.dtype)
        narrow = norm.num_channels < VECTOR * norm.num_groups
        slow = x.is_cpu and x.dtype == torch.bfloat16 and narrow
        frozen = not (weight.requires_grad or bias.requires_grad)
        if slow and frozen and x.requires_grad:
            x = x.contiguous(memory_format=torch.channels_last)
            return _Frozen.apply(x, weight, bias, norm.num_groups, norm.eps)
        return F.group_norm(x, norm.num_groups, weight, bias, norm.eps)


def _by_channel(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """For the compiler. A group's few channels lie scattered in channels-last, so it sums each channel's first."""
    wide = x.float()
    moments = torch.stack([wide.mean((2, 3)), wide.square().mean((2, 3))])  # [2, B, C]
    mean, mean_square = moments.unflatten(2, (norm.num_groups, -1)).mean(3, keepdim=True)  # each [B, groups, 1]
    variance = (mean_square - mean.square()).clamp_min(0)
    scale = norm.weight.view(norm.num_groups, -1) * (variance + norm.eps).rsqrt()
    shift = norm.bias.view(norm.num_groups, -1) - mean * scale
    return (wide * scale.view(len(x), -1, 1, 1) + shift.view(len(x), -1, 1, 1)).to(x.dtype)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        weight = weight.float()
        images, channels = x.shape[:2]
        pixels = x[0, 0].numel()
        y, means, scales = torch.native_group_norm(x, weight, bias.float(), images, channels, pixels, groups, eps)
        ctx.save_for_backward(x, weight, means, scales)
        return y

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, means, scales = ctx.saved_tensors  # a scale is one over a group's deviation
        width = len(weight) // means.shape[1]  # channels in a group
        pixels = x[0, 0].numel()
        result = torch.empty_like(x)
        gradients = gradients.contiguous(memory_format=torch.channels_last)
        for n in range(len(x)):
            image, gradient, out = (tensor[n : n + 1] for tensor in (x, gradients, result))
            mean, scale = (values[n].repeat_interleave(width) for values in (means, scales))
            # A batch norm's sums for each channel: of the gradient times the normalised input, and of the gradient.
            _, *sums = torch.ops.aten.native_batch_norm_backward(
                gradient, image, weight, None, None, mean, scale, train=True, eps=0, output_mask=[False, True, True]
            )
            channel_means = torch.stack(sums) * weight / pixels
            group_means = channel_means.view(2, -1, width).mean(2)
            along, level = group_means.repeat_interleave(width, 1)
            # The result is scale * (weight * gradient - along * normalised input - level). Multiplied out, that is
            # direct * gradient + slope * image + shift, which takes only two passes over the maps.
            terms = scale * torch.stack([weight, -scale * along, mean * scale * along - level])
            direct, slope, shift = terms.to(x.dtype)[..., None, None]
            torch.addcmul(shift, image, slope, out=out).addcmul_(gradient, direct)
        return result, None, None, None, None
