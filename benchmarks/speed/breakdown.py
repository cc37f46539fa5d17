"""What a piece of work is made of: its heaviest kernels, and the arithmetic in its products."""

import math
from contextlib import AbstractContextManager

import torch
from clock import Clock
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

HEAVIEST = 20


class Watch(Clock):
    """Runs the work once more inside `context`, after `repeats` times without."""

    def __init__(self, device: torch.device, context: AbstractContextManager, repeats: int = 0) -> None:
        super().__init__(device, repeats)
        self.context = context

    def start(self) -> None:
        if len(self.times) == self.runs - 1:
            self.context.__enter__()
        super().start()

    def stop(self) -> None:
        super().stop()
        if len(self.times) == self.runs:
            self.context.__exit__(None, None, None)


def profiler(device: torch.device) -> profile:
    return profile(activities=[ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU])


def heaviest(recorded: profile) -> list[tuple[str, float, int]]:
    """Each kernel's name, milliseconds and calls, after their total. On a CPU these are operators."""
    events = [event for event in recorded.key_averages() if not event.is_user_annotation]
    on_gpu = [(event.key, event.self_device_time_total / 1e3, event.count) for event in events]
    on_cpu = [(event.key, event.self_cpu_time_total / 1e3, event.count) for event in events]
    rows = sorted([row for row in on_gpu if row[1]] or on_cpu, key=lambda row: -row[1])
    return [("All", sum(row[1] for row in rows), sum(row[2] for row in rows)), *rows[:HEAVIEST]]


def flop_counter() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: _grouped_flops})


def _grouped_flops(left: torch.Size, right: torch.Size, *_: object, **__: object) -> int:
    """Each row meets one expert, so the groups do not multiply the work."""
    return 2 * math.prod(left) * right[-1]


def peak_flops(device: torch.device) -> float:
    """In a second, for one large product on random numbers."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    products = 5
    for _ in (clock := Clock(device, 5)):
        for _ in range(products):
            matrix @ matrix
    return products * 2 * side**3 / clock.figures()["seconds"]
