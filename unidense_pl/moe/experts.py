"""Stacked expert weights, applied as grouped matrix products to tokens sorted by expert.

Shapes: T tokens, K experts chosen for each, E experts. A "slot" is one of the T * K (token, expert) pairs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.moe.router import Choice

ALIGNMENT = 8  # grouped_mm needs rows of a multiple of 16 bytes, in bf16 too


class Dispatch:
    """Moves rows between the order of tokens and the order of experts. Every slot is kept."""

    def __init__(self, choice: Choice) -> None:
        self.groups = len(choice.usage.probability)
        self.top_k = choice.experts.shape[1]
        chosen = choice.experts.flatten()
        self.experts, self.slots = chosen.sort() if torch.compiler.is_exporting() else chosen.sort(stable=True)
        self.tokens = self.slots // self.top_k
        self.places = torch.empty_like(self.slots).scatter_(
            0, self.slots, torch.arange(len(self.slots), device=self.slots.device)
        )
        self.ends = choice.counts.cumsum(0, dtype=torch.int32)

    def spread(self, tokens: Tensor) -> Tensor:
        """[T, D] to sorted rows, one for each of a token's experts."""
        return tokens.to(compute_dtype(tokens)).index_select(0, self.tokens)

    def sort(self, slots: Tensor) -> Tensor:
        """[T, K, D] to sorted rows."""
        return slots.flatten(0, 1).index_select(0, self.slots)

    def unsort(self, rows: Tensor) -> Tensor:
        """Sorted rows to [T, K, D]."""
        return rows.index_select(0, self.places).unflatten(0, (-1, self.top_k))


class GroupedLinear(nn.Module):
    """E linear layers: `weight` is [E, out, in] and `bias` is [E, out]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if weight.shape[1] % ALIGNMENT or weight.shape[2] % ALIGNMENT:
            raise ValueError(f"an expert's widths must be multiples of {ALIGNMENT}, not {tuple(weight.shape[1:])}")
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = None if bias is None else nn.Parameter(bias.contiguous())

    def forward(self, rows: Tensor, dispatch: Dispatch) -> Tensor:
        dtype = compute_dtype(rows)  # grouped_mm ignores autocast
        if torch.compiler.is_exporting():
            output = self._by_every_expert(rows, dispatch)
        else:
            output = F.grouped_mm(rows.to(dtype), self.weight.to(dtype).mT, offs=dispatch.ends)
        if self.bias is None:
            return output
        # Gathered before the cast, so that the gradient's sum over thousands of rows is not taken in bf16.
        return output + self.bias.index_select(0, dispatch.experts).to(dtype)

    def _by_every_expert(self, rows: Tensor, dispatch: Dispatch) -> Tensor:
        """ONNX has no grouped product. Groups have equally many rows: apply all of a group's experts, and keep one."""
        experts, outputs, inputs = self.weight.shape
        every = rows.view(dispatch.groups, -1, inputs) @ self.weight.view(dispatch.groups, -1, inputs).mT
        members = experts // dispatch.groups
        chosen = torch.arange(len(rows), device=rows.device) * members + dispatch.experts % members
        return every.reshape(-1, outputs).index_select(0, chosen)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
