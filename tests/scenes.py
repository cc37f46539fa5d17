"""A small task with a known answer, as arrays and as a user's folder."""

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
