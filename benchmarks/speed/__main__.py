"""The package's speed against a straightforward implementation of the same maths, at Stable Diffusion 1.5's size.

    python benchmarks/speed [--out runs/bench.json] [--check] [--quick]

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
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from comparison import Results, agrees, describe, ratios
from layers import layer_ratios
from problem import CHECK, PAPER, SMALL, Sizes, save_diffusion
from works import ENCODING, HALVES, PAIR, TEST_RECIPE, VARIANTS, apart, measure, measure_apart, variants_for

from unidense_pl.hardware import best_device, has_bf16

SIZES = {"cuda": PAPER, "cpu": SMALL}
# What each of a variant's processes times, where that is more than the usual.
PROCESSES = {"paper's head": [(*HALVES, ENCODING), (TEST_RECIPE,)], "light head": [(*HALVES, PAIR)]}


def compare(sizes: Sizes, variants: list[str]) -> Results:
    results = {}
    with tempfile.TemporaryDirectory() as source:
        save_diffusion(Path(source), sizes.narrow)
        for variant in variants:
            if sizes.narrow:
                results[variant] = measure(variant, source, sizes)
            else:
                results[variant] = {}
                for works in PROCESSES.get(variant, [HALVES]):
                    results[variant] |= measure_apart(variant, source, sizes, works)
            for work in results[variant]:
                line = describe(results, variant, work)
                if not agrees(results, variant, work, exactly=sizes.narrow):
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


def rows(results: Results) -> Iterator[tuple[str, float]]:
    yield from ratios(results)
    for work, ratio in apart(layer_ratios, best_device()):
        yield f"{work}: time over dense", ratio
    for word in ("--help", "adpat"):
        yield f"unidense-pl {word}: time over one second", start_up(word)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"))
    parser.add_argument("--check", action="store_true", help="only check agreement on the narrow network")
    parser.add_argument("--quick", action="store_true", help="time each work once, and leave out the tuned baseline")
    arguments = parser.parse_args()
    device = best_device()
    with patch("unidense_pl.hardware.has_bf16", return_value=False), torch.backends.cudnn.flags(True, allow_tf32=False):
        compare(CHECK, list(VARIANTS)[:3])
    if arguments.check:
        return
    sizes = SIZES[device.type]
    variants = variants_for(sizes)
    if arguments.quick:
        sizes = replace(sizes, adaptations=1, updates=1)
        variants.remove("tuned")
    print(f"On {device.type} in {'bf16' if has_bf16(device) else 'fp32'}: {sizes}", flush=True)
    table = []
    for work, ratio in rows(compare(sizes, variants)):
        table.append({"work": work, "ratio": round(ratio, 3)})
        print(f"{work}: {ratio:.2f}", flush=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
