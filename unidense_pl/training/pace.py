"""How fast a run goes: samples a second, the share of its time that it waits for data, and its peak memory."""

import time
from dataclasses import dataclass, field

import torch


@dataclass
class Pace:
    """Over the steps since the last `figures`. Validation does not count, and a save counts as waiting."""

    samples: int = 0
    working: float = 0.0
    waiting: float = 0.0
    since: float = field(default_factory=time.perf_counter)

    def batch_wanted(self) -> None:
        self.since = time.perf_counter()

    def batch_arrived(self) -> None:
        self.waiting += self._lap()

    def step_done(self, samples: int) -> None:
        self.working += self._lap()
        self.samples += samples

    def figures(self, device: torch.device) -> dict[str, float]:
        seconds = self.working + self.waiting
        figures = {"samples_per_second": self.samples / seconds, "data_wait": self.waiting / seconds}
        if device.type == "cuda":
            figures["peak_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        self.samples = 0
        self.working = self.waiting = 0.0
        return figures

    def _lap(self) -> float:
        start = self.since
        self.since = time.perf_counter()
        return self.since - start
