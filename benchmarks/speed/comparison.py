"""Whether the implementations agree, and how their times compare."""

from collections.abc import Iterator

import torch

Results = dict[str, dict[str, dict]]  # for each variant and work, its figures

COMPARISONS = (
    ("paper's head", "baseline"),
    ("paper's head", "tuned"),
    ("paper's head", "uncompiled"),
    ("quarters", "baseline"),
    ("light head", "baseline"),
)


def gap(results: Results, variant: str, work: str) -> float | None:
    """How far its numbers are from the baseline's, if it does the same maths."""
    if variant in ("baseline", "quarters", "light head") or work not in results.get("baseline", {}):
        return None
    ours, theirs = (torch.tensor(results[name][work]["result"]) for name in (variant, "baseline"))
    return float((ours - theirs).norm() / theirs.norm())


def agrees(results: Results, variant: str, work: str, exactly: bool) -> bool:
    """In bf16, rounding changes which experts win. The tuned baseline differs by nothing else."""
    own = gap(results, variant, work)
    if own is None:
        return True
    rounding = gap(results, "tuned", work) if "tuned" in results else 0
    return own < (1e-3 if exactly else 0.03 + 2 * rounding)


def describe(results: Results, variant: str, work: str) -> str:
    figures = results[variant][work]
    line = f"{variant}, {work}: {figures['seconds']:.3g} s, {figures['gib']:.1f} GiB"
    own = gap(results, variant, work)
    return line if own is None else f"{line}, {own:.1e} from the baseline's result"


def ratios(results: Results) -> Iterator[tuple[str, float]]:
    for work in results.get("baseline", {}):
        for ours, theirs in COMPARISONS:
            if ours in results and theirs in results:
                speed = results[theirs][work]["seconds"] / results[ours][work]["seconds"]
                yield f"{work}, {ours}: speed over {theirs}", speed
        if "light head" in results:
            memory = results["light head"][work]["gib"] / results["baseline"][work]["gib"]
            yield f"{work}, light head: memory over baseline", memory
