"""Whether a task knows how far to trust itself, on real few-shot sets.

    python benchmarks/answers.py SET [SET ...]

A set has `support/`, `query/` and a `task.json` with its `kind` and what to `ignore`. Three images of the sets that
follow it are resized to its own and mixed into its queries.
"""

import argparse
import csv
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import unidense_pl
from unidense_pl.labels.annotations.formats import read_drawings
from unidense_pl.labels.listing import list_files
from unidense_pl.labels.pairs import gather_pairs
from unidense_pl.labels.survey import read_support
from unidense_pl.predictor.folder_prediction import predict_folder
from unidense_pl.predictor.output_folder import Extras
from unidense_pl.predictor.polygons import background_of
from unidense_pl.predictor.scoring import scorer

STRANGERS = 3
SHUFFLED_SIZE = 336  # of the look, which keeps that run short


def options_of(folder: Path) -> dict:
    facts = json.loads((folder / "task.json").read_text())
    return {"kind": facts["kind"], "ignore": facts["ignore"] or None}


def mix_queries(folder: Path, others: Sequence[Path], mixed: Path) -> None:
    shutil.copytree(folder / "query/images", mixed)
    size = Image.open(list_files(mixed)[0]).size
    for number in range(STRANGERS):
        stranger = list_files(others[number % len(others)] / "query/images")[number]
        Image.open(stranger).convert("RGB").resize(size).save(mixed / f"stranger-{number}.png")


def strangers(summary: Path) -> str:
    with summary.open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    places = [place for place, row in enumerate(rows, 1) if row["image"].startswith("stranger")]
    own, strange = (
        [int(row["unfamiliar"]) for row in rows if row["image"].startswith("stranger") == wanted]
        for wanted in (False, True)
    )
    lowest = ", ".join(sorted(row["familiarity"][:4] for row in rows)[: 2 * STRANGERS])
    called = f"{sum(strange)} called unfamiliar, as are {sum(own)} of its own {len(own)}"
    return f"strangers in rows {places}, {called}; the lowest familiarities are {lowest}"


def classes_from_files(predictor: unidense_pl.Predictor, folder: Path, out: Path) -> str:
    """The error, how well polygons keep the masks, and the probabilities' log loss with and without calibration."""
    encoding = predictor.encoding
    pairs = gather_pairs(folder / "query", None, None)
    labelled = read_support(pairs, "classes", predictor.ignore)
    tally = scorer(encoding, labelled)
    numbers = {name: number for number, name in enumerate(encoding.distinct_names)}
    background = background_of(encoding)
    numbers["background"] = -1 if background is None else background
    overlaps = np.zeros((2, len(encoding.codes)))
    losses = []
    for index, image in enumerate(pairs.images):
        name = image.relative_to(folder / "query/images")
        planes = tifffile.imread(out / "probabilities" / name.with_suffix(".tif"))
        mask = planes.argmax(0)
        tally.add(mask[..., None], labelled.stored(index))
        (drawing,) = read_drawings([out / "polygons" / name.with_suffix(".json")], out).drawings
        ids = drawing.draw().pixels[..., 0]
        drawn = np.select([ids == own for own in drawing.names], [numbers[name] for name in drawing.names.values()])
        for number in range(len(encoding.codes)):
            overlaps[:, number] += [join(drawn == number, mask == number).sum() for join in (np.minimum, np.maximum)]
        truth = tally.expected(labelled.stored(index))[..., 0]
        known = truth < len(planes)
        logits = np.log(planes[:, known].clip(min=1e-30))
        losses.append([log_loss(logits * factor, truth[known]) for factor in (1, 1 / predictor.sharpness)])
    calibrated, raw = np.mean(losses, 0)
    both, either = overlaps[:, overlaps[1] > 0]
    polygons = f"polygons' IoU {(both / either).min():.3f} for the worst class"
    return f"{tally.scores().error:.4g}; {polygons}; log loss {calibrated:.3f}, and {raw:.3f} uncalibrated"


def log_loss(logits: np.ndarray, truth: np.ndarray) -> float:
    return float((np.logaddexp.reduce(logits) - logits[truth.astype(int), np.arange(len(truth))]).mean())


def notices_shuffling(folder: Path) -> bool:
    pairs = gather_pairs(folder / "support", None, None)
    following = [*pairs.labels[1:], pairs.labels[0]]
    sizes = (Image.open(image).size for image in pairs.images)
    resized = zip(following, sizes, strict=True)
    labels = [Image.open(label).resize(size, Image.Resampling.NEAREST) for label, size in resized]
    said: list[str] = []
    unidense_pl.adapt(images=pairs.images, labels=labels, **options_of(folder), size=SHUFFLED_SIZE, report=said.append)
    return any(line.startswith("NOTHING") for line in said)


def measure(folder: Path, others: Sequence[Path], scratch: Path) -> None:
    predictor = unidense_pl.adapt(folder / "support", **options_of(folder))
    classes = predictor.encoding.kind == "classes"
    out = scratch / "out"
    mix_queries(folder, others, scratch / "mixed")
    predict_folder(predictor, scratch / "mixed", out, Extras(probabilities=classes, polygons=classes))
    if classes:
        truth = classes_from_files(predictor, folder, out)
    else:
        truth = f"{predictor.evaluate(folder / 'query', report=None).error:.4g}"
    print(f"== {folder.name}: estimated error {predictor.estimate.error:.4g}, true {truth}")
    limit = predictor.familiarity.usual / predictor.familiarity.limit
    print(f"== {folder.name}: {strangers(out / 'summary.csv')}, and the limit is {limit:.2f}", flush=True)
    print(f"== {folder.name}: shuffled labels {'are' if notices_shuffling(folder) else 'are NOT'} noticed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+")
    sets = parser.parse_args().sets
    if len(sets) < 2:
        parser.error("it takes two sets or more")
    for place, folder in enumerate(sets):
        with tempfile.TemporaryDirectory() as scratch:
            measure(folder, sets[place + 1 :] + sets[:place], Path(scratch))


if __name__ == "__main__":
    main()
