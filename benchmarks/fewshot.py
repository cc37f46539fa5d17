"""`adapt` on real few-shot sets, in each of its modes and beside the peers: error, times and memory.

    python benchmarks/fewshot.py SET [SET ...] [--modes default,fast] [--peers FOLDER] [--checkpoint CKPT]

A set has `support/`, `query/` and a `task.json`, as `public_sets.py` writes them. The peers are not in this repository:
FOLDER holds their `peers.py`, and the `score.py` that then scores everyone. They run in fp32 where bf16 is not native.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from measure import run

MODES = {
    "default": [],
    "fast": ["--fast"],
    "high": ["--effort", "high"],
    "unlabelled": ["--unlabelled", "{queries}"],
    "fast+unlabelled": ["--fast", "--unlabelled", "{queries}"],
}
PEERS = """
import functools, runpy, sys, torch
from unidense_pl.hardware import has_bf16
torch.autocast.__init__ = functools.partialmethod(torch.autocast.__init__, enabled=has_bf16(torch.device("cpu")))
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("peers", run_name="__main__")
"""
# As the peers are timed: the median from an image's file to its labels.
PREDICTING = """
import pathlib, statistics, sys, timeit, unidense_pl
predictor = unidense_pl.load(sys.argv[1])
images = sorted(pathlib.Path(sys.argv[2]).rglob("*.*"))[:5]
print(statistics.median(timeit.timeit(lambda: predictor.predict(image, report=None), number=1) for image in images))
"""
EVALUATING = "import sys, unidense_pl; print(unidense_pl.load(sys.argv[1]).evaluate(sys.argv[2], report=None).error)"


class Row(NamedTuple):
    error: float
    learning: float  # in seconds
    predicting: float

    def __str__(self) -> str:
        return f"error {self.error:.4g}; learns in {self.learning:.0f} s; {self.predicting:.2f} s for an image"


def ours(folder: Path, mode: str, arguments: argparse.Namespace, scratch: Path) -> Row:
    facts = json.loads((folder / "task.json").read_text())
    task = scratch / "task"
    queries = folder / "query/images"
    flags = ["--kind", facts["kind"], *(flag.format(queries=queries) for flag in MODES[mode])]
    flags += ["--ignore", ",".join(map(str, facts["ignore"]))] if facts["ignore"] else []
    flags += ["--checkpoint", arguments.checkpoint] if arguments.checkpoint else []
    seconds, peak, _ = run("-m", "unidense_pl", "adapt", folder / "support", "--out", task, *flags)
    if arguments.peers:
        run("-m", "unidense_pl", "predict", task, queries, "--out", scratch / "out")
        error = run(arguments.peers / "score.py", folder, scratch / "out")[2]
    else:
        error = run("-c", EVALUATING, task, folder / "query")[2]
    row = Row(float(error), seconds, float(run("-c", PREDICTING, task, queries)[2]))
    print(f"{folder.name}, {mode}: {row}; {peak / 1024:.1f} GiB; task {task.stat().st_size / 1e6:.1f} MB", flush=True)
    return row


def least_of_peers(folder: Path, arguments: argparse.Namespace) -> float:
    errors = []
    for line in run("-c", PEERS, arguments.peers, "--only", arguments.only, folder)[2].splitlines():
        peer = json.loads(line)
        print(f"{folder.name}, {peer['peer']}: {Row(peer['error'], peer['seconds'], peer['predict_seconds'])}")
        errors.append(peer["error"])
    return min(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--modes", default="default,fast", help=f"some of {','.join(MODES)}")
    parser.add_argument("--peers", type=Path, metavar="FOLDER")
    parser.add_argument("--only", default="probe,lora,unet", help="which peers")
    parser.add_argument("--checkpoint", help="of stage 2, for `adapt` to build on")
    arguments = parser.parse_args()
    errors: dict[str, list[float]] = {mode: [] for mode in arguments.modes.split(",")}
    peers = []
    for folder in arguments.sets:
        for mode, own in errors.items():
            with tempfile.TemporaryDirectory() as scratch:
                own.append(ours(folder, mode, arguments, Path(scratch)).error)
        if arguments.peers:
            peers.append(least_of_peers(folder, arguments))
    for mode, own in errors.items() if peers else ():
        ratios = [error / best for error, best in zip(own, peers, strict=True)]
        print(f"{mode}, over the best peer's error: mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
