"""The one adaptation loop. It tunes copies, so the model that it is given stays as it was."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision

Model = TypeVar("Model", bound=nn.Module)
Part = TypeVar("Part")


@dataclass(frozen=True)
class Phase:
    """`steps` of a fresh Adam. `rates` gives each submodule to tune its rate; frozen parameters stay frozen."""

    steps: int
    rates: Mapping[str, float]


def bind(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A twin of `model` that computes with `tensors` and shares all its other tensors, cut off from autograd.

    Unlike `functional_call`, a twin still holds its tensors when activation checkpointing runs a block again.
    """
    own = chain(model.named_parameters(), model.named_buffers())
    return copy.deepcopy(model, {id(tensor): tensors.get(name, tensor.detach()) for name, tensor in own})


def tune(
    model: Model,
    batches: Iterator[Sequence[Part]],
    loss: Callable[[Model, Part], Tensor],
    phases: Sequence[Phase],
) -> dict[str, Tensor]:
    """The tuned parameters by name.

    A step descends the sum of the losses of a batch's parts, which pass one at a time, in the caller's precision.
    """
    tuned: dict[str, Tensor] = {}
    for phase in phases:
        groups = [
            ({n: tuned.get(n, p).detach().clone().requires_grad_() for n, p in _trainable(model, prefix)}, rate)
            for prefix, rate in phase.rates.items()
            if rate and phase.steps
        ]
        copies = {name: tensor for group, _ in groups for name, tensor in group.items()}
        if not copies:
            continue
        twin, tensors = bind(model, tuned | copies), list(copies.values())
        optimizer = torch.optim.Adam(
            [{"params": list(group.values()), "lr": rate} for group, rate in groups], fused=True
        )
        device = tensors[0].device
        for batch in islice(batches, phase.steps):
            for part in batch:
                with torch.enable_grad(), _without_cast_cache(device):
                    value = loss(twin, part)
                with full_precision(device):
                    value.backward()  # reaches only the copies, so no DDP hook mixes it with other ranks
            optimizer.step()
            optimizer.zero_grad()
        if not value.isfinite():
            raise UserError("adaptation diverged: its loss is not finite. Lower its rates.")
        tuned |= {name: tensor.detach() for name, tensor in copies.items()}
    return tuned


def _trainable(model: nn.Module, prefix: str) -> list[tuple[str, Tensor]]:
    return [(name, p) for name, p in model.get_submodule(prefix).named_parameters(prefix) if p.requires_grad]


def _without_cast_cache(device: torch.device) -> torch.autocast:
    """Inside one autocast block, cached casts would hide every update of the weights."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)
