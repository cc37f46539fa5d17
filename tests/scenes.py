"""A small task with a known answer, as arrays and as a user's folder."""

import csv

import numpy as np
from PIL import Image, ImageDraw


def scene(seed):
    """A red disc and a blue square on noise, and their mask."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (90 + seed, 70))
    x, y = rng.integers(0, 12, 2)
    ImageDraw.Draw(image).ellipse((x, y, x + 36, y + 40), 1)
    ImageDraw.Draw(image).rectangle((50 + y, 20 + x, 75 + y, 50 + x), 2)
    ids = np.asarray(image)
    colours = np.array([[120, 120, 120], [220, 40, 40], [40, 40, 220]])[ids] + rng.integers(-20, 20, (*ids.shape, 3))
    return colours.astype(np.uint8), ids


def write_set(folder, seeds, encode=lambda ids: ids * 50, suffix=".png"):
    for seed in seeds:
        image, ids = scene(seed)
        for part, name, pixels in (("images", f"{seed}.png", image), ("labels", f"{seed}{suffix}", encode(ids))):
            (folder / part / "day 1").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part / "day 1" / name)
    return folder


def cells(seed):
    """Bright discs in pairs that touch, and an id for each."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((72, 96))
    ids = np.zeros(rows.shape, np.uint8)
    image = rng.integers(10, 30, rows.shape).astype(np.uint8)
    for number, place in enumerate(rng.permutation(9)[: 4 + seed % 3].repeat(2), 1):
        distance = np.hypot(rows - 12 - 24 * (place // 3), columns - 10 - 32 * (place % 3) - 12 * (number % 2))
        inside = distance < 6.5
        ids[inside] = number
        image[inside] = 240 - 20 * distance[inside]
    return image, ids


def write_cells(folder, seeds):
    for seed in seeds:
        for part, pixels in zip(("images", "labels"), cells(seed), strict=True):
            (folder / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part / f"{seed}.png")
    return folder


def rows_of(table):
    with table.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))
