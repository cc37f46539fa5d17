"""What backbones and heads share: each can be built again from plain data in a checkpoint."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unidense_pl.errors import UserError
from unidense_pl.models.compiler import run_compiled

CACHED_PIXELS = 2**14


class Part(nn.Module):
    """A backbone or a head."""

    arguments: dict[str, Any]  # those that its constructor was called with, which build it again
    blueprint: dict[str, Any] | None = None  # as one more argument, this builds its empty shell with no download
    recompute = False  # activation checkpointing
    compiled = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        call = inspect.signature(cls.__init__).bind_partial(part, *args, **kwargs)
        call.apply_defaults()
        given: dict[str, Any] = {}
        for name, value in call.arguments.items():
            kind = call.signature.parameters[name].kind
            if kind == inspect.Parameter.VAR_KEYWORD:
                given |= value
            elif kind != inspect.Parameter.VAR_POSITIONAL:
                given[name] = value
        given.pop("blueprint", None)
        # The parts among them are this one and a head's backbone.
        part.arguments = {name: value for name, value in given.items() if not isinstance(value, Part)}
        return part

    def record(self) -> dict[str, Any]:
        name = _name_of(type(self))
        try:
            arguments = json.loads(json.dumps(self.arguments))
        except TypeError as error:
            raise UserError(
                f"a checkpoint could not hold the arguments of {name}: {error}. Give it only numbers, text and lists."
            ) from error
        return {"class": name, "arguments": arguments, "blueprint": self.blueprint}

    @property
    def is_stock(self) -> bool:
        """Whether the class is the package's own, and so is known to compile and never to wait for a GPU."""
        return _is_stock(type(self))

    def run(self, block: Callable[..., Any], *inputs: Any) -> Any:
        if self.compiled:
            block = partial(run_compiled, block)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    @staticmethod
    def piecewise(layers: Callable[[Tensor], Tensor], x: Tensor, size: Sequence[int]) -> Tensor:
        """For a VAE on images of `size`. A CPU is faster on few at a time, whose maps stay in its cache."""
        count = max(1, CACHED_PIXELS // (size[0] * size[1]))
        return torch.cat([layers(part) for part in x.split(count)]) if x.is_cpu and len(x) > count else layers(x)


def build_part(record: Mapping[str, Any], *inputs: Part, shell: bool) -> Any:
    """From its `record`. A `shell` awaits a checkpoint's weights, and if it has a blueprint holds none of its own."""
    part_class = _find(record["class"])
    if shell and record["blueprint"] and "blueprint" in inspect.signature(part_class.__init__).parameters:
        with torch.device("meta"):
            return part_class(*inputs, **record["arguments"], blueprint=record["blueprint"])
    with torch.random.fork_rng(devices=[], enabled=shell):  # opening a checkpoint takes no random numbers
        return part_class(*inputs, **record["arguments"])


def _find(name: str) -> Any:
    """Only among the classes that are already imported, so that a file can never make us run code."""
    known = list(_subclasses(Part))[::-1]  # of a class that was defined twice, the later comes first
    matches = [part for part in known if _name_of(part) == name] or [part for part in known if part.__name__ == name]
    if not matches:
        module = name.rpartition(".")[0] or "ITS_MODULE"
        raise UserError(
            f"these weights belong to the class {name}, which is not part of unidense-pl, and opening a file never "
            f"imports code. If you trust that class, add `--import {module}`; in Python, import it first."
        )
    return matches[0]


def _subclasses(parent: type) -> Iterator[type]:
    children: list[type] = parent.__subclasses__()
    for child in children:
        yield child
        yield from _subclasses(child)


def _is_stock(part: type) -> bool:
    return part.__module__.startswith(f"{__package__}.")


def _name_of(part: type) -> str:
    return part.__name__ if _is_stock(part) else f"{part.__module__}.{part.__name__}"
