"""`suggest` against ten random images, by the error of the task that each ten teach.

    python benchmarks/suggest.py POOL QUERIES [--ignore 11] [--size 336] [--draws 5]

Both folders hold `images/` and `labels/`. Each draw chooses from another two thirds of the pool, or a hundred of it.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import unidense_pl
from unidense_pl.labels.pairs import gather_pairs

SHOTS = 10
MOST_OFFERED = 100


def suggested(images: list[Path]) -> list[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        for number, image in enumerate(images):
            Path(scratch, f"{number}{image.suffix}").symlink_to(image.absolute())
        return [images[int(link.stem)] for link in unidense_pl.suggest(scratch, SHOTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("queries", type=Path)
    parser.add_argument("--ignore")
    parser.add_argument("--size", type=int)
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    pairs = gather_pairs(arguments.pool, None, None)
    label_of = dict(zip(pairs.images, pairs.labels, strict=True))

    def error(images: list[Path]) -> float:
        options = {"kind": "classes", "ignore": arguments.ignore, "size": arguments.size, "tile": 0, "report": None}
        predictor = unidense_pl.adapt(images=images, labels=[label_of[image] for image in images], **options)
        return predictor.evaluate(arguments.queries, scale="fit", report=None).error

    ratios = []
    for draw in range(arguments.draws):
        order = np.random.default_rng(draw).permutation(len(label_of))
        offered = [pairs.images[row] for row in order[: min(MOST_OFFERED, 2 * len(order) // 3)]]
        ours, random = error(suggested(offered)), error(offered[:SHOTS])
        ratios.append(ours / random)
        print(f"draw {draw}: suggested {ours:.4f}, random {random:.4f}", flush=True)
    print(f"Error over that of random images: geometric mean {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
