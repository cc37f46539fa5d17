"""The report of `gpu_check.py`, as Markdown. It leaves out whatever a failed part would have given."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from comparison import Results, gap, ratios
from problem import Sizes
from works import EPISODE, STEP

from unidense_pl import __version__
from unidense_pl.cli.configs import read_config
from unidense_pl.hardware import best_device

TASKONOMY_VIEWS = 275_000  # in the training split


class Part(NamedTuple):
    name: str
    seconds: float
    failure: str | None


@dataclass
class Findings:
    sizes: Sizes
    started: float = field(default_factory=time.perf_counter)
    parts: list[Part] = field(default_factory=list)
    tests: str = ""
    paces: dict[str, dict[str, float]] = field(default_factory=dict)  # each stage's last line of speed.jsonl
    results: Results = field(default_factory=dict)
    layers: list[tuple[str, float]] = field(default_factory=list)
    peak_flops: float | None = None


def report(findings: Findings) -> str:
    device = best_device()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    outcomes = [(part.name, "FAILED" if part.failure else "passed", f"{part.seconds:.0f}") for part in findings.parts]
    sections = [
        f"# unidense-pl {__version__} on {hardware}",
        f"torch {torch.__version__}; random weights and rendered rooms; {findings.sizes}.",
        f"The check took {time.perf_counter() - findings.started:.0f} seconds. CUDA tests: {findings.tests}",
        _table(["Part", "Outcome", "Seconds"], outcomes),
        "## The commands' last steps",
        "These are not compiled. The compiler may be using the GPU beside them, so take times from the benchmark.",
        _table(["Stage", "Figure", "Value"], _paces(findings)),
        "## Benchmark",
        _table(["Variant", "Work", "Seconds", "First time", "GiB", "From the baseline"], _times(findings.results)),
        _table(["Ratio", ""], [(name, f"{ratio:.2f}") for name, ratio in ratios(findings.results)]),
        _table(["Time over the dense layer's", ""], [(name, f"{ratio:.2f}") for name, ratio in findings.layers]),
        *_share_of_peak(findings),
        "## Hours for one of Taskonomy's folds, projected from these times",
        _table(["Variant", "Stage 1", "Stage 2"], _hours(findings)),
        *_kernels(findings.results),
        *(f"## Failed: {part.name}\n\n```\n{part.failure}\n```" for part in findings.parts if part.failure),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _paces(findings: Findings) -> Iterator[tuple[str, ...]]:
    for stage, pace in findings.paces.items():
        yield from ((stage, name, f"{value:.3g}") for name, value in pace.items() if name != "step")


def _times(results: Results) -> Iterator[tuple[str, ...]]:
    for variant, works in results.items():
        for work, figures in works.items():
            distance = gap(results, variant, work)
            numbers = (f"{figures[key]:.3g}" for key in ("seconds", "first", "gib"))
            yield variant, work, *numbers, "" if distance is None else f"{distance:.1e}"


def _share_of_peak(findings: Findings) -> Iterator[str]:
    steps = {variant: works[STEP] for variant, works in findings.results.items()}
    flops = steps.get("uncompiled", {}).get("flops")
    if flops and findings.peak_flops and "paper's head" in steps:
        rate = flops / steps["paper's head"]["seconds"]
        yield (
            f"A stage 1 step's products are {flops / 1e12:.3g} TFLOP. With the paper's head they run at "
            f"{rate / findings.peak_flops:.0%} of the peak, which one large product put at "
            f"{findings.peak_flops / 1e12:.3g} TFLOP/s."
        )


def _hours(findings: Findings) -> Iterator[tuple[str, ...]]:
    steps = read_config("pretrain.yaml")["trainer"]["max_epochs"] * TASKONOMY_VIEWS / findings.sizes.batch
    episodes = read_config("meta.yaml")["data"]["episodes"]
    for variant, works in findings.results.items():
        seconds = steps * works[STEP]["seconds"], episodes * works[EPISODE]["seconds"]
        yield variant, *(f"{stage / 3600:.1f}" for stage in seconds)


def _kernels(results: Results) -> Iterator[str]:
    for variant, works in results.items():
        for work, figures in works.items():
            if "kernels" in figures:
                rows = [(f"{ms:.1f}", str(calls), f"`{name[:160]}`") for name, ms, calls in figures["kernels"]]
                yield f"## The heaviest kernels: {variant}, {work}"
                yield _table(["ms", "Calls", "Kernel"], rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if len(lines) > 2 else ""
