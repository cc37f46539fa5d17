"""Predictions for a folder of images, as files in the labels' own encoding and as pictures to look at."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.rasters.raster import Unreadable
from unidense_pl.locks import sole_writer
from unidense_pl.parallel import background_map
from unidense_pl.predictor.cutouts import check_has_background
from unidense_pl.predictor.image_files import ImageFiles
from unidense_pl.predictor.interface import DensePredictor, Zoom
from unidense_pl.predictor.output_folder import Extras, OutputFolder
from unidense_pl.predictor.prediction import Prediction
from unidense_pl.predictor.tables import Tables
from unidense_pl.progress import progress


class Outcome(NamedTuple):
    predicted: int  # images
    remarks: list[str]
    failures: list[str]  # why each of the others was not


def predict_folder(predictor: DensePredictor, images: Path, out: Path, extras: Extras, scale: Zoom = None) -> Outcome:
    encoding = predictor.encoding
    if extras.probabilities:
        predictor.check_has_classes()
    if extras.polygons and not isinstance(encoding, ClassEncoding):
        raise UserError(f"this task predicts {encoding.describe()}, and only classes and objects have polygons.")
    if extras.cutout:
        check_has_background(encoding)
    with sole_writer(out):
        folder = OutputFolder(images, out, predictor.identity, encoding.suffix, extras)
        tables = Tables(folder)
        try:
            failures = _predict_all(predictor, folder, tables, scale)
        finally:  # the tables must tell of the files that are there, after Ctrl-C too
            tables.write()
            if tables.rows:
                folder.ledger.save()
    remarks = [*folder.skipped, *folder.remarks.lines(), *tables.warnings()]
    return Outcome(len(folder.targets) - len(failures), remarks, failures)


def _predict_all(predictor: DensePredictor, folder: OutputFolder, tables: Tables, scale: Zoom) -> list[str]:
    """Returns why each image that has no prediction has none."""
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
            ImageFiles(folder, *job).write(tables)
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
    # The folder is this task's now, so another's results for the refused images would pass for its own.
    if len(failures) < len(folder.targets):
        for source in sorted(refused):
            folder.remove_outdated(source, [], unchanged=True)
    return failures


def readable[Read](
    read: Callable[[Path], Read], sources: Sequence[Path], failures: list[str], title: str = "predicting"
) -> Iterator[tuple[Path, Read]]:
    """Reads the images in a background thread. One that fails is skipped, and the reason added to `failures`."""

    def attempt(source: Path) -> tuple[Path, Read] | None:
        try:
            return source, read(source)
        except UserError as error:
            failures.append(str(error))
            return None

    results = progress(background_map(attempt, sources), title, len(sources), unit="image")
    return filter(None, results)
