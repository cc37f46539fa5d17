"""The kinds of work, timed for one implementation."""

import gc
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from baseline import Baseline
from breakdown import Watch, flop_counter, heaviest, profiler
from clock import Clock
from problem import SMALL, Sizes, rooms
from product import Product

from unidense_pl.cli.main import use_huge_pages
from unidense_pl.data.batches import Views
from unidense_pl.hardware import best_device, best_precision

VARIANTS = {
    "baseline": partial(Baseline, tuned=False),
    "tuned": partial(Baseline, tuned=True),
    "paper's head": Product,
    "uncompiled": partial(Product, compiled=False),
    "quarters": partial(Product, quarters=True),
    "light head": partial(Product, light=True),
}
STEP = "stage 1 step"
EPISODE = "stage 2 episode"
TEST_RECIPE = "test.yaml's adaptation"
PAIR = "two episodes side by side"
ENCODING = "encoding in a stage 1 step"
HALVES = EPISODE, STEP  # they share no compiled block. Prediction and adaptation go with the episode
COMPILED = "paper's head", "quarters", "light head"
DETAILS = {"paper's head": ["kernels"], "light head": ["kernels"], "uncompiled": [PAIR, ENCODING, TEST_RECIPE, "flops"]}
PREDICTIONS = 6  # after one to warm up


def variants_for(sizes: Sizes) -> list[str]:
    """A CPU does not compile, so there the paper's head is the uncompiled one."""
    return [variant for variant in VARIANTS if sizes != SMALL or variant != "uncompiled"]


def measure(
    variant: str, source: str, sizes: Sizes, detailed: bool = False, works: Sequence[str] = HALVES
) -> dict[str, dict]:
    """For each work: its seconds, its memory, and numbers that any implementation of the same maths gives.

    If `detailed`, the package's own variants also say what their work is made of.
    """
    subject = VARIANTS[variant](source, sizes, best_device())
    for parameter in subject.parameters():  # lets go of the mapped files, which would count as memory
        parameter.data = parameter.data.clone()
    details = DETAILS.get(variant, ()) if detailed else ()
    figures = {}
    if EPISODE in works:
        figures |= _few_shot_works(subject, details)
    for work, timed in {PAIR: _pair, ENCODING: _encoding, TEST_RECIPE: _test_recipe}.items():
        if work in (*works, *details):
            figures[work] = timed(subject)
    if STEP in works:
        figures[STEP] = _stage_1_step(subject, details)
    return figures


def _few_shot_works(subject: Baseline | Product, details: Sequence[str]) -> dict[str, dict]:
    sizes = subject.sizes
    device = subject.device
    image = rooms(1, sizes.side, device)
    support, query = _episode(subject)
    figures = {}

    for _ in (clock := Clock(device, PREDICTIONS)):
        output = subject.predict(image)
    figures["prediction"] = clock.figures() | {"result": output[..., ::8, ::8].tolist()}
    for _ in (clock := Clock(device, sizes.adaptations)):
        task = subject.adapt(support)
    figures["adaptation"] = clock.figures() | {"result": subject.predict(image, task)[..., ::8, ::8].tolist()}
    if "kernels" in details:
        for _ in Watch(device, recorded := profiler(device)):
            subject.adapt(support)
        figures["adaptation"]["kernels"] = heaviest(recorded)
    losses = subject.episodes(support, query, clock := Clock(device, sizes.adaptations))
    figures[EPISODE] = clock.figures() | {"result": losses}
    return figures


def _episode(subject: Baseline | Product) -> tuple[Views, Views]:
    sizes = subject.sizes
    support = rooms(sizes.shots, sizes.side, subject.device, first=100)
    query = rooms(sizes.queries, sizes.side, subject.device, first=200)
    return support, query


def _once(subject: Product) -> Clock:
    """A CPU takes minutes for these, and does without a warm-up."""
    return Clock(subject.device, repeats=1 if subject.on_gpu else 0)


def _pair(subject: Product) -> dict:
    subject.episodes(*_episode(subject), clock := _once(subject), count=2)
    return clock.figures()


def _encoding(subject: Product) -> dict:
    """The most that cached latents could save."""
    images = rooms(subject.sizes.batch, subject.sizes.side, subject.device).images()
    for _ in (clock := Clock(subject.device, subject.sizes.updates)):
        with best_precision(subject.device):
            subject.stage1.network.encode(images)
    return clock.figures()


def _test_recipe(subject: Product) -> dict:
    support, _ = _episode(subject)
    with subject.as_opened_from_a_file():
        for _ in (clock := _once(subject)):
            subject.adapt_as_in_test(support)
    return clock.figures()


def _stage_1_step(subject: Baseline | Product, details: Sequence[str]) -> dict:
    device = subject.device
    batch = rooms(subject.sizes.batch, subject.sizes.side, device, first=300)
    losses = subject.steps(batch, clock := Clock(device, subject.sizes.updates))
    figures = clock.figures() | {"result": losses}
    if "kernels" in details:
        subject.steps(batch, Watch(device, recorded := profiler(device)))
        figures["kernels"] = heaviest(recorded)
    if "flops" in details:
        subject.steps(batch, Watch(device, counter := flop_counter()))
        figures["flops"] = counter.get_total_flops()
    return figures


def compile_blocks(variant: str, half: str, source: str, sizes: Sizes) -> None:
    """In little memory, so that other things can run meanwhile. This process then has them for `measure`."""
    device = best_device()
    subject = VARIANTS[variant](source, sizes, device)
    subject.stage1.network.recompute_activations(True)
    if half == STEP:
        subject.pass_without_step(rooms(sizes.batch, sizes.side, device))
    else:
        subject.adapt(rooms(sizes.shots, sizes.side, device), steps=1)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure_apart(variant: str, source: str, sizes: Sizes, works: Sequence[str]) -> dict[str, dict]:
    if variant != "baseline":  # as the command line does; the baseline comes first
        use_huge_pages()
    return apart(measure, variant, source, sizes, False, works)


def apart[Result](work: Callable[..., Result], *arguments: object) -> Result:
    """In a new process, which has huge pages if `use_huge_pages` has been called."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()
