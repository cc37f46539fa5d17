"""`render --named`: rooms of coloured furniture, with labels for every task in real data sets' formats.

A scene has three things: one of some colour and object, one of the same colour, and one of the same object. Six pairs
of colour and object are never in the training split.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from unidense_pl.data.episodes import seeded
from unidense_pl.data.rooms.labels import as_bytes
from unidense_pl.data.rooms.raycast import View, aimed, photograph
from unidense_pl.data.rooms.render import claim
from unidense_pl.data.rooms.scene import Room, build, lamp, material, reach_of, turn, walls
from unidense_pl.data.taskonomy.files import rendered_png
from unidense_pl.files import write_bytes, write_json
from unidense_pl.language.room_labels import COLOURS, OBJECTS, Pair, Thing, outline_of, write_labels
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress

PAIRS = list(product(COLOURS, OBJECTS))
UNSEEN = list(zip(COLOURS, OBJECTS, strict=True))
SEEN = [pair for pair in PAIRS if pair not in UNSEEN]
WALL = 1
FLOOR = 2
FIRST_PAIR = 3
FLOOR_INDEX = 2  # among the solids that `walls` gives
LEAST_SHARE = 0.015  # each thing covers at least this share of the picture
NOISE = 0.08  # the deviation of the noise in the noisy images, as a share of white


def render_named(out: Path, views: int, held_out: int, size: int, seed: int) -> int:
    claim(out, {"views": views, "held_out": held_out, "size": size, "seed": seed, "named": True})
    counts = {"train": views, "val": held_out, "test": held_out}
    write_json(out / "objects.json", _names({pair: pair[1] for pair in PAIRS}) | {WALL: "wall", FLOOR: "floor"})
    for split, count in counts.items():
        pairs = SEEN if split == "train" else PAIRS
        backgrounds = dict.fromkeys((WALL, FLOOR), "background")
        write_json(out / split / "pairs.json", _names({pair: " ".join(pair) for pair in pairs}) | backgrounds)
        with threadpool_limits(1):  # the workers fill the cores already
            scenes = parallel_map(partial(_render_scene, out / split, size, seed), range(count))
            write_labels(out / split, list(progress(scenes, f"rendering {split}", count, unit="view")), seed)
    return sum(counts.values())


def _names(names: dict[Pair, str]) -> dict[int, str]:
    return {_id_of(pair): name for pair, name in names.items()}


def _id_of(pair: Pair) -> int:
    return FIRST_PAIR + PAIRS.index(pair)


def _render_scene(out: Path, size: int, seed: int, number: int) -> list[Thing]:
    """Returns its things from left to right."""
    rng = seeded(seed, out.name, number)
    name = f"{number:012d}.png"
    # Outside the training split, every second scene has a pair that training never shows. They take turns.
    new = out.name != "train" and number % 2 == 0
    first = UNSEEN[(number // 2) % len(UNSEEN)] if new else SEEN[rng.integers(len(SEEN))]
    colour, thing = first
    others = [SEEN[index] for index in rng.permutation(len(SEEN)) if SEEN[index] != first]
    pairs = [
        first,
        next(pair for pair in others if pair[0] == colour),
        next(pair for pair in others if pair[1] == thing),
    ]
    view = _view(rng, pairs, size)
    files = {
        "images": as_bytes(255 * view.colour),
        "noisy": as_bytes(255 * (view.colour + rng.normal(0, NOISE, view.colour.shape))),
        "masks": view.classes,
        "depth": (1000 * view.points[..., 2]).round().astype(np.uint16),  # in millimetres
    }
    if number % 2 == 0:
        alone = SEEN[rng.integers(len(SEEN))]
        files[f"classes/{alone[1]}"] = as_bytes(255 * _view(rng, [alone], size).colour)
    for folder, pixels in files.items():
        write_bytes(out / folder / name, rendered_png(pixels))

    def mean_column(pair: Pair) -> float:
        _, columns = np.nonzero(view.classes == _id_of(pair))
        return float(columns.mean())

    return [Thing(pair, outline_of(view.classes == _id_of(pair))) for pair in sorted(pairs, key=mean_column)]


def _view(rng: np.random.Generator, pairs: list[Pair], size: int) -> View:
    """The things stand in a ring. It is drawn again until each can be seen."""
    ids = [_id_of(pair) for pair in pairs]
    radius = 0.85 if len(pairs) > 1 else 0.3
    while True:
        half = rng.uniform((2.0, 1.3, 3.2), (3.2, 1.6, 3.6))
        start = rng.uniform(0, 2 * np.pi)
        solids = [replace(wall, label=FLOOR if n == FLOOR_INDEX else WALL) for n, wall in enumerate(walls(rng, half))]
        for place, index in enumerate(rng.permutation(len(pairs))):
            colour, thing = pairs[index]
            texture = material(rng)
            shade = COLOURS[colour] * rng.uniform(0.85, 1.05, 3)
            paint = replace(texture, colour=tuple(shade), contrast=0.08)
            # Large things shrink and small ones grow, most of the way to one size.
            bulk = np.linalg.norm(reach_of(thing, np.ones(3)) * (1, 0.5, 1))
            scale = rng.uniform(0.9, 1.1, 3) * (0.7 / bulk) ** 0.8
            angle = start + 2 * np.pi * place / len(pairs)
            position = turn(angle) @ (radius, 0, 0)
            rotation = turn(rng.uniform(-0.8, 0.8))
            parts = build(thing, position, rotation, scale, (paint, paint))
            solids += [replace(part, label=ids[index]) for part in parts]
        eye = rng.uniform((-0.6, 1.3, 2.0), (0.6, 1.9, 2.6))
        light, tint = lamp(rng, half)
        room = Room(half, solids, sights=[], footprints=[], light=light, tint=tint)
        target = rng.normal((0, 0.35, 0), 0.1)
        camera = aimed(eye, target - eye, rng)
        view = photograph(room, rng, size, camera)
        if all((view.classes == number).mean() >= LEAST_SHARE for number in ids):
            return view
