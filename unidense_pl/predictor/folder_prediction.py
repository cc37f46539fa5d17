"""Predictions for a folder of images, as files in the labels' own encoding and as pictures to look at."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.files import atomic, write_bytes
from unidense_pl.labels.images import encode_prediction, is_prediction, write_planes
from unidense_pl.labels.pairs import list_images
from unidense_pl.parallel import background_map
from unidense_pl.predictor.interface import DensePredictor, probability_planes
from unidense_pl.predictor.multiscale import Size
from unidense_pl.predictor.previews import paint, thumbnail
from unidense_pl.progress import progress

PREVIEWS = "previews"
PROBABILITIES = "probabilities"
PREVIEW_SIDE = 512


class Job(NamedTuple):
    targets: list[Path]  # the prediction, its picture, and its probabilities if they are wanted
    size: tuple[int, int]
    image: Tensor


def predict_folder(
    predictor: DensePredictor, images: Path, out: Path, probabilities: bool = False
) -> tuple[int, list[str]]:
    """Returns how many images were predicted, and why each of the others could not be read."""
    outputs = {"": predictor.encoding.suffix, PREVIEWS: ".png"}
    if probabilities:
        predictor.check_has_classes()
        outputs[PROBABILITIES] = ".tif"
    plan = _plan(images, out, outputs)
    failures: list[str] = []

    def run() -> Iterator[tuple[Job, Tensor]]:
        for source, image, size in readable(predictor.prepare, list(plan), failures):
            yield Job(plan[source], size, image), predictor.output(image)

    written = background_map(lambda done: _write(predictor, *done), run())
    count = sum(1 for _ in written)
    return count, failures


def readable(
    prepare: Callable[[Path], tuple[Tensor, Size]], sources: Sequence[Path], failures: list[str]
) -> Iterator[tuple[Path, Tensor, Size]]:
    """Prepares the images in a background thread. One that fails is skipped, and the reason added to `failures`."""

    def read(source: Path) -> tuple[Path, Tensor, Size] | None:
        try:
            return source, *prepare(source)
        except UserError as error:
            failures.append(str(error))
            return None

    results = progress(background_map(read, sources), "predicting", len(sources), unit="image")
    return filter(None, results)


def _write(predictor: DensePredictor, job: Job, output: Tensor) -> None:
    target, preview, *probabilities = job.targets
    decided = predictor.decide(output, job.size)
    write_bytes(target, encode_prediction(predictor.labels(decided), target.suffix, predictor.encoding.palette))
    image = thumbnail(job.image, job.size, PREVIEW_SIDE)
    side_by_side = np.hstack([image, paint(predictor.encoding, decided, image)])
    write_bytes(preview, encode_prediction(side_by_side, ".png"))
    for path in probabilities:
        with atomic(path) as stream:
            write_planes(stream, probability_planes(output, job.size), (output.shape[1], *job.size))


def _plan(images: Path, out: Path, outputs: dict[str, str]) -> dict[Path, list[Path]]:
    """Each image's file for each folder and suffix of `outputs`. All are checked before the first is written."""
    root = images if images.is_dir() else images.parent
    target_folder = out.resolve()
    inside = target_folder.is_relative_to(root.resolve())
    if images.is_dir() and target_folder == root.resolve():
        raise UserError(f"predictions would mix with the images in {root}. Choose another folder for --out.")

    def is_earlier_output(path: Path) -> bool:
        return inside and path.resolve().is_relative_to(target_folder) and is_prediction(path)

    sources = list_images(images, skipped=is_earlier_output)

    plan = {}
    inputs = {source.resolve() for source in sources}
    owners: dict[str, Path] = {}
    for source in sources:
        relative = source.relative_to(root)
        plan[source] = [out / folder / relative.with_suffix(suffix) for folder, suffix in outputs.items()]
        for target in plan[source]:
            name = str(target).casefold()  # some file systems ignore case
            rival = owners.setdefault(name, source)
            if rival != source:
                raise UserError(f"{rival} and {source} would both be predicted as {target}. Rename one.")
            if target.exists() and (target.resolve() in inputs or not is_prediction(target)):
                raise UserError(f"{target} exists and is not an earlier prediction. Choose another folder for --out.")
    return plan
