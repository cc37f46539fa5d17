"""The kinds of work, timed for one implementation."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from baseline import Baseline
from clock import Clock
from kernels import Watch, flop_counter, heaviest, profiler
from problem import SMALL, Sizes, rooms
from product import Product

from unidense_pl.cli.main import use_huge_pages
from unidense_pl.hardware import best_device

VARIANTS = {
    "baseline": partial(Baseline, tuned=False),
    "tuned": partial(Baseline, tuned=True),
    "paper's head": partial(Product, light=False),
    "uncompiled": partial(Product, light=False, compiled=False),
    "light head": partial(Product, light=True),
}
STEP = "stage 1 step"
EPISODE = "stage 2 episode"
TEST_RECIPE = "test.yaml's adaptation"


def variants_for(sizes: Sizes) -> list[str]:
    """A CPU does not compile, so there the paper's head is the uncompiled one."""
    return [variant for variant in VARIANTS if sizes != SMALL or variant != "uncompiled"]


def measure(variant: str, source: str, sizes: Sizes, detailed: bool = False) -> dict[str, dict]:
    """For each work: its seconds, its memory, and numbers that any implementation of the same maths gives.

    If `detailed`, the package's own variants also say what their work is made of.
    """
    device = best_device()
    figures = {}
    subject = VARIANTS[variant](source, sizes, device)
    for parameter in subject.parameters():  # lets go of the mapped files, which would count as memory
        parameter.data = parameter.data.clone()
    counts = 1, sizes.shots, sizes.queries, sizes.batch
    image, support, query, batch = (rooms(count, sizes.side, device, 100 * n) for n, count in enumerate(counts))
    detailed = detailed and isinstance(subject, Product)

    for _ in (clock := Clock(device, 3 * sizes.repeats)):
        output = subject.predict(image)
    figures["prediction"] = clock.figures() | {"result": output[..., ::8, ::8].tolist()}
    for _ in (clock := Clock(device, sizes.repeats)):
        task = subject.adapt(support)
    figures["adaptation"] = clock.figures() | {"result": subject.predict(image, task)[..., ::8, ::8].tolist()}
    if detailed:
        for _ in Watch(device, recorded := profiler(device)):
            subject.adapt(support)
        figures["adaptation"]["kernels"] = heaviest(recorded)
    if detailed and variant == "uncompiled":
        for _ in (clock := Clock(device, 1)):
            subject.adapt_as_in_test(support)
        figures[TEST_RECIPE] = clock.figures()
    losses = subject.episodes(support, query, clock := Clock(device, sizes.repeats))
    figures[EPISODE] = clock.figures() | {"result": losses}
    losses = subject.steps(batch, clock := Clock(device, sizes.repeats))
    figures[STEP] = clock.figures() | {"result": losses}
    if detailed and variant == "paper's head":
        subject.steps(batch, Watch(device, recorded := profiler(device)))
        figures[STEP]["kernels"] = heaviest(recorded)
    if detailed and variant == "uncompiled":
        subject.steps(batch, Watch(device, counter := flop_counter()))
        figures[STEP]["flops"] = counter.get_total_flops()
    return figures


def fill_compilers_cache(work: str, source: str, sizes: Sizes) -> None:
    """Compiles one work's blocks, in little memory, so that other things can run meanwhile."""
    device = best_device()
    subject = Product(source, sizes, device, light=False)
    subject.stage1.network.recompute_activations(True)
    if work == STEP:
        subject.pass_without_step(rooms(sizes.batch, sizes.side, device))
    else:
        subject.adapt(rooms(sizes.shots, sizes.side, device), steps=1)


def measure_apart(variant: str, source: str, sizes: Sizes) -> dict[str, dict]:
    if variant != "baseline":  # as the command line does; the baseline comes first
        use_huge_pages()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, variant, source, sizes).result()
