"""`adapt --classes`: a segmenter's masks, and those that the user has corrected, as the labels of an ordinary task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unidense_pl.data.episodes import spread_evenly
from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.listing import files_at
from unidense_pl.labels.matching import listed
from unidense_pl.labels.rasters.raster import Array, Picture, capped
from unidense_pl.language.corrections import read_corrections
from unidense_pl.predictor.adapt import adapt, check_options
from unidense_pl.predictor.interface import DensePredictor, Report
from unidense_pl.predictor.output_files import images_without_predictions
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.progress import progress

MOST_IMAGES = 30  # that the segmenter labels
MOST_LABEL_SIDE = 1024  # as that of a square of its area
SURE = 0.5  # a pixel whose best class is less likely than this has no label,
LEAST_KEPT = 0.1  # but each name keeps this share of its pixels
SURE_BACKGROUND = 0.8  # where in doubt, it is often a name's


class Guess(NamedTuple):
    name: str  # the image's
    ids: Array
    chances: Array  # of those ids


def adapt_to_masks(
    teacher: DensePredictor,
    images: str | Path | Sequence[Picture],
    labels: str | Path | None,
    report: Report,
    options: Mapping[str, Any],
) -> Predictor:
    check_options(**options)
    say = report or (lambda _: None)
    encoding = teacher.encoding
    assert isinstance(encoding, ClassEncoding) and encoding.names
    corrected: dict[Path, Label] = {}
    if isinstance(images, str | Path):
        folder = _image_folder(Path(images).expanduser(), say)
        found = images_without_predictions(folder, say)
        if labels is not None:
            corrected = read_corrections(folder, Path(labels).expanduser(), encoding, say)
            found = _uncorrected(found, corrected, folder, Path(labels).expanduser())
        rest: Sequence[Picture] = found
    elif labels is None:
        rest = images
    else:
        raise UserError("corrected labels pair with their images by name, so give the images as a folder too.")

    taught = [rest[row] for row in spread_evenly(np.arange(len(rest)), MOST_IMAGES)]
    if not taught and not corrected:
        raise UserError("there are no images to learn from. Give a folder or a list of them.")
    if len(taught) < len(rest):
        say(f"Labelling {len(taught)} of the {len(rest)} images that have no corrected mask, evenly spread.")
    names = dict(enumerate(encoding.names))
    shown = progress(taught, "labelling", len(taught), disable=report is None)
    masks = [*corrected.values(), *_sure_parts([_guess(teacher, picture) for picture in shown], names)]
    _check_found(masks, names, say)
    say(
        "The labels are model-labelled, so any error below says how well those were learned, and not how true they are."
    )
    sources: Any = masks
    predictor = adapt(images=[*corrected, *taught], labels=sources, report=report, **options)
    assert isinstance(predictor.encoding, ClassEncoding)
    predictor.encoding = replace(predictor.encoding, palette=encoding.palette)
    return predictor


def _uncorrected(found: list[Path], corrected: Mapping[Path, Label], images: Path, labels: Path) -> list[Path]:
    """The labels may lie among the images, and are none."""
    masks = {Path(label.name).resolve() for label in corrected.values()}
    if not images.resolve().is_relative_to(labels.resolve()):
        masks |= {file.resolve() for file in files_at(labels)}
    return [path for path in found if path not in corrected and path.resolve() not in masks]


def _image_folder(folder: Path, say: Callable[[str], None]) -> Path:
    """Labels beside the images must not pass for more images."""
    if not (folder / "images").is_dir():
        return folder
    say(f"Taking the images in {folder / 'images'}, and nothing else from {folder}.")
    return folder / "images"


def _guess(teacher: DensePredictor, picture: Picture) -> Guess:
    prediction = teacher.begin(picture)
    size = capped(prediction.scene.size, MOST_LABEL_SIDE)
    guess = Guess(prediction.scene.raster.name, np.empty(size, np.uint8), np.empty(size, np.float32))
    for window, logits in prediction.parts(size):
        guess.chances[window], guess.ids[window] = (part.cpu().numpy() for part in logits.softmax(0).max(0))
    return guess


def _sure_parts(guesses: Sequence[Guess], names: dict[int, str]) -> list[Label]:
    least = np.full(len(names), SURE_BACKGROUND)
    for number in {number for guess in guesses for number in np.unique(guess.ids).tolist()} - {0}:
        chances = np.concatenate([guess.chances[guess.ids == number] for guess in guesses])
        least[number] = min(SURE, np.quantile(chances, 1 - LEAST_KEPT))
    return [
        Label(name, np.where(chances >= least[ids], ids, np.float32("nan"))[..., None], names=names)
        for name, ids, chances in guesses
    ]


def _check_found(masks: Sequence[Label], names: dict[int, str], say: Callable[[str], None]) -> None:
    found = {number for mask in masks for number in np.unique(mask.pixels).tolist() if number in names}
    if len(found) < 2:
        only = f"only {names[found.pop()]}" if found else "nothing that is sure"
        raise UserError(f"the masks show {only}, and a task needs two classes. Look at what `segment` finds.")
    if absent := [name for number, name in names.items() if number and number not in found]:
        say(f"Found in no image, so the task will never predict them: {listed(absent)}")
