"""A step as a CUDA graph: recorded once, and then repeated without Python."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Batch = TypeVar("Batch")


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where it reads a batch
    result: Tensor  # and where it leaves what the step returns


class Replayed(Generic[Batch]):
    """Does what `step` does, if that never waits for the GPU and depends on a batch's tensors only by their values.

    The first batch of each shape runs as usual, which makes the optimizer's state and chooses the kernels.
    """

    def __init__(self, step: Callable[[Batch], Tensor]) -> None:
        self.step = step
        self.seen: set[Hashable] = set()
        self.recordings: dict[Hashable, _Recording] = {}
        self.pool = torch.cuda.graph_pool_handle()  # one step runs at a time, so they all use the same memory

    def __call__(self, batch: Batch) -> Tensor:
        """The result holds until the next call."""
        with torch.cuda.device(_tensors(batch)[0].device):
            return self._take(batch)

    def _take(self, batch: Batch) -> Tensor:
        shape = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(batch))
        if shape not in self.seen:
            self.seen.add(shape)
            return self.step(batch)
        if shape not in self.recordings:
            self.recordings[shape] = self._record(batch)
        recording = self.recordings[shape]
        for place, tensor in zip(recording.inputs, _tensors(batch), strict=True):
            place.copy_(tensor)
        recording.graph.replay()
        return recording.result

    def _record(self, batch: Batch) -> _Recording:
        own = tree_map_only(Tensor, torch.empty_like, batch)
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on using the GPU, as the loader's does to pin memory.
        with torch.cuda.graph(
            graph, self.pool, _side_stream(torch.cuda.current_device()), capture_error_mode="thread_local"
        ):
            result = self.step(own)
        return _Recording(graph, _tensors(own), result)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """torch's own is on whichever GPU recorded first."""
    return torch.cuda.Stream(device)


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
