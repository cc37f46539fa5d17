"""Timing repeats of some work, with its peak memory: what torch allocates on a GPU, or what is resident on Linux."""

import ctypes
import gc
import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch


class Clock:
    def __init__(self, device: torch.device, repeats: int) -> None:
        self.on_gpu = device.type == "cuda"
        self.runs = 1 + repeats
        self.times = []
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # what earlier work freed
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark

    def __iter__(self) -> Iterator[int]:
        for run in range(self.runs):
            self.start()
            yield run
            self.stop()

    def start(self) -> None:
        self.started = self._now()

    def stop(self) -> None:
        self.times.append(self._now() - self.started)

    def figures(self) -> dict[str, float]:
        resident = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        peak = torch.cuda.max_memory_allocated() if self.on_gpu else resident
        return {"seconds": median(self.times[1:] or self.times), "first": self.times[0], "gib": peak / 2**30}

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
