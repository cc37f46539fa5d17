"""A step as a CUDA graph: recorded once, and then repeated without Python."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where it reads a batch
    result: Tensor  # and where it leaves what the step returns


class Replayed[Batch]:
    """Does what `step` does, if that never waits for the GPU and batches differ only in their tensors' values.

    The first batch runs as usual, which makes the optimizer's state and chooses the kernels.
    """

    def __init__(self, step: Callable[[Batch], Tensor]) -> None:
        self.step = step
        self.warm = False
        self.recording: _Recording | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """The result holds until the next call."""
        if not self.warm:
            self.warm = True
            return self.step(batch)
        tensors = _tensors(batch)
        with torch.cuda.device(tensors[0].device):
            self.recording = self.recording or self._record(batch)
            for place, tensor in zip(self.recording.inputs, tensors, strict=True):
                place.copy_(tensor)
            self.recording.graph.replay()
        return self.recording.result

    def _record(self, batch: Batch) -> _Recording:
        own = tree_map_only(Tensor, torch.empty_like, batch)
        graph = torch.cuda.CUDAGraph()
        stream = _side_stream(torch.cuda.current_device())
        # Other threads may go on using the GPU, as the loader's does to pin memory.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = self.step(own)
        return _Recording(graph, _tensors(own), result)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """torch's own is on whichever GPU recorded first."""
    return torch.cuda.Stream(device)


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
