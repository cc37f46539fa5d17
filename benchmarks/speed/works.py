"""The four kinds of work, timed for one implementation."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from baseline import Baseline
from clock import Clock
from problem import Sizes, rooms
from product import Product

from unidense_pl.cli.main import use_huge_pages
from unidense_pl.hardware import best_device

VARIANTS = {
    "baseline": partial(Baseline, tuned=False),
    "tuned": partial(Baseline, tuned=True),
    "paper's head": partial(Product, light=False),
    "light head": partial(Product, light=True),
}


def measure(variant: str, source: str, sizes: Sizes) -> dict[str, dict]:
    """For each work: its seconds, its memory, and numbers that any implementation of the same maths gives."""
    device = best_device()
    figures = {}
    subject = VARIANTS[variant](source, sizes, device)
    for parameter in subject.parameters():  # lets go of the mapped files, which would count as memory
        parameter.data = parameter.data.clone()
    counts = 1, sizes.shots, sizes.queries, sizes.batch
    image, support, query, batch = (rooms(count, sizes.side, device, 100 * n) for n, count in enumerate(counts))

    for _ in (clock := Clock(device, 3 * sizes.repeats)):
        output = subject.predict(image)
    figures["prediction"] = clock.figures() | {"result": output[..., ::8, ::8].tolist()}
    for _ in (clock := Clock(device, sizes.repeats)):
        task = subject.adapt(support)
    figures["adaptation"] = clock.figures() | {"result": subject.predict(image, task)[..., ::8, ::8].tolist()}
    losses = subject.episodes(support, query, clock := Clock(device, sizes.repeats))
    figures["stage 2 episode"] = clock.figures() | {"result": losses}
    losses = subject.steps(batch, clock := Clock(device, sizes.repeats))
    figures["stage 1 step"] = clock.figures() | {"result": losses}
    return figures


def measure_apart(variant: str, source: str, sizes: Sizes) -> dict[str, dict]:
    if variant != "baseline":  # as the command line does; the baseline comes first
        use_huge_pages()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, variant, source, sizes).result()
