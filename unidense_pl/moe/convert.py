"""Dense layers to experts: cut into heads or slices, and copy each piece.

With one group for each piece a token always gets every piece once, so a zero router gives the dense function.
With one group for all, as in the paper's equations, keys and values are averaged over heads and it does not.
"""

from typing import NamedTuple

from torch import Tensor, nn

from unidense_pl.moe.experts import GroupedLinear
from unidense_pl.moe.layers import GEGLU, MoEAttention, MoEMLP
from unidense_pl.moe.router import Gate


class Affine(NamedTuple):
    """A dense layer's tensors: [out, in] and [out]."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, layer: nn.Linear) -> "Affine":
        return cls(layer.weight.detach(), None if layer.bias is None else layer.bias.detach())


def convert_attention(qkv: Affine, output: Affine, heads: int, copies: int, grouped: bool) -> MoEAttention:
    """`qkv` stacks the query, key and value projections."""
    gate = Gate(qkv.weight.shape[1], heads * copies, heads, heads if grouped else 1)

    def queries(rows: Tensor) -> Tensor:
        by_head = rows.unflatten(0, (3, heads, -1))
        return by_head[0].repeat_interleave(copies, 0)

    def keys_and_values(rows: Tensor) -> Tensor:
        by_group = rows.unflatten(0, (3, gate.groups, heads // gate.groups, -1))
        shared = by_group[1:].mean(2)  # the mean over each group's heads
        return shared.flatten(0, 2)

    weight = keys_and_values(qkv.weight)
    key_value = nn.Linear(gate.width, len(weight), bias=qkv.bias is not None, device="meta")
    key_value.weight = nn.Parameter(weight)
    if qkv.bias is not None:
        key_value.bias = nn.Parameter(keys_and_values(qkv.bias))
    query = GroupedLinear(queries(qkv.weight), None if qkv.bias is None else queries(qkv.bias))
    return MoEAttention(gate, query, key_value, *_split_inputs(output, heads, copies))


def convert_mlp(up: Affine, activation: nn.Module, down: Affine, slices: int, copies: int, grouped: bool) -> MoEMLP:
    """With `GEGLU`, `up` stacks the value and gate projections, and each expert takes its slice of both."""
    gate = Gate(up.weight.shape[1], slices * copies, slices, slices if grouped else 1)
    halves = 2 if isinstance(activation, GEGLU) else 1
    if down.weight.shape[1] % slices:
        raise ValueError(f"{slices} slices do not divide an MLP's {down.weight.shape[1]} hidden units")

    def cut(rows: Tensor) -> Tensor:
        by_slice = rows.unflatten(0, (halves, slices, -1)).transpose(0, 1)
        return by_slice.flatten(1, 2).repeat_interleave(copies, 0)

    experts = GroupedLinear(cut(up.weight), None if up.bias is None else cut(up.bias))
    return MoEMLP(gate, experts, activation, *_split_inputs(down, slices, copies))


def _split_inputs(layer: Affine, pieces: int, copies: int) -> tuple[GroupedLinear, Tensor]:
    """An output projection as experts, and its bias, which stays outside the gated sum."""
    by_piece = layer.weight.unflatten(1, (pieces, -1)).transpose(0, 1)
    weight = by_piece.repeat_interleave(copies, 0)
    bias = weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.clone()
    return GroupedLinear(weight), bias
