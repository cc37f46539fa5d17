"""`adapt` against the peers on real few-shot sets: error, time, memory and the task file's size.

    python benchmarks/fewshot.py [SHARED] [--sets street,aerial] [--no-peer] [--checkpoint CKPT]

SHARED holds `data/fewshot`, the peers' errors in `data/peers.jsonl`, and `tools/score.py` and `tools/peers.py`. The
`lora` peer is trained again beside each set, for its time, and in fp32 where bf16 would only be emulated.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import geometric_mean

from measure import run

PEER = """
import functools, runpy, sys, torch
from unidense_pl.hardware import has_bf16
torch.autocast.__init__ = functools.partialmethod(torch.autocast.__init__, enabled=has_bf16(torch.device("cpu")))
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("peers", run_name="__main__")
"""


def measure(shared: Path, folder: Path, scratch: Path, with_peer: bool, checkpoint: str | None) -> float:
    """Prints a row of the table, and returns the error over the best peer's."""
    facts = json.loads((folder / "task.json").read_text())
    task = scratch / "task"
    out = scratch / folder.name
    flags = ["--kind", facts["kind"]]
    flags += ["--ignore", ",".join(map(str, facts["ignore"]))] if facts["ignore"] else []
    flags += ["--checkpoint", checkpoint] if checkpoint else []
    seconds, peak, _ = run("-m", "unidense_pl", "adapt", folder / "support", "--out", task, *flags)
    run("-m", "unidense_pl", "predict", task, folder / "query/images", "--out", out)
    error = float(run(shared / "tools/score.py", folder, out)[2])
    peers = map(json.loads, (shared / "data/peers.jsonl").read_text().splitlines())
    best = min((peer for peer in peers if peer["set"] == folder.name), key=lambda peer: peer["error"])

    row = f"{folder.name}: error {error:.4g}, {error / best['error']:.3f} of {best['peer']}'s {best['error']:.4g}; "
    row += f"{peak / 1024:.1f} GiB; task {task.stat().st_size / 1e6:.2f} MB; {seconds:.0f} s"
    if with_peer:
        lora = json.loads(run("-c", PEER, shared / "tools", "--only", "lora", folder)[2])
        row += f", {seconds / lora['seconds']:.2f} of lora's {lora['seconds']} s (error {lora['error']:.4g})"
    print(row, flush=True)
    return error / best["error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, nargs="?", default=Path("../shared"))
    parser.add_argument("--sets", type=lambda text: text.split(","))
    parser.add_argument("--no-peer", dest="with_peer", action="store_false")
    parser.add_argument("--checkpoint", help="of stage 2, for `adapt` to build on")
    arguments = parser.parse_args()
    sets = arguments.shared / "data/fewshot"
    folders = [sets / name for name in arguments.sets] if arguments.sets else sorted(sets.iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        options = Path(scratch), arguments.with_peer, arguments.checkpoint
        ratios = [measure(arguments.shared, folder, *options) for folder in folders]
    print(f"Error over the best peer's: geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
