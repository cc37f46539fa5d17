"""The one adaptation loop. It tunes copies, so the model that it is given stays as it was."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice

import torch
from torch import Tensor, nn

from unidense_pl.adaptation.replay import Replayed
from unidense_pl.errors import UserError
from unidense_pl.hardware import full_precision
from unidense_pl.moe.experts import GroupedLinear, compute_dtype


def bind[Model: nn.Module](model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """A twin of `model` that computes with `tensors` and shares all its other tensors, cut off from autograd.

    Unlike `functional_call`, a twin still holds its tensors when activation checkpointing runs a block again.
    """
    own = chain(model.named_parameters(), model.named_buffers())
    replacements = {id(tensor): tensors.get(name, tensor.detach()) for name, tensor in own}
    return copy.deepcopy(model, replacements)


def precast[Model: nn.Module](model: Model) -> Model:
    """A frozen twin that holds its matrices and kernels in autocast's type, so that no pass has to cast them."""
    cast = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | GroupedLinear):
            cast[f"{name}.weight"] = layer.weight.detach().to(compute_dtype(layer.weight.device))
    return bind(model, cast)


def tune[Model: nn.Module, Part](
    model: Model,
    batches: Iterable[Sequence[Part]],
    loss: Callable[[Model, Part], Tensor],
    steps: int,
    rates: Mapping[str, float],
    replay: bool = False,
) -> dict[str, Tensor]:
    """The parameters after `steps` of a fresh Adam, by name. `rates` gives each submodule to tune its rate.

    A step descends the sum of the losses of a batch's parts, which pass one at a time. Frozen parameters stay frozen.
    With `replay`, a step is a CUDA graph, so all batches must have one shape and `loss` must never wait for the GPU.
    """
    copies: dict[str, Tensor] = {}
    by_rate = defaultdict(list)
    for prefix, rate in rates.items():
        for name, parameter in model.get_submodule(prefix).named_parameters(prefix):
            if steps and rate and parameter.requires_grad:
                copies[name] = parameter.detach().clone().requires_grad_()
                by_rate[rate].append(copies[name])
    if not copies:
        return {}

    twin = bind(model, copies)
    groups = [{"params": group, "lr": rate} for rate, group in by_rate.items()]
    optimizer = torch.optim.Adam(groups, fused=True, capturable=replay)

    def step(batch: Sequence[Part]) -> Tensor:
        for part in batch:
            value = add_gradient(twin, part, loss)  # reaches only the copies, so no DDP hook mixes it with other ranks
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    take_step = Replayed(step) if replay else step
    for batch in islice(batches, steps):
        value = take_step(batch)
    check_finite(value)
    return {name: tensor.detach() for name, tensor in copies.items()}


def add_gradient[Model: nn.Module, Part](model: Model, part: Part, loss: Callable[[Model, Part], Tensor]) -> Tensor:
    """A forward pass in the caller's precision, and its backward pass. Returns the loss."""
    device = next(model.parameters()).device
    # Inside one autocast block, cached casts would hide every update of the weights.
    uncached = torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)
    with torch.enable_grad(), uncached:
        value = loss(model, part)
    with full_precision(device):
        value.backward()
    return value


def check_finite(loss: Tensor) -> None:
    if not loss.isfinite():
        raise UserError("adaptation diverged: its loss is not finite. Lower its rates.")
