"""The one adaptation loop. It tunes copies, so the model that it is given stays as it was."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision
from unidense_pl.moe.experts import GroupedLinear, compute_dtype
from unidense_pl.predictor.muon import Muon

Model = TypeVar("Model", bound=nn.Module)
Part = TypeVar("Part")


@dataclass(frozen=True)
class Phase:
    """`steps` of a fresh Adam. `rates` gives each submodule to tune its rate; frozen parameters stay frozen.

    Layers that start from random learn faster with Muon and a rate that rises and falls. `muon` names such
    submodules and the rate for their kernels, and makes all rates follow that course.
    """

    steps: int
    rates: Mapping[str, float]
    muon: Mapping[str, float] = field(default_factory=dict)

    def rate_scale(self, step: int) -> float:
        return min((step + 1) / (0.05 * self.steps), (1 - step / self.steps) / 0.7, 1) if self.muon else 1


def bind(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A twin of `model` that computes with `tensors` and shares all its other tensors, cut off from autograd.

    Unlike `functional_call`, a twin still holds its tensors when activation checkpointing runs a block again.
    """
    own = chain(model.named_parameters(), model.named_buffers())
    return copy.deepcopy(model, {id(tensor): tensors.get(name, tensor.detach()) for name, tensor in own})


def precast(model: Model) -> Model:
    """A frozen twin that holds its matrices and kernels in autocast's type, so that no pass has to cast them."""
    layers = (item for item in model.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d | GroupedLinear))
    weights = {f"{name}.weight": layer.weight.detach() for name, layer in layers}
    return bind(model, {name: weight.to(compute_dtype(weight.device)) for name, weight in weights.items()})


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
        rates = {name: rate for prefix, rate in phase.rates.items() if rate for name in _trainable(model, prefix)}
        if not rates or not phase.steps:
            continue
        copies = {name: tuned.get(name, model.get_parameter(name)).detach().clone().requires_grad_() for name in rates}
        kernels = {
            name: rate
            for prefix, rate in phase.muon.items()
            for name in _trainable(model, prefix)
            if copies[name].ndim > 1
        }
        adam = {name: rate for name, rate in rates.items() if name not in kernels}
        optimizers: list[Optimizer] = [torch.optim.Adam(_groups(copies, adam), fused=True)]
        if kernels:
            optimizers.append(Muon(_groups(copies, kernels)))
        schedules = [LambdaLR(optimizer, phase.rate_scale) for optimizer in optimizers]

        twin, device = bind(model, tuned | copies), next(iter(copies.values())).device
        for batch in islice(batches, phase.steps):
            for part in batch:
                with torch.enable_grad(), _without_cast_cache(device):
                    value = loss(twin, part)
                with full_precision(device):
                    value.backward()  # reaches only the copies, so no DDP hook mixes it with other ranks
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                with full_precision(device):
                    optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        if not value.isfinite():
            raise UserError("adaptation diverged: its loss is not finite. Lower its rates.")
        tuned |= {name: tensor.detach() for name, tensor in copies.items()}
    return tuned


def _trainable(model: nn.Module, prefix: str) -> list[str]:
    return [name for name, p in model.get_submodule(prefix).named_parameters(prefix) if p.requires_grad]


def _groups(tensors: Mapping[str, Tensor], rates: Mapping[str, float]) -> list[dict[str, Any]]:
    return [
        {"params": [tensors[name] for name in rates if rates[name] == rate], "lr": rate}
        for rate in dict.fromkeys(rates.values())
    ]


def _without_cast_cache(device: torch.device) -> torch.autocast:
    """Inside one autocast block, cached casts would hide every update of the weights."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)
