"""Predictions for a folder of images, as files in the labels' own encoding and as pictures to look at."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.rasters.raster import Array, Size, Unreadable, Window
from unidense_pl.locks import sole_writer
from unidense_pl.parallel import background_map
from unidense_pl.predictor.interface import DensePredictor, Zoom
from unidense_pl.predictor.output_files import label_file, needs_geotiff, probability_file, read_mark, write_picture
from unidense_pl.predictor.output_folder import OutputFolder
from unidense_pl.predictor.prediction import Prediction, probabilities_of
from unidense_pl.predictor.previews import paint, thumbnail
from unidense_pl.progress import progress

PREVIEW_SIDE = 512


class Outcome(NamedTuple):
    predicted: int  # images
    remarks: list[str]
    failures: list[str]  # why each of the others was not


def predict_folder(
    predictor: DensePredictor, images: Path, out: Path, probabilities: bool = False, scale: Zoom = None
) -> Outcome:
    if probabilities:
        predictor.check_has_classes()
    with sole_writer(out):
        return _predict_all(predictor, images, out, probabilities, scale)


def _predict_all(predictor: DensePredictor, images: Path, out: Path, probabilities: bool, scale: Zoom) -> Outcome:
    folder = OutputFolder(images, out, predictor.identity, predictor.encoding.suffix, probabilities)
    failures: list[str] = []
    refused: set[Path] = set()

    def begin(source: Path) -> Prediction:
        folder.check_untouched(source)
        folder.make_way(source)
        refused.add(source)
        prediction = predictor.begin(source, scale)
        refused.remove(source)
        return prediction

    def write(job: tuple[Path, Prediction]) -> None:
        try:
            _write(folder, *job, probabilities)
        except Unreadable as error:  # a large file is read as it is predicted
            failures.append(str(error))

    def whole_images() -> Iterator[tuple[Path, Prediction]]:
        """Their files are written beside the next one's pass. An image in tiles is written as it goes."""
        for source, prediction in readable(begin, list(folder.targets), failures):
            folder.remarks.add(prediction.scene)
            if prediction.tiled:
                write((source, prediction))
            else:
                prediction.run()
                yield source, prediction

    for _ in background_map(write, whole_images()):
        pass
    count = len(folder.targets) - len(failures)
    if count:  # the folder is this task's now, so another's results for the refused images would pass for its own
        for source in sorted(refused):
            folder.remove_outdated(source, [], unchanged=True)
    return Outcome(count, [*folder.skipped, *folder.remarks.lines()], failures)


def readable[Read](
    read: Callable[[Path], Read], sources: Sequence[Path], failures: list[str]
) -> Iterator[tuple[Path, Read]]:
    """Reads the images in a background thread. One that fails is skipped, and the reason added to `failures`."""

    def attempt(source: Path) -> tuple[Path, Read] | None:
        try:
            return source, read(source)
        except UserError as error:
            failures.append(str(error))
            return None

    results = progress(background_map(attempt, sources), "predicting", len(sources), unit="image")
    return filter(None, results)


def _write(folder: OutputFolder, source: Path, prediction: Prediction, with_probabilities: bool) -> None:
    encoding = prediction.encoding
    raster = prediction.scene.raster
    targets = folder.targets[source]
    target = targets.labels[".tif" if needs_geotiff(raster) else encoding.suffix]
    written = [target, targets.preview]
    earlier = read_mark(target)
    image = thumbnail(prediction.scene, PREVIEW_SIDE)
    small = np.empty((*image.shape[:2], 1 if isinstance(encoding, ClassEncoding) else len(encoding.low)), np.float32)
    holed = False
    with ExitStack() as files:
        write_labels = files.enter_context(label_file(target, raster, encoding, folder.task, lambda: holed))
        write_planes = None
        if with_probabilities and isinstance(encoding, ClassEncoding):
            write_planes = files.enter_context(probability_file(targets.probabilities, raster, encoding, folder.task))
            written.append(targets.probabilities)
        quiet = not prediction.tiled
        bar = files.enter_context(
            progress(None, source.name, math.prod(raster.size), unit="pixel", unit_scale=True, disable=quiet)
        )
        for window, maps in prediction.parts():
            decided = prediction.decide(maps)
            holes = prediction.holes(window)
            holed |= holes is not None
            write_labels(window, prediction.labels(decided, holes))
            if write_planes:
                write_planes(window, probabilities_of(maps, holes))
            _sample_into(small, raster.size, window, decided, holes)
            bar.update(maps[0].numel())
        folder.check_untouched(source)  # again, since a large image takes long
    write_picture(targets.preview, np.hstack([image, paint(encoding, small, image)]), folder.task)
    if holed:
        folder.remarks.note(f"has pixels with no data, where its prediction holds {show([encoding.nodata])}", source)
    folder.remove_outdated(source, written, unchanged=earlier == read_mark(target))


def _sample_into(small: Array, size: Size, window: Window, decided: Array, holes: Array | None) -> None:
    """The pixels of a preview whose middles lie in this window of an image of that size."""
    targets = []
    sources = []
    for part, side, count in zip(window, size, small.shape, strict=False):
        middles = ((np.arange(count) + 0.5) * side / count).astype(int)
        inside = np.flatnonzero((middles >= part.start) & (middles < part.stop))
        targets.append(inside)
        sources.append(middles[inside] - part.start)
    sampled = decided[np.ix_(*sources)].astype(np.float32)
    if holes is not None:
        sampled[holes[np.ix_(*sources)]] = np.nan
    small[np.ix_(*targets)] = sampled
