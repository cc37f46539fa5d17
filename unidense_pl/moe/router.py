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
    """The tensors that route one layer for one task.

    With a first axis of tasks on its tensors, each task takes an equal run of the tokens. Usage then has it too.
    """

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
            task_axis = router.weight.shape[:-2]  # empty for one task's router
            tokens = tokens.unflatten(0, (*task_axis, -1))
            if router.shift is not None:
                tokens = tokens + router.shift.unsqueeze(-2)
            logits = tokens @ router.weight
            if router.noise is not None:
                logits = logits + torch.randn_like(logits) * F.softplus(tokens @ router.noise + NOISE_OFFSET)

            grouped = logits.unflatten(-1, (self.groups, -1))
            probability = grouped.softmax(-1)
            per_group = self.top_k // self.groups
            best, within = grouped.max(-1, keepdim=True) if per_group == 1 else grouped.topk(per_group)
            group_starts = torch.arange(0, self.experts, grouped.shape[-1], device=tokens.device)
            experts = (within + group_starts[:, None]).flatten(-2)
            # Either way, equal logits give each chosen expert a gate of 1.
            if self.groups == 1:
                gates = self.experts * probability.gather(-1, within).flatten(-2)
            else:
                gates = self.top_k * best.flatten(-2).softmax(-1)

            # bincount would wait for the GPU to learn the size of its output.
            chosen = experts.flatten(-2)
            counts = chosen.new_zeros(*task_axis, self.experts)
            counts.scatter_add_(-1, chosen, torch.ones_like(chosen))
            usage = Usage(probability.mean(-3), counts / tokens.shape[-2])
            total_counts = counts.view(-1, self.experts).sum(0)
            return Choice(experts.flatten(0, -2), gates.flatten(0, -2), total_counts, usage)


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


def side_by_side(tasks: Sequence[Sequence[Router]]) -> list[Router]:
    """Several tasks' routers, for one pass over a batch that has an equal run of images for each."""
    return [_stacked(layer) for layer in zip(*tasks, strict=True)]


def _stacked(routers: Sequence[Router]) -> Router:
    fields = zip(*routers, strict=True)  # all the weights, all the noises, all the shifts
    return Router._make(None if parts[0] is None else torch.stack(parts) for parts in fields)
