"""A lab's own labelled images, in the folders that examples/tasks.yaml names."""

import shutil

import numpy as np
from helpers import ROOT
from PIL import Image

IDS = np.array([0, 8, 10, 11], np.uint8)


def photo(seed, size=(48, 40)):
    """Blocks of four kinds, and the kind of each pixel. No two seeds look alike."""
    rng = np.random.default_rng(seed)
    kinds = np.asarray(Image.fromarray(rng.integers(0, 4, (5, 6), np.uint8)).resize(size, Image.Resampling.NEAREST))
    colours = np.array([[30, 30, 30], [220, 60, 60], [90, 130, 250], [230, 230, 200]])[kinds]
    return (colours + rng.integers(-15, 5, colours.shape)).astype(np.uint8), kinds


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_lab(folder):
    for seed in range(14):
        image, kinds = photo(seed)
        save(folder / f"photos/shot {seed}.v2.png", image)
        save(folder / f"masks/shot {seed}.v2.png", (kinds == 0).astype(np.uint8) * 255)
        save(folder / f"ids/shot {seed}.v2.png", IDS[kinds])
    for split, seeds in (("train", range(20, 24)), ("val", [24, 25]), ("test", [26, 27, 28])):
        for seed in seeds:
            image, kinds = photo(seed, (40 + seed, 64))
            depths = np.array([0, 500 if split == "train" else 400, 1200, 9000 if split == "test" else 4000], np.uint16)
            save(folder / f"indoors/{split}/rgb/{seed}.png", image)
            save(folder / f"indoors/{split}/depth/{seed}.png", depths[kinds])
    shutil.copy(ROOT / "examples/tasks.yaml", folder)
    return folder
