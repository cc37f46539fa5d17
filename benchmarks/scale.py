"""Time and peak memory of `adapt`, `predict` and `evaluate`, as commands and from Python, from tiny to huge inputs.

    python benchmarks/scale.py [CASE...]

The images are rendered rooms, and the labels bands of their depth, so that they have any number of classes.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import run
from PIL import Image

from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish

CASES = {  # images, their size, classes, and whether to do more than adapt
    "one": (1, (64, 64), 3, True),
    "thousand": (1000, (64, 64), 3, True),
    "huge": (1, (6000, 4000), 3, True),
    "ten": (10, (640, 480), 3, False),
    "classes": (10, (640, 480), 60, False),
    "hundred": (100, (640, 480), 3, False),
    "ten-huge": (10, (6000, 4000), 3, False),
}
ROOMS = 100  # more images than this repeat
PYTHON = """
import pathlib, sys, time
from unidense_pl import adapt
folder, times = pathlib.Path(sys.argv[1]), [time.perf_counter()]
predictor = adapt(folder, kind="classes", report=None)
times.append(time.perf_counter())
for path in (folder / "images").iterdir():
    predictor.predict(path)
times.append(time.perf_counter())
predictor.evaluate(folder, report=None)
times.append(time.perf_counter())
print(", ".join(f"{end - start:.1f}" for start, end in zip(times, times[1:])))
"""


def write_rooms(folder: Path, count: int, size: tuple[int, int], classes: int) -> None:
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for number in range(count):
        names = f"images/{number}.jpg", f"labels/{number}.png"
        if number >= ROOMS:
            for name in names:
                shutil.copy(folder / name.replace(str(number), str(number % ROOMS)), folder / name)
            continue
        rng = np.random.default_rng(number)
        view = photograph(furnish(rng), rng, min(192, size[0]))
        Image.fromarray((255 * view.colour).astype(np.uint8)).resize(size).save(folder / names[0])
        depth = np.asarray(Image.fromarray(view.points[..., 2].astype(np.float32)).resize(size))
        bands = np.digitize(depth, np.quantile(depth[::7, ::7], np.arange(1, classes) / classes))
        Image.fromarray(bands.astype(np.uint8)).save(folder / names[1])


def main() -> None:
    for case in sys.argv[1:] or CASES:
        count, size, classes, everything = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            title = f"{count} of {size[0]} x {size[1]}, {classes} classes"
            write_rooms(folder, count, size, classes)
            commands = [
                ("adapt", folder, "--out", folder / "task", "--kind", "classes"),
                ("predict", folder / "task", folder / "images", "--out", folder / "out"),
                ("evaluate", folder / "task", folder),
            ]
            for command in commands if everything else commands[:1]:
                seconds, peak, _ = run("-m", "unidense_pl", *command)
                print(f"{title}: {command[0]} {seconds:.1f} s, {peak / 1024:.1f} GiB", flush=True)
            if everything:
                print(f"{title}: the three from Python {run('-c', PYTHON, folder)[2].strip()} s", flush=True)


if __name__ == "__main__":
    main()
