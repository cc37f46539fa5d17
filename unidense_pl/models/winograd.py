"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016): a quarter of the multiplications.

An image is cut into overlapping tiles. Tiles and kernels are each evaluated at P points, where convolving is a matrix
product over channels, and the results are interpolated back. It needs fp32: in bf16 its rounding errors are too large.

Shapes: B images, R rows and S columns of tiles, T tiles in all, P points, I input and O output channels.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = 0, 1, -1, 2, -2  # and infinity
BAND_TILES, BLOCK_KERNELS = 256, 2**17  # at a time, so that their points stay in the cache


class Scheme(NamedTuple):
    """Matrices from a tile's or kernel's flattened pixels to the points, and the side that a tile advances by."""

    inputs: Tensor
    kernel: Tensor
    outputs: Tensor
    input_step: int
    output_step: int
    everywhere: int  # the point (1, 1), which reaches all outputs alike


def _scheme(doubled: bool = False, backward: bool = False) -> Scheme:
    """Doubling the input first, or summing pairs of outputs after, folds into the matrices and makes a point idle."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in POINTS] + [[0] * (terms - 1) + [1]]
        return torch.tensor(rows, dtype=torch.float64)

    inputs, kernel, outputs = evaluation(6).inverse().T, evaluation(3), evaluation(4)
    if backward:
        kernel = kernel.flip(1)
    if doubled and backward:
        outputs = outputs.view(6, 2, 2).sum(2)
    elif doubled:
        inputs = F.pad(inputs, (1, 1)).view(6, 4, 2).sum(2)
    used = (inputs.abs().sum(1) > 1e-9) & (outputs.abs().sum(1) > 1e-9)
    steps = inputs.shape[1] - 2, outputs.shape[1]
    inputs, kernel, outputs = (torch.kron(matrix[used], matrix[used]).float() for matrix in (inputs, kernel, outputs))
    return Scheme(inputs, kernel, outputs, *steps, int(used.sum()) + 1)


SCHEMES = {(doubled, backward): _scheme(doubled, backward) for doubled in (False, True) for backward in (False, True)}


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, doubled: bool = False) -> Tensor:
    """With padding 1 and stride 1. If `doubled`, of `x` upsampled by two to the nearest pixel."""
    return _Convolve.apply(x, weight, bias, doubled)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, doubled: bool) -> Tensor:
        ctx.doubled = doubled
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _apply(x, weight, bias, doubled, backward=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            _apply(gradient, weight, None, ctx.doubled, backward=True) if ctx.needs_input_grad[0] else None,
            _weight_gradient(x, gradient, SCHEMES[ctx.doubled, False]) if ctx.needs_input_grad[1] else None,
            gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
            None,
        )


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, doubled: bool, backward: bool) -> Tensor:
    scheme, channels = SCHEMES[doubled, backward], weight.shape[backward]
    step, side = scheme.input_step, scheme.output_step
    rows, columns = (-(-length // step) for length in x.shape[2:])
    shape = len(x), channels, rows * side, columns * side
    output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    tiled = output.permute(0, 2, 3, 1).view(len(x), rows, side, columns, side, channels).permute(2, 4, 0, 1, 3, 5)
    for images, band in _bands(x, step):
        points = _points(x[images], band, scheme.inputs, step, 1)
        for block in _blocks(channels, x.shape[1]):
            taps = (weight[:, block] if backward else weight[block]).flatten(2).mT
            kernels = (scheme.kernel @ taps).transpose(0, 1)  # [P, O, I]
            products, target = points @ (kernels if backward else kernels.mT), tiled[:, :, images, band, :, block]
            if bias is not None:
                products[scheme.everywhere] += bias[block]
            target.copy_((scheme.outputs.T @ products.flatten(1)).view(target.shape))
    height, width = (length * side // step for length in x.shape[2:])
    return output if (height, width) == shape[2:] else output[..., :height, :width].clone()


def _weight_gradient(x: Tensor, gradient: Tensor, scheme: Scheme) -> Tensor:
    total = x.new_zeros(gradient.shape[1], 3, 3, x.shape[1])
    for images, band in _bands(x, scheme.input_step):
        before = _points(x[images], band, scheme.inputs, scheme.input_step, 1)
        after = _points(gradient[images], band, scheme.outputs, scheme.output_step, 0)
        for block in _blocks(len(total), x.shape[1]):
            taps = scheme.kernel.T @ (after[..., block].mT @ before).flatten(1)
            total[block] += taps.view(3, 3, -1, x.shape[1]).permute(2, 0, 1, 3)
    return total.permute(0, 3, 1, 2)


def _blocks(channels: int, others: int) -> Iterator[slice]:
    size = 16 * max(1, BLOCK_KERNELS // others // 16)
    return (slice(first, first + size) for first in range(0, channels, size))


def _bands(x: Tensor, step: int) -> Iterator[tuple[slice, slice]]:
    """Several whole images, or some rows of tiles of one."""
    rows, columns = (-(-length // step) for length in x.shape[2:])
    images, band = max(1, BAND_TILES // (rows * columns)), max(1, BAND_TILES // columns)
    for first in range(0, len(x), images):
        for top in range(0, rows, band):
            yield slice(first, first + images), slice(top, min(top + band, rows))


def _points(x: Tensor, band: slice, matrix: Tensor, step: int, border: int) -> Tensor:
    """[P, T, channels], for the tiles in a `band` of rows. Beyond the image they hold zeros."""
    (channels, height, width), side = x.shape[1:], step + 2 * border
    top, bottom = band.start * step - border, band.stop * step + border
    padding = 0, 0, border, border + -width % step, max(0, -top), max(0, bottom - height)
    pixels = F.pad(x[:, :, max(0, top) : bottom].permute(0, 2, 3, 1), padding)
    tiles = pixels.unfold(1, side, step).unfold(2, side, step).permute(0, 1, 2, 4, 5, 3).reshape(-1, side**2, channels)
    return (matrix @ tiles).transpose(0, 1)
