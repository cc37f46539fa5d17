"""The tutorial's images, which are rendered, and its picture. It runs the tutorial's commands in FOLDER.

python scripts/tutorial.py FOLDER docs/counting.jpg
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

import unidense_pl
from unidense_pl.cli.main import main as run

SIDE = 160
DISHES = 30


def dish(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Oval cells that often touch, and their ids."""
    rng = np.random.default_rng(seed)
    places = np.indices((SIDE, SIDE)).transpose(1, 2, 0)
    ids = np.zeros((SIDE, SIDE), np.uint8)
    light = np.zeros((SIDE, SIDE))
    for _ in range(rng.integers(15, 60)):
        turn = rng.uniform(0, np.pi)
        axes = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) / rng.uniform(6, 11, 2)
        radius = np.linalg.norm((places - rng.uniform(0, SIDE, 2)) @ axes, axis=2)
        if (ids[radius < 1] > 0).mean() < 0.12:
            inside = (radius < 1) & (ids == 0)
            ids[inside] = ids.max() + 1
            light[inside] = rng.uniform(0.5, 1) * (1 - 0.5 * radius[inside] ** 3)
    light = gaussian_filter(light * rng.gamma(8, 1 / 8, light.shape), 1) + rng.normal(0.08, 0.02, light.shape)
    return (light.clip(0, 1)[..., None] * (110, 170, 255)).astype(np.uint8), ids


def work_through() -> dict[str, Image.Image]:
    for folder in ("dishes", "truth", "support/images", "support/labels"):
        Path(folder).mkdir(parents=True)
    for seed in range(DISHES):
        for folder, pixels in zip(("dishes", "truth"), dish(seed), strict=True):
            Image.fromarray(pixels).save(f"{folder}/{seed:02}.png")
    Image.fromarray(dish(DISHES)[0]).resize((12, 12)).resize((SIDE, SIDE), Image.BICUBIC).save("dishes/blurred.png")

    chosen = [path for path in unidense_pl.suggest("dishes", 6) if path.stem != "blurred"]
    for path in chosen:
        shutil.copy(path, "support/images")
        shutil.copy(Path("truth", path.name), "support/labels")
    run(["adapt", "support", "--out", "cells.task"])
    run(["predict", "cells.task", "dishes", "--out", "results", "--polygons"])
    new = min(path.name for path in Path("dishes").iterdir() if path not in chosen)
    colours = plt.colormaps["hsv"](np.arange(256) * 0.382 % 1, bytes=True)[:, :3] * (np.arange(256) > 0)[:, None]
    return {
        "A suggested image": Image.open(chosen[0]),
        "Its label": Image.fromarray(colours[np.asarray(Image.open(Path("truth", chosen[0].name)))]),
        "A new image, and its objects": Image.open(Path("results/previews", new)),
        "Out of focus": Image.open("results/previews/blurred.png"),
    }


def main() -> None:
    folder, picture = map(Path, sys.argv[1:])
    folder.mkdir()
    with chdir(folder):
        panels = work_through()
    widths = [panel.width for panel in panels.values()]
    figure, axes = plt.subplots(1, len(panels), figsize=(13, 2.5), layout="constrained", width_ratios=widths)
    for axis, (title, panel) in zip(axes, panels.items(), strict=True):
        axis.imshow(panel)
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
