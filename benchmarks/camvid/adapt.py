"""`adapt` with and without a checkpoint, on the classes that its fold held out.

    python benchmarks/camvid/adapt.py runs/camvid/fold1/meta/final.ckpt [--split test] [--draws 3]

One task holds those classes and a background. The error is 1 minus their mean IoU, on images at their own size.
"""

import argparse
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

import unidense_pl
from unidense_pl.checkpoints import read_header

TASKS = Path(__file__).with_name("tasks.yaml")
SHOTS = 10
QUERIES = 16
UNLABELLED = 255


def examples(split: str, rows: np.ndarray | None, classes: list[int]) -> tuple[list[Path], list[np.ndarray]]:
    """Images, and masks that number `classes` from 1. Without `rows`, evenly spread queries."""
    described = yaml.safe_load(TASKS.read_text())
    images, labels = (TASKS.parent / described[key].format(split=split) for key in ("images", "labels"))
    paths = sorted(images.glob("*.png"))
    places = np.linspace(0, 1, QUERIES, endpoint=False) if rows is None else rows
    paths = [paths[int(place * len(paths))] for place in places]
    numbers = np.zeros(256, np.uint8)
    numbers[classes] = range(1, len(classes) + 1)
    numbers[described["ignore"]] = UNLABELLED
    return paths, [numbers[np.asarray(Image.open(labels / path.name))] for path in paths]


def error(checkpoint: Path | None, classes: list[int], split: str, draw: int) -> float:
    stretches = (np.arange(SHOTS) + np.random.default_rng(draw).random(SHOTS)) / SHOTS  # one image from each tenth
    images, labels = examples("train", stretches, classes)
    predictor = unidense_pl.adapt(
        images=images, labels=labels, kind="classes", ignore=[UNLABELLED], checkpoint=checkpoint, report=None
    )
    queries, truths = examples(split, None, classes)
    truth = np.stack(truths)
    predicted = np.where(truth == UNLABELLED, UNLABELLED, np.stack([predictor.predict(path) for path in queries]))
    pairs = [(predicted == number, truth == number) for number in range(1, len(classes) + 1)]
    return 1 - float(np.mean([(found & wanted).sum() / (found | wanted).sum() for found, wanted in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--draws", type=int, default=1)
    arguments = parser.parse_args()
    described = yaml.safe_load(TASKS.read_text())
    held_out = described["folds"][read_header(arguments.checkpoint)["fold"] - 1]
    classes = [described["tasks"][name]["classes"][0] for name in held_out]
    for draw in range(arguments.draws):
        plain, built_on = (error(base, classes, arguments.split, draw) for base in (None, arguments.checkpoint))
        print(
            f"{', '.join(held_out)}, draw {draw}: {built_on:.4f} with the checkpoint, {plain:.4f} without", flush=True
        )


if __name__ == "__main__":
    main()
