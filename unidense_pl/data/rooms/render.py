"""`unidense-pl render`: seeded rooms, in the files and layout of Taskonomy's own downloader."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from unidense_pl.data.rooms.labels import view_files
from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.data.taskonomy.files import BUILDINGS, SPLIT_OF, file_name, rendered_png
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes, write_json
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress
from unidense_pl.tasks.taskonomy import TASKONOMY

VIEWS_OF_A_ROOM = 2
RECORD = "rendered.json"


def render(out: Path, views: int, held_out: int, size: int, seed: int) -> int:
    """Write `views` training views, and `held_out` each for validation and test. Returns how many in all."""
    claim(out, {"views": views, "held_out": held_out, "size": size, "seed": seed})

    jobs = [
        *_spread(BUILDINGS["train"], views),
        *_spread(BUILDINGS["val"], held_out),
        *_spread(TASKONOMY.test_buildings, held_out),
    ]
    with threadpool_limits(1):  # the workers fill the cores already
        results = parallel_map(partial(_render_view, out, size, seed), jobs)
        return sum(1 for _ in progress(results, "rendering", len(jobs), unit="view"))


def claim(out: Path, settings: dict[str, int]) -> None:
    """The files have the names of real data's, so writing into any other folder could replace a download."""
    record = out / RECORD
    if out.exists() and any(out.iterdir()) and not (record.is_file() and json.loads(record.read_bytes()) == settings):
        raise UserError(f"{out} holds other files, or rooms with other settings. Choose a new folder for --out.")
    write_json(record, settings)


def _spread(buildings: tuple[str, ...], views: int) -> Iterator[tuple[str, int, int]]:
    for number in range(views):
        room, view = divmod(number, VIEWS_OF_A_ROOM)
        yield buildings[room % len(buildings)], room // len(buildings), view


def _render_view(out: Path, size: int, seed: int, job: tuple[str, int, int]) -> None:
    building, point, view = job
    # The image is written last, so that its presence means that the view is whole.
    if (out / "rgb/taskonomy" / building / file_name(point, view, "rgb")).exists():
        return
    room_seed = [seed, list(SPLIT_OF).index(building), point]
    room = furnish(np.random.default_rng(room_seed))
    files = view_files(photograph(room, np.random.default_rng([*room_seed, view + 1]), size))
    for kind, pixels in reversed(files.items()):
        write_bytes(out / kind / "taskonomy" / building / file_name(point, view, kind), rendered_png(pixels))
