"""Does it work on this GPU, and how fast? One report, with no download.

    python benchmarks/speed/gpu_check.py [--out runs/gpu-check] [--tiny]

It runs the CUDA tests, the three stages at the paper's size on random weights and rendered rooms, and the benchmark.
A part that fails is reported, and the others go on. It needs an 80 GB GPU, and 40 GB in the temporary folder.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch
from breakdown import peak_flops
from comparison import agrees, describe
from gpu_report import Findings, Part, report
from layers import layer_ratios
from problem import PAPER, TINY, Sizes, save_diffusion
from works import COMPILED, HALVES, compile_blocks, measure, release_memory, variants_for

from unidense_pl.files import write_bytes
from unidense_pl.hardware import best_device

ROOT = Path(__file__).parents[2]
COMMAND = "-m", "unidense_pl"
MOST_SECONDS = 900  # for one command
STAGE_1_STEPS = 4
STAGE_2_STEPS = 2
LIBRARIES = ["unidense_pl.cli.dispatch", "diffusers.models.unets", "diffusers.models.autoencoders"]


class Check:
    def __init__(self, sizes: Sizes, scratch: Path, out: Path) -> None:
        self.sizes = sizes
        self.scratch = scratch
        self.source = str(scratch / "diffusion")
        self.log = out / "log.txt"
        self.report = out / "report.md"
        self.findings = Findings(sizes)
        self.processes = multiprocessing.get_context("forkserver")  # imports the libraries once for all of them
        self.processes.set_forkserver_preload(LIBRARIES)
        # These two last, and time what they have compiled.
        self.compilers = {half: ProcessPoolExecutor(1, self.processes) for half in HALVES}

    def run(self) -> None:
        """Whatever is not timed overlaps. Compiling needs a core for minutes, and hardly the GPU."""
        with ThreadPoolExecutor(4) as beside:
            tests = beside.submit(self.part, "CUDA tests", self.cuda_tests)
            rooms = beside.submit(self.part, "render and prepare", self.rooms)
            self.part("random weights", save_diffusion, Path(self.source), self.sizes.narrow)
            for half in HALVES:
                beside.submit(self.part, f"compile a {half}", self.compile, half)
            tests.result()
            rooms.result()
            self.stages()
        for variant in variants_for(self.sizes):
            self.part(f"benchmark: {variant}", self.benchmark, variant)
        for compiler in self.compilers.values():
            compiler.shutdown()
        self.part("benchmark: layers and peak", self.small_benchmarks)

    def part(self, name: str, work: Callable[..., object], *arguments: object) -> None:
        start = time.perf_counter()
        failure = None
        try:
            work(*arguments)
        except Exception:
            failure = traceback.format_exc()[-3000:]
        self.findings.parts.append(Part(name, time.perf_counter() - start, failure))
        print(f"{name}: {'FAILED' if failure else 'passed'} in {self.findings.parts[-1].seconds:.0f} s", flush=True)
        write_bytes(self.report, report(self.findings).encode())  # each time, in case the job is cut short

    def apart(self, work: Callable[..., Any], *arguments: object) -> Any:
        with ProcessPoolExecutor(1, self.processes) as pool:
            return pool.submit(work, *arguments).result()

    def in_compiler(self, half: str, work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self.compilers[half].submit(work, *arguments).result()
        finally:
            self.compilers[half].submit(release_memory).result()

    def compile(self, half: str) -> None:
        for variant in COMPILED:
            self.in_compiler(half, compile_blocks, variant, half, self.source, self.sizes)

    def python(self, *arguments: object) -> str:
        words = [sys.executable, *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as stream:
            try:
                subprocess.run(words, cwd=ROOT, stdout=stream, stderr=stream, timeout=MOST_SECONDS, check=True)
            except subprocess.SubprocessError as error:
                raise RuntimeError(self.logged(words, stream)[-2000:]) from error
            return self.logged(words, stream)

    def logged(self, words: list[str], stream: IO[str]) -> str:
        stream.seek(0)
        output = stream.read()
        with self.log.open("a") as log:
            log.write(f"$ {' '.join(words)}\n{output}\n")
        return output

    def cuda_tests(self) -> None:
        folders = "tests/moe", "tests/models", "tests/stages", "tests/training"
        workers = 4 if torch.cuda.is_available() else 0
        output = self.python("-m", "pytest", "-q", "--tb=short", "-m", "cuda", "-n", workers, *folders)
        self.findings.tests = output.splitlines()[-1]

    def rooms(self) -> None:
        raw = self.scratch / "raw"
        self.python(*COMMAND, "render", "--out", raw, "--views", 40, "--held-out", 16, "--size", self.sizes.side)
        self.python(*COMMAND, "prepare", raw, "--out", self.scratch / "shards", "--size", self.sizes.side)

    def stages(self) -> None:
        sizes = self.sizes
        data = {"shards": self.scratch / "shards", "batch_size": sizes.batch, "shots": sizes.shots}
        data |= {"classes": "[chair]", "val_views": sizes.batch, "val_episodes": 1, "episodes_per_update": 1}
        shared = [f"--data.{key}={value}" for key, value in data.items()]
        shared += [f"--runs={self.scratch / 'runs'}", "--trainer.devices=1", "--trainer.log_every_n_steps=1"]
        steps = f"--model.recipe.steps={sizes.steps}"
        source = f"--model.backbone.source={self.source}"
        commands = {
            "pretrain": ["fit", "--config=pretrain.yaml", source, f"--trainer.max_steps={STAGE_1_STEPS}"],
            "meta": ["fit", "--config=meta.yaml", steps, f"--trainer.max_steps={STAGE_2_STEPS}"],
            "test": ["test", steps],
        }
        for stage, words in commands.items():
            self.part(f"command: {stage}", self.stage, stage, [*words, *shared])

    def stage(self, stage: str, words: list[str]) -> None:
        self.python(*COMMAND, *words)
        for path in self.scratch.glob(f"runs/*/*/{stage}/speed.jsonl"):
            self.findings.paces[stage] = json.loads(path.read_text().splitlines()[-1])

    def benchmark(self, variant: str) -> None:
        results = self.findings.results
        arguments = measure, variant, self.source, self.sizes, True
        if variant in COMPILED:
            few_shot, step = (self.in_compiler(half, *arguments, [half]) for half in HALVES)
            results[variant] = few_shot | step
        else:
            results[variant] = self.apart(*arguments)
        for work in results[variant]:
            if not agrees(results, variant, work, exactly=False):
                raise RuntimeError(f"These do not agree. {describe(results, variant, work)}")

    def small_benchmarks(self) -> None:
        self.findings.peak_flops = peak_flops(best_device())
        self.findings.layers = [] if self.sizes.narrow else layer_ratios(best_device())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for report.md and log.txt")
    parser.add_argument("--tiny", action="store_true", help="a narrow network, which shows only that the check works")
    arguments = parser.parse_args()
    if best_device().type != "cuda" and not arguments.tiny:
        raise SystemExit("There is no GPU that this torch has kernels for. Add --tiny to try the check on a CPU.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(TINY if arguments.tiny else PAPER, Path(scratch), arguments.out)
        check.log.write_text("")
        check.run()
    print(f"Wrote {check.report}")
    sys.exit(any(part.failure for part in check.findings.parts))


if __name__ == "__main__":
    main()
