"""Speed, disk and memory of `prepare` and of the loader, at one size of data and at ten times that.

    python benchmarks/shards.py [--views 128]

The views are rendered at Taskonomy's 512 pixels, then roughened with noise until their files are about as large as
real ones. A few are made, and linked under many names.
"""

import argparse
import io
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from measure import run
from PIL import Image

from unidense_pl.data.rooms.labels import view_files
from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.data.taskonomy.files import BUILDINGS, KINDS, file_name

DISTINCT_VIEWS = 8
BATCH = 16
TRAINING_VIEWS = 275_000
NOISE = {"rgb": 1, "normal": 2, "principal_curvature": 3, "reshading": 2, "keypoints3d": 60, "edge_occlusion": 3}


def make_originals(folder: Path) -> None:
    for number in range(DISTINCT_VIEWS):
        rng = np.random.default_rng(number)
        for kind, pixels in view_files(photograph(furnish(rng), rng, 512)).items():
            noise = rng.normal(0, NOISE.get(kind, 0), (512, 512, 1) if kind == "reshading" else pixels.shape)
            rough = (pixels + noise).round().clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)
            Image.fromarray(rough).save(folder / f"{number}-{kind}.png")


def link_download(originals: Path, raw: Path, views: int) -> None:
    for point in range(views):
        for kind in KINDS:
            path = raw / kind / "taskonomy" / BUILDINGS["train"][point % 25] / file_name(point, 0, kind)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(originals / f"{point % DISTINCT_VIEWS}-{kind}.png")


def plain_pillow(originals: Path) -> tuple[float, float]:
    """Seconds and megabytes a view for the obvious script: open, resize, save."""
    start = time.perf_counter()
    size = 0
    for path in list(originals.glob("*.png")) * 4:
        method = Image.Resampling.NEAREST if "segment" in path.name else Image.Resampling.BILINEAR
        Image.open(path).resize((256, 256), method).save(stream := io.BytesIO(), "PNG")
        size += stream.tell()
    return (time.perf_counter() - start) / (4 * DISTINCT_VIEWS), size / 1e6 / (4 * DISTINCT_VIEWS)


def time_loader(shards: str) -> None:
    """One epoch on one core, as a worker reads it, and then the labels, which training makes on the device."""
    import torch

    from unidense_pl.data.loader import StreamLoader
    from unidense_pl.data.shards import Shards, Split
    from unidense_pl.data.stream import Stream, image_sets
    from unidense_pl.tasks.taskonomy import TASKONOMY

    torch.set_num_threads(1)
    train = Split(Shards(shards), "train")
    stream = Stream(train, image_sets(TASKONOMY.tasks), BATCH, size=256, seed=0)
    steps = len(train.index) // BATCH
    start = time.perf_counter()
    labelling = 0.0
    for (views,) in islice(StreamLoader(stream, lambda: 0, range(BATCH), workers=0), steps):
        before = time.perf_counter()
        for task in TASKONOMY.tasks:
            views.labels(task)
        labelling += time.perf_counter() - before
    total = time.perf_counter() - start
    count = BATCH * steps
    print(f"{count / (total - labelling):.0f} views/s ({count / total:.0f} with all labels made on that core too)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--views", type=int, default=128)
    parser.add_argument("--loader", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.loader:
        return time_loader(arguments.loader)

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        make_originals(root)
        seconds, megabytes = plain_pillow(root)
        print(f"plain Pillow: {1 / seconds:.1f} views/s a core, {megabytes:.2f} MB a view")
        for views in (arguments.views, 10 * arguments.views):
            raw = root / f"raw{views}"
            shards = root / f"shards{views}"
            link_download(root, raw, views)
            wall, peak, _ = run("-m", "unidense_pl", "prepare", raw, "--out", shards, "--workers", 1)
            size = sum(path.stat().st_size for path in shards.glob("*.tar")) / views
            print(
                f"prepare, {views} views: {views / wall:.1f} views/s a core with start-up "
                f"({views / wall * seconds:.2f}x plain), {size / 1e6:.2f} MB a view, peak {peak:.0f} MiB; "
                f"{TRAINING_VIEWS} views: {TRAINING_VIEWS * wall / views / 3600:.1f} core-hours, "
                f"{TRAINING_VIEWS * size / 1e9:.0f} GB"
            )
            _, peak, output = run(__file__, "--loader", shards)
            print(f"loader, {views} views: {output.strip()}, peak {peak:.0f} MiB", flush=True)
    return None


if __name__ == "__main__":
    main()
