"""Time and peak memory of `adapt` and `predict`, at a usual size and at ten times that or more.

    python benchmarks/scale.py

The images are rendered rooms and the labels their classes.
"""

import tempfile
from pathlib import Path

import numpy as np
from measure import run
from PIL import Image

from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish


def write_rooms(folder: Path, count: int, size: tuple[int, int]) -> Path:
    for number in range(count):
        rng = np.random.default_rng(number)
        view = photograph(furnish(rng), rng, 192)
        for name, pixels, method in (
            (f"images/{number}.jpg", (255 * view.colour).astype(np.uint8), Image.Resampling.BILINEAR),
            (f"labels/{number}.png", view.classes, Image.Resampling.NEAREST),
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize(size, method).save(folder / name)
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for count, size in ((10, (640, 480)), (100, (640, 480)), (10, (6000, 4000))):
            folder = write_rooms(Path(scratch, f"{count}-{size[0]}"), count, size)
            commands = (
                ("adapt", folder, "--out", folder / "task"),
                ("predict", folder / "task", folder / "images", "--out", folder / "out"),
            )
            for command in commands:
                seconds, peak, _ = run("-m", "unidense_pl", *command)
                print(f"{command[0]}, {count} images of {size}: {seconds:.0f} s, {peak / 1024:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
