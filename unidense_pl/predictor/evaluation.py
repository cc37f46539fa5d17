"""`evaluate`: a predictor's scores on labelled images, and a page that shows its worst and best."""

import io
from bisect import insort
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from unidense_pl.errors import UserError
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.encodings import ClassEncoding, ObjectEncoding, SoftEncoding, show
from unidense_pl.labels.mask_classes import Code
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.rasters.raster import Array, Piece, nearest
from unidense_pl.labels.survey import read_support
from unidense_pl.pages import Page, embedded
from unidense_pl.parallel import background_map
from unidense_pl.predictor.interface import DensePredictor, Remarks, Report, Zoom
from unidense_pl.predictor.prediction import Prediction
from unidense_pl.predictor.previews import class_colours, paint, paint_errors, thumbnail
from unidense_pl.predictor.scores import Scores, figure
from unidense_pl.predictor.scoring import Scorer, scorer
from unidense_pl.progress import progress

SHOWN = 6
SIDE = 384
PAGE = Page("evaluate", "predictor/evaluation.html")


class Case(NamedTuple):
    error: float
    name: str
    image: Array
    expected: Array
    decided: Array


def evaluate(
    predictor: DensePredictor,
    bands: Bands,
    pairs: Pairs,
    ignore: list[Code] | None,
    scale: Zoom,
    page: Path | None,
    report: Report,
) -> Scores:
    if page is not None and page.exists() and not PAGE.wrote(page):
        raise UserError(f"{page} exists and is not an earlier evaluation. Choose another name with --out.")
    kind = "values" if isinstance(predictor.encoding, SoftEncoding) else predictor.encoding.kind
    labelled = read_support(pairs, kind, ignore, bands)
    tally = scorer(predictor.encoding, labelled)

    def read(index: int) -> tuple[Prediction, Array]:
        return predictor.begin(labelled.images[index], scale), labelled.truth(index)

    remarks = Remarks()
    cases: list[Case] = []  # the best and the worst so far, in order
    bar = progress(background_map(read, range(len(labelled))), "scoring", len(labelled), disable=not report)
    for index, (prediction, stored) in enumerate(bar):
        scene = prediction.scene
        remarks.add(scene)
        decided = prediction.decided(stored.shape[:2])
        holes = scene.holes()
        error = tally.add(decided, stored, holes)
        if error is not None and page is not None:
            source = labelled.images[index]
            image = thumbnail(scene, SIDE)
            name = str(source) if isinstance(source, str | Path | Piece) else f"image {index}"
            expected = tally.expected(nearest(stored, image.shape[:2]))
            if holes is not None:
                expected[nearest(holes, image.shape[:2])] = np.nan
            decided = nearest(decided, image.shape[:2])
            insort(cases, Case(error, name, image, expected, decided), key=lambda case: case.error)
            del cases[SHOWN:-SHOWN]

    for line in [labelled.remark.strip(), *remarks.lines()]:
        if report and line:
            report(line)
    scores = tally.scores()
    if page is not None:
        _write_page(page, predictor, tally, cases)
    return scores


def _write_page(path: Path, predictor: DensePredictor, tally: Scorer, cases: list[Case]) -> None:
    encoding = predictor.encoding
    errors = [tally.errors(case.decided, case.expected) for case in cases]
    classes = isinstance(encoding, ClassEncoding)
    red = 1.0 if classes else 3 * max(float(np.median([case.error for case in cases])), 1e-12)
    rows = [
        {
            "name": case.name,
            "error": figure(case.error),
            "pictures": {
                "Image": _embedded(case.image),
                "Label": _embedded(paint(encoding, case.expected, case.image)),
                "Prediction": _embedded(paint(encoding, case.decided, case.image)),
                "Error": _embedded(paint_errors(error, red, case.image)),
            },
        }
        for case, error in zip(cases, errors, strict=True)
    ]
    objects = isinstance(encoding, ObjectEncoding)
    colours = class_colours(encoding).tolist() if isinstance(encoding, ClassEncoding) and not objects else []
    PAGE.write(
        path,
        scores=tally.scores(),
        measure=tally.measure,
        objects=objects,
        colours=[show(colour) for colour in colours],
        red=None if classes else figure(red),
        sections={"Worst": rows[len(rows) // 2 :][::-1], "Best": rows[: len(rows) // 2]},
    )


def _embedded(pixels: Array) -> str:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=90, subsampling=0)
    return embedded(stream.getvalue(), "jpeg")
