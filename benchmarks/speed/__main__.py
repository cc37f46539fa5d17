"""The package's speed against a straightforward implementation of the same maths, at Stable Diffusion 1.5's size.

    python benchmarks/speed [--out runs/bench.json] [--check]

Weights are random and views are rendered, so nothing is downloaded. A GPU runs the paper's sizes, and a CPU small ones.
Each implementation has a process to itself. Their results must agree: first in fp32 on a narrow network, and then at
full size.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from layers import layer_ratios
from problem import Sizes, save_diffusion
from works import VARIANTS, measure, measure_apart

from unidense_pl.hardware import best_device, has_bf16

CHECK = Sizes(side=128, batch=1, shots=2, steps=2, queries=1, repeats=1, narrow=True)
SIZES = {
    "cuda": Sizes(side=256, batch=16, shots=10, steps=30, queries=4, repeats=3),
    "cpu": Sizes(side=128, batch=2, shots=10, steps=4, queries=1, repeats=2),
}
COMPARISONS = ("paper's head", "baseline"), ("paper's head", "tuned"), ("light head", "baseline")


def compare(sizes: Sizes, variants: list[str]) -> dict[str, dict]:
    results = {}
    gaps = {}
    with tempfile.TemporaryDirectory() as source:
        save_diffusion(Path(source), sizes.narrow)
        for variant in variants:
            results[variant] = (measure if sizes.narrow else measure_apart)(variant, source, sizes)
            for work, figures in results[variant].items():
                line = f"{variant}, {work}: {figures['seconds']:.3g} s, {figures['gib']:.1f} GiB"
                if variant not in ("baseline", "light head"):
                    ours, theirs = (torch.tensor(results[name][work]["result"]) for name in (variant, "baseline"))
                    gap = gaps[variant, work] = (ours - theirs).norm() / theirs.norm()
                    line += f", {gap:.1e} from the baseline's result"
                    # In bf16, rounding changes which experts win. The tuned baseline differs by nothing else.
                    if not gap < (1e-3 if sizes.narrow else 0.03 + 2 * gaps["tuned", work]):
                        raise SystemExit(f"These do not agree. {line}")
                print(f"narrow {line}" if sizes.narrow else line, flush=True)
    return results


def start_up(*arguments: str) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "unidense_pl", *arguments], capture_output=True)
        times.append(time.perf_counter() - start)
    return median(times)


def rows(results: dict[str, dict]) -> Iterator[tuple[str, float]]:
    for work in results["baseline"]:
        for ours, theirs in COMPARISONS:
            speed = results[theirs][work]["seconds"] / results[ours][work]["seconds"]
            yield f"{work}, {ours}: speed over {theirs}", speed
        memory = results["light head"][work]["gib"] / results["baseline"][work]["gib"]
        yield f"{work}, light head: memory over baseline", memory
    for work, ratio in layer_ratios(best_device()):
        yield f"{work}: time over dense", ratio
    for word in ("--help", "adpat"):
        yield f"unidense-pl {word}: time over one second", start_up(word)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"))
    parser.add_argument("--check", action="store_true", help="only check agreement on the narrow network")
    arguments = parser.parse_args()
    device = best_device()
    with patch("unidense_pl.hardware.has_bf16", return_value=False), torch.backends.cudnn.flags(True, allow_tf32=False):
        compare(CHECK, list(VARIANTS)[:3])
    if arguments.check:
        return
    print(f"On {device.type} in {'bf16' if has_bf16(device) else 'fp32'}: {SIZES[device.type]}", flush=True)
    table = []
    for work, ratio in rows(compare(SIZES[device.type], list(VARIANTS))):
        table.append({"work": work, "ratio": round(ratio, 3)})
        print(f"{work}: {ratio:.2f}", flush=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
