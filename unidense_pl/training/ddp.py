"""What a module gathers from all ranks: means, and examples to show."""

from collections import defaultdict
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from unidense_pl.hardware import in_float64
from unidense_pl.reporting.figures import Example


class RankedModule(LightningModule):
    stage: ClassVar[str]
    commands: ClassVar[tuple[str, ...]] = ("fit",)

    def __init__(self) -> None:
        super().__init__()
        self.examples: dict[str, list[Example]] = {}
        self.shown: list[Example] = []
        self.frequencies: dict[str, Tensor] = {}  # of experts, if it has any
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = defaultdict(int)

    def gather[Item](self, item: Item) -> list[Item]:
        """Every rank's `item`, in the order of ranks."""
        if self.trainer.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.trainer.world_size
        dist.all_gather_object(items, item)
        return items

    def tally(self, name: str, total: Tensor, count: int) -> None:
        """Add to a mean that `means` takes over all ranks at the end, so they need not have equal shares."""
        self._sums[name] = self._sums.get(name, 0) + in_float64(total.detach())
        self._counts[name] += count

    def means(self) -> dict[str, Tensor]:
        """What was tallied since the last call."""
        ranks = self.gather({name: (total.cpu(), self._counts[name]) for name, total in self._sums.items()})
        self._sums = {}
        self._counts = defaultdict(int)
        merged = defaultdict(list)
        for tallies in ranks:
            for name, entry in tallies.items():
                merged[name].append(entry)
        return {
            name: torch.stack([t for t, _ in entries]).sum(0) / sum(n for _, n in entries)
            for name, entries in sorted(merged.items())
        }

    def keep_frequencies(self, means: dict[str, Tensor]) -> None:
        prefix = "experts/"
        self.frequencies = {name.removeprefix(prefix): mean for name, mean in means.items() if name.startswith(prefix)}

    def gather_examples(self) -> list[Example]:
        merged = {title: shown for rank in self.gather(self.examples)[::-1] for title, shown in rank.items()}
        self.examples = {}
        return [example for title in sorted(merged) for example in merged[title]]
