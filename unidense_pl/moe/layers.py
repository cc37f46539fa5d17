"""MoE attention (Eq. 7 to 9), the MoE MLP (Eq. 10 and 11), and the transformer block that holds both.

Shapes: B images, N tokens in each, D width, K experts for each token, G groups, H head width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.moe.experts import GroupedLinear, best_dispatch
from unidense_pl.moe.router import Gate, Router, Usage

FEW_TOKENS = 512  # up to this many, the attention scores take no more memory than the rest of a block


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For [B, heads, N, H], or keys and values with one head for all.

    On a CPU, the fused kernel's backward pass in bf16 takes 3 to 7 times as long as that of the plain products.
    """
    fused_is_slow = queries.is_cpu and queries.dtype == torch.bfloat16 and queries.requires_grad
    if fused_is_slow and keys.shape[2] <= FEW_TOKENS:
        scale = queries.shape[-1] ** -0.5
        weights = ((queries * scale) @ keys.mT).softmax(-1)
        return weights @ values
    shared_heads = keys.shape[1] < queries.shape[1]
    return F.scaled_dot_product_attention(queries, keys, values, enable_gqa=shared_heads)


class MoEAttention(nn.Module):
    """An expert is one head's query and output projection. The experts of a group share keys and values."""

    def __init__(
        self, gate: Gate, query: GroupedLinear, key_value: nn.Linear, output: GroupedLinear, bias: Tensor
    ) -> None:
        super().__init__()
        self.gate = gate
        self.query = query
        self.key_value = key_value
        self.output = output
        self.bias = nn.Parameter(bias)

    def forward(self, x: Tensor, router: Router) -> tuple[Tensor, Usage]:
        tokens = x.flatten(0, 1)
        choice = self.gate(tokens, router)
        dispatch = best_dispatch(x.device)(choice.experts, choice.counts)

        queries = dispatch.to_slots(dispatch.spread(tokens, self.query))
        queries = queries.unflatten(0, x.shape[:2]).transpose(1, 2)  # [B, K, N, H]
        keys_and_values = self.key_value(x).unflatten(-1, (2, self.gate.groups, -1))
        keys, values = keys_and_values.permute(2, 0, 3, 1, 4)  # each [B, G, N, H]
        heads = attend(queries, keys, values)

        heads = heads.transpose(1, 2).flatten(0, 1) * choice.gates[..., None].to(heads.dtype)
        mixed = dispatch.collect(dispatch.to_rows(heads), self.output)
        return (mixed + self.bias.to(mixed.dtype)).view_as(x), choice.usage


class MoEMLP(nn.Module):
    """An expert is a slice of the hidden units. `activation` may halve their number, as `GEGLU` does."""

    def __init__(self, gate: Gate, up: GroupedLinear, activation: nn.Module, down: GroupedLinear, bias: Tensor) -> None:
        super().__init__()
        self.gate = gate
        self.up = up
        self.activation = activation
        self.down = down
        self.bias = nn.Parameter(bias)

    def forward(self, x: Tensor, router: Router) -> tuple[Tensor, Usage]:
        tokens = x.flatten(0, 1)
        choice = self.gate(tokens, router)
        dispatch = best_dispatch(x.device)(choice.experts, choice.counts)

        hidden = self.activation(dispatch.spread(tokens, self.up))
        hidden = hidden * dispatch.to_rows(choice.gates[..., None].to(hidden.dtype))
        mixed = dispatch.collect(hidden, self.down)
        return (mixed + self.bias.to(mixed.dtype)).view_as(x), choice.usage


class GEGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, -1)
        return values * F.gelu(gates)


class MoEBlock(nn.Module):
    """A pre-norm transformer block, with optional layer scales. It takes two routers: attention's, then the MLP's."""

    def __init__(
        self,
        norm1: nn.Module,
        attention: MoEAttention,
        norm2: nn.Module,
        mlp: MoEMLP,
        scale1: nn.Module | None = None,
        scale2: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.norm1 = norm1
        self.attention = attention
        self.scale1 = scale1 or nn.Identity()
        self.norm2 = norm2
        self.mlp = mlp
        self.scale2 = scale2 or nn.Identity()

    def forward(self, x: Tensor, attention_router: Router, mlp_router: Router) -> tuple[Tensor, Usage, Usage]:
        attended, attention_usage = self.attention(self.norm1(x), attention_router)
        x = x + self.scale1(attended)
        mixed, mlp_usage = self.mlp(self.norm2(x), mlp_router)
        return x + self.scale2(mixed), attention_usage, mlp_usage
