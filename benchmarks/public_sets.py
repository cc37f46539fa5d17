"""Fetches four public sets with git, and lays each out as ten support images and up to sixteen queries.

    python benchmarks/public_sets.py [--out data/fewshot]

They are for research only, and their makers ask to be cited. Each `task.json` says who those are.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.io import loadmat

SHOTS = 10
QUERIES = 16

Pairs = Iterator[tuple[Path, np.ndarray]]  # an image's file and its classes


def weeds(root: Path) -> Pairs:
    """Soil, weeds and carrots, from above."""
    for image in sorted(root.glob("images/*.png")):
        colours = np.array(Image.open(root / "annotations" / image.name.replace("image", "annotation")).convert("RGB"))
        yield image, np.select([colours[..., 0] > 127, colours[..., 1] > 127], [1, 2])


def cracks(root: Path) -> Pairs:
    for truth in sorted(root.glob("groundTruth/*.mat")):
        yield root / "image" / f"{truth.stem}.jpg", loadmat(truth)["groundTruth"]["Segmentation"][0, 0] > 1


def vessels(root: Path) -> Pairs:
    """In photographs of the retina. This copy has further images, under other numbers."""
    for truth in sorted(root.glob("DRIVE/training/1st_manual/[23]?_manual1.gif")):
        image = root / "DRIVE/training/images" / f"{truth.name[:2]}_training.tif"
        yield image, np.array(Image.open(truth).convert("L")) > 127


def clothes(root: Path) -> Pairs:
    """The background, skin, hair and whatever is worn."""
    names = [name[0] for name in loadmat(root / "label_list.mat")["label_list"][0]]
    classes = np.array([{"null": 0, "skin": 1, "hair": 2}.get(name, 3) for name in names])
    for truth in sorted(root.glob("annotations/pixel-level/*.mat"))[:100]:
        yield root / "photos" / f"{truth.stem}.jpg", classes[loadmat(truth)["groundtruth"]]


class Source(NamedTuple):
    pairs: Callable[[Path], Pairs]
    classes: int
    credit: str
    repository: str
    commit: str


SOURCES = [
    Source(weeds, 3, "CWFID: Haug and Ostermann", "cwfid/dataset", "36290d0912a032f0bd1a5678ed55457ddafde217"),
    Source(
        cracks,
        2,
        "CrackForest: Shi, Cui, Qi, Meng and Chen",
        "cuilimeng/CrackForest-dataset",
        "ed57c2d96754e6c7d105805cd29aeeb3a799f267",
    ),
    Source(vessels, 2, "DRIVE: Staal and others", "mipple1986/data", "feecdc29866462fd392e1c5e1d4f9bc67ebadc30"),
    Source(
        clothes,
        4,
        "Clothing Co-Parsing: Yang, Luo and Lin",
        "bearpaw/clothing-co-parsing",
        "fe34fb77721a9973fbae92c05f7f12b664d10110",
    ),
]


def check_out(source: Source, folder: Path) -> None:
    address = f"https://github.com/{source.repository}"
    for words in (["init"], ["fetch", "--depth=1", address, source.commit], ["checkout", "FETCH_HEAD"]):
        subprocess.run(["git", words[0], "--quiet", *words[1:]], cwd=folder, check=True)


def lay_out(source: Source, root: Path, out: Path) -> None:
    pairs = list(source.pairs(root))
    for place, row in enumerate(np.random.default_rng(0).permutation(len(pairs))[: SHOTS + QUERIES]):
        image, label = pairs[row]
        part = out / ("support" if place < SHOTS else "query")
        for folder in ("images", "labels"):
            (part / folder).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, part / "images" / image.name)
        Image.fromarray(label.astype(np.uint8)).save(part / "labels" / f"{image.stem}.png")
    facts = {"kind": "classes", "classes": list(range(source.classes)), "ignore": [], "credit": source.credit}
    (out / "task.json").write_text(json.dumps(facts) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("data/fewshot"))
    out = parser.parse_args().out
    for source in SOURCES:
        folder = out / source.pairs.__name__
        if not (folder / "task.json").exists():
            with tempfile.TemporaryDirectory() as root:
                check_out(source, Path(root))
                lay_out(source, Path(root), folder)
        print(f"{folder}: {source.credit}")


if __name__ == "__main__":
    main()
