"""Noisy top-k routing within groups of experts.

Shapes: T tokens, D width, E experts, G groups, K experts chosen for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Tiny rather than zero, so that ties do not send every token to the first copy.
INITIAL_DEVIATION = 3e-4
# softplus(0) = 0.69 would swamp the first logits; softplus(-5) = 0.007 is about their size.
NOISE_OFFSET = -5.0


class Router(NamedTuple):
    """The tensors that route one layer for one task."""

    weight: Tensor  # [D, E]
    noise: Tensor | None = None  # [D, E], in pre-training only
    shift: Tensor | None = None  # [D], the projected task embedding


class Usage(NamedTuple):
    """How one layer used its experts, as means over tokens."""

    probability: Tensor  # [G, E / G], the softmax within each group; differentiable
    frequency: Tensor  # [E], the share of tokens that chose each expert


class Choice(NamedTuple):
    experts: Tensor  # [T, K], in the order of their groups
    gates: Tensor  # [T, K]
    counts: Tensor  # [E]
    usage: Usage


@dataclass(frozen=True)
class Gate:
    """The rule by which a layer of `width` takes `top_k` of its `experts`, equally many from each group."""

    width: int
    experts: int
    top_k: int
    groups: int

    def __post_init__(self) -> None:
        if min(self.experts, self.top_k, self.groups) < 1 or self.top_k % self.groups or self.experts % self.top_k:
            raise ValueError(f"groups must divide top_k, and top_k must divide experts: {self}")

    def __call__(self, tokens: Tensor, router: Router) -> Choice:
        with torch.autocast(tokens.device.type, enabled=False):  # bf16 changes which experts win
            tokens = tokens.to(router.weight.dtype)
            if router.shift is not None:
                tokens = tokens + router.shift
            logits = tokens @ router.weight
            if router.noise is not None:
                logits = logits + torch.randn_like(logits) * F.softplus(tokens @ router.noise + NOISE_OFFSET)

            grouped = logits.unflatten(1, (self.groups, -1))
            probability = grouped.softmax(-1)
            best, within = grouped.topk(self.top_k // self.groups)
            first = torch.arange(0, self.experts, grouped.shape[-1], device=tokens.device)
            experts = (within + first[:, None]).flatten(1)
            if self.groups == 1:
                gates = self.experts * probability.gather(-1, within).flatten(1)
            else:
                gates = self.top_k * best.flatten(1).softmax(-1)

            # bincount would wait for the GPU to learn the size of its output.
            chosen = experts.flatten()
            counts = chosen.new_zeros(self.experts).scatter_add_(0, chosen, torch.ones_like(chosen))
            return Choice(experts, gates, counts, Usage(probability.mean(0), counts / len(tokens)))


class RouterSet(nn.Module):
    """One task's routers: one for each MoE layer of a backbone, in order."""

    def __init__(self, gates: Sequence[Gate], noisy: bool = False) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(g.width, g.experts) * INITIAL_DEVIATION for g in gates)
        self.noises = nn.ParameterList(torch.zeros(g.width, g.experts) for g in gates if noisy)

    def forward(self, shifts: Sequence[Tensor] = ()) -> list[Router]:
        noises = self.noises if self.training else ()
        return [
            Router(weight, noises[layer] if noises else None, shifts[layer] if shifts else None)
            for layer, weight in enumerate(self.weights)
        ]
