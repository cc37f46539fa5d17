"""Blocks through `torch.compile`, one at a time, so that blocks of the same build and size share their kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

MOST_GRAPHS = 1024  # one for each build of a block, size of its input and choice of what learns


def run_compiled(block: Callable[..., Any], *inputs: Any) -> Any:
    return _compiled_call()(block, *inputs)


def can_compile(device: torch.device) -> bool:
    """A node may lack Triton, a C compiler or Python's headers."""
    try:
        run_compiled(torch.sin, torch.ones(8, device=device))
    except Exception:
        return False
    return True


def _call(block: Callable[..., Any], *inputs: Any) -> Any:
    return block(*inputs)


@cache
def _compiled_call() -> Callable[..., Any]:
    compiled = torch.compile(_call, fullgraph=True, dynamic=False)
    settings = torch._dynamo.config.patch(
        recompile_limit=MOST_GRAPHS,
        accumulated_recompile_limit=MOST_GRAPHS,
        optimize_ddp=False,  # it would cut a block at each of DDP's buckets
    )
    return settings(compiled)
