"""Stacked expert weights, and three ways to take tokens to them and back. All give the same result.

Shapes: T tokens, K experts chosen for each, E experts. A "slot" is one of the T * K (token, expert) pairs, and "rows"
have one row for each slot, in an order of the dispatch's own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.hardware import is_exporting

ALIGNMENT = 8  # grouped_mm needs rows of a multiple of 16 bytes, in bf16 too
FUSED_CAPABILITIES = 9, 10  # grouped_mm has a kernel for these major compute capabilities: the H100's and the B200's


class GroupedLinear(nn.Module):
    """E linear layers: `weight` is [E, out, in] and `bias` is [E, out]. A `Dispatch` applies them."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if weight.shape[1] % ALIGNMENT or weight.shape[2] % ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {ALIGNMENT}, not {tuple(weight.shape[1:])}")
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = None if bias is None else nn.Parameter(bias.contiguous())


class Dispatch(ABC):
    """For `experts`, which is [T, K], and the `counts` of slots that each expert has."""

    def __init__(self, experts: Tensor, counts: Tensor) -> None:
        self.top_k = experts.shape[1]
        self.dtype = compute_dtype(experts.device)

    @abstractmethod
    def spread(self, tokens: Tensor, layer: GroupedLinear) -> Tensor:
        """Rows: each token through each of its experts."""

    @abstractmethod
    def collect(self, rows: Tensor, layer: GroupedLinear) -> Tensor:
        """[T, out]: each row through its expert, without a bias, summed for each token."""

    def to_rows(self, slots: Tensor) -> Tensor:
        return slots.flatten(0, 1)

    def to_slots(self, rows: Tensor) -> Tensor:
        """[T, K, width]"""
        return rows.unflatten(0, (-1, self.top_k))


class Masked(Dispatch):
    """One plain product with every expert. It multiplies E / K times as much, but neither sorts nor waits."""

    def __init__(self, experts: Tensor, counts: Tensor) -> None:
        super().__init__(experts, counts)
        self.experts = experts[..., None]

    def spread(self, tokens: Tensor, layer: GroupedLinear) -> Tensor:
        width = layer.weight.shape[1]
        bias = None if layer.bias is None else layer.bias.flatten()
        every = F.linear(tokens, layer.weight.flatten(0, 1), bias).unflatten(1, (-1, width))  # [T, E, out]
        chosen = every.gather(1, self.experts.expand(-1, -1, width))  # [T, K, out]
        return self.to_rows(chosen)

    def collect(self, rows: Tensor, layer: GroupedLinear) -> Tensor:
        slots = self.to_slots(rows)
        every = slots.new_zeros(len(slots), len(layer.weight), rows.shape[1])  # [T, E, in]
        every = every.scatter(1, self.experts.expand_as(slots), slots)
        return every.flatten(1) @ layer.weight.mT.flatten(0, 1)


class Sorted(Dispatch, ABC):
    """Rows are in the order of their experts. `slots` has each row's slot, and `places` has each slot's row."""

    def __init__(self, experts: Tensor, counts: Tensor) -> None:
        super().__init__(experts, counts)
        self.experts, self.slots = experts.flatten().sort(stable=True)
        order = torch.arange(len(self.slots), device=experts.device)
        self.places = torch.empty_like(self.slots).scatter_(0, self.slots, order)

    def to_rows(self, slots: Tensor) -> Tensor:
        return _Permute.apply(super().to_rows(slots), self.slots, self.places)

    def to_slots(self, rows: Tensor) -> Tensor:
        return super().to_slots(_Permute.apply(rows, self.places, self.slots))


class _Permute(torch.autograd.Function):
    """Knowing the inverse, the backward pass gathers too, where `index_select` would zero and add."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return gradient.index_select(0, inverse), None, None


class Fused(Sorted):
    """One grouped product, for GPUs that have a kernel for it. It ignores autocast."""

    def __init__(self, experts: Tensor, counts: Tensor) -> None:
        super().__init__(experts, counts)
        self.ends = counts.cumsum(0, dtype=torch.int32)

    def spread(self, tokens: Tensor, layer: GroupedLinear) -> Tensor:
        slots = tokens.to(self.dtype)[:, None].expand(-1, self.top_k, -1)
        rows = self._product(self.to_rows(slots), layer)
        if layer.bias is None:
            return rows
        # As a product, the bias needs no copy for each row, and its gradient's long sums are taken in fp32.
        own_expert = self.experts[:, None] == torch.arange(len(layer.bias), device=rows.device)
        return rows.addmm(own_expert.to(self.dtype), layer.bias.to(self.dtype))

    def collect(self, rows: Tensor, layer: GroupedLinear) -> Tensor:
        return self.to_slots(self._product(rows.to(self.dtype), layer)).sum(1)

    def _product(self, rows: Tensor, layer: GroupedLinear) -> Tensor:
        return F.grouped_mm(rows, layer.weight.to(self.dtype).mT, offs=self.ends)


class Looped(Sorted):
    """Expert by expert, for CPUs: an expert's tokens are gathered, multiplied and added back while in the cache."""

    def __init__(self, experts: Tensor, counts: Tensor) -> None:
        super().__init__(experts, counts)
        self.counts = counts.tolist()
        self.length = len(experts)
        self.tokens = self.slots // self.top_k

    def spread(self, tokens: Tensor, layer: GroupedLinear) -> Tensor:
        bias = None if layer.bias is None else layer.bias.to(self.dtype)
        return _Loop.apply(tokens.to(self.dtype), layer.weight.to(self.dtype), bias, self, True)

    def collect(self, rows: Tensor, layer: GroupedLinear) -> Tensor:
        return _Loop.apply(rows.to(self.dtype), layer.weight.to(self.dtype), None, self, False)

    def pieces(self, rows: Tensor) -> Iterator[tuple[int, int, Tensor, Tensor]]:
        """Each expert, its count, its tokens by their index, and its rows.

        oneDNN compiles a kernel for each new shape, so the tokens and rows run on into the next expert's, to a round
        length. Only the first `count` of them are the expert's own.
        """
        start = 0
        for expert, count in enumerate(self.counts):
            window = slice(start, start + _round_length(count))
            yield expert, count, self.tokens[window], rows[window]
            start += count

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, spreading: bool) -> Tensor:
        if not spreading:
            total = x.new_zeros(self.length, weight.shape[1])
            for expert, count, tokens, part in self.pieces(x):
                total.index_add_(0, tokens[:count], (part @ weight[expert].T)[:count])
            return total
        # What an expert writes beyond its own rows is overwritten by the experts after it.
        rows = x.new_empty(len(self.tokens), weight.shape[1])
        for expert, _, tokens, part in self.pieces(rows):
            torch.mm(x.index_select(0, tokens), weight[expert].T, out=part)
            if bias is not None:
                part += bias[expert]
        return rows


def _round_length(count: int) -> int:
    """`count` rounded up to one of at most 16 lengths between a power of two and the next."""
    next_power = 2 ** count.bit_length()
    step = max(4, next_power // 32)
    return math.ceil(count / step) * step


class _Loop(torch.autograd.Function):
    """Spreading and collecting are each other's transpose. No copy of the gathered tokens is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, loop: Looped, spreading: bool) -> Tensor:
        ctx.loop = loop
        ctx.spreading = spreading
        weight_learns = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if weight_learns else None, weight)
        return loop.product(x, weight, bias, spreading)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        for_x = for_weight = for_bias = None
        if needs_x:
            for_x = ctx.loop.product(gradient, weight.mT, None, not ctx.spreading)
        if needs_weight:
            for_weight = torch.empty_like(weight)
            by_token = x if ctx.spreading else gradient
            by_row = gradient if ctx.spreading else x
            for expert, count, tokens, part in ctx.loop.pieces(by_row):
                gathered = by_token.index_select(0, tokens)
                gathered[count:] = 0  # these belong to later experts
                if ctx.spreading:
                    torch.mm(part.T, gathered, out=for_weight[expert])
                else:
                    torch.mm(gathered.T, part, out=for_weight[expert])
        if needs_bias:
            for_bias = torch.stack([part.sum(0) for part in gradient.split(ctx.loop.counts)])
        return for_x, for_weight, for_bias, None, None


def best_dispatch(device: torch.device) -> type[Dispatch]:
    if is_exporting():  # ONNX has no grouped product
        return Masked
    if has_grouped_kernel(device) and compute_dtype(device) == torch.bfloat16:
        return Fused
    # On other GPUs, grouped_mm is a loop that waits. Our own loop's shapes follow from the data, so it cannot compile.
    return Looped if device.type == "cpu" and not torch.compiler.is_compiling() else Masked


def has_grouped_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major in FUSED_CAPABILITIES


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
