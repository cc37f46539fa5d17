"""Blocks through `torch.compile`, one at a time, so that blocks of the same build and size share their kernels."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from unidense_pl.errors import UserError, first_line

MOST_GRAPHS = 1024  # one for each build of a block, size of its input and choice of what learns


def run_compiled(block: Callable[..., Any], *inputs: Any) -> Any:
    return _compiled_call()(block, *inputs)


def check_compiler(device: torch.device) -> None:
    try:
        run_compiled(torch.sin, torch.ones(8, device=device))
    except Exception as error:
        raise UserError(
            f"torch.compile does not work here ({first_line(error)}). It needs a C++ compiler and Python's headers, "
            "and for a GPU Triton. Install those, or pass --model.compile false."
        ) from error


def _call(block: Callable[..., Any], *inputs: Any) -> Any:
    return block(*inputs)


@cache
def _compiled_call() -> Callable[..., Any]:
    warnings.filterwarnings("ignore", module=r"torch\._inductor")  # advice on kernels, which a user cannot act on
    compiled = torch.compile(_call, fullgraph=True, dynamic=False)
    settings = torch._dynamo.config.patch(
        recompile_limit=MOST_GRAPHS,
        accumulated_recompile_limit=MOST_GRAPHS,
        optimize_ddp=False,  # it would cut a block at each of DDP's buckets
    )
    return settings(compiled)
