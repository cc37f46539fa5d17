"""A random furnished room, built from boxes and ellipsoids. Metres; y is up; the floor's centre is the origin."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Triple = tuple[float, float, float]

BACKGROUND = 1
BOX = False
BALL = True
BLOTCHES, STRIPES, CHECKS = range(3)
WALL_COUNT = 6  # with the floor and the ceiling


def _legs(x: float, z: float, height: float) -> list[tuple[bool, Triple, Triple, int]]:
    return [(BOX, (a * x, height / 2, b * z), (0.03, height / 2, 0.03), 1) for a in (-1, 1) for b in (-1, 1)]


# Name: (value in Taskonomy's class files, parts). A part is (round, centre, half sizes, which of two materials).
# Things stand at y = 0 and face +z.
THINGS: dict[str, tuple[int, list[tuple[bool, Triple, Triple, int]]]] = {
    "chair": (3, [(BOX, (0, .45, 0), (.24, .04, .24), 0), (BOX, (0, .75, -.21), (.24, .27, .03), 0),
                  *_legs(.2, .2, .42)]),
    "couch": (4, [(BOX, (0, .2, 0), (.9, .2, .42), 0), (BOX, (0, .62, -.3), (.9, .24, .12), 0),
                  *((BOX, (x, .33, 0), (.1, .33, .44), 0) for x in (-.9, .9)),
                  *((BALL, (x, .58, -.12), (.3, .2, .13), 0) for x in (-.4, .4))]),
    "plant": (5, [(BOX, (0, .16, 0), (.14, .16, .14), 1), (BALL, (0, .62, 0), (.26, .34, .26), 0),
                  (BALL, (.14, .98, .05), (.17, .2, .17), 0), (BALL, (-.16, .86, -.04), (.15, .2, .15), 0)]),
    "bed": (6, [(BOX, (0, .14, 0), (.75, .14, 1), 1), (BOX, (0, .4, 0), (.72, .12, .97), 0),
                (BOX, (0, .52, -1), (.78, .52, .04), 1),
                *((BALL, (x, .57, -.72), (.3, .09, .2), 0) for x in (-.35, .35))]),
    "table": (7, [(BOX, (0, .73, 0), (.7, .03, .42), 0), *_legs(.62, .35, .7)]),
    "refrigerator": (14, [(BOX, (0, .55, 0), (.36, .55, .34), 0), (BOX, (0, 1.44, 0), (.36, .32, .34), 0),
                          (BOX, (.28, .85, .37), (.015, .2, .02), 1)]),
    "oven": (11, [(BOX, (0, .44, 0), (.32, .44, .3), 0), (BOX, (0, .4, .3), (.25, .2, .015), 1),
                  *((BALL, (x, .78, .3), (.035, .035, .03), 1) for x in (-.18, 0, .18))]),
    "sink": (13, [(BOX, (0, .36, -.05), (.08, .36, .08), 0), (BALL, (0, .8, 0), (.34, .13, .26), 0),
                  (BOX, (0, 1, -.18), (.02, .1, .06), 1)]),
    "cabinet": (BACKGROUND, [(BOX, (0, .38, 0), (.55, .38, .26), 0)]),
    "shelf": (BACKGROUND, [(BOX, (0, .95, 0), (.45, .95, .2), 0)]),
    "tv": (9, [(BOX, (0, .36, 0), (.48, .28, .025), 0), (BOX, (0, .04, 0), (.14, .04, .1), 1)]),
    "microwave": (10, [(BOX, (0, .16, 0), (.28, .16, .19), 0), (BOX, (-.05, .16, .19), (.19, .11, .01), 1)]),
    "vase": (17, [(BALL, (0, .16, 0), (.13, .16, .13), 0), (BALL, (0, .34, 0), (.055, .13, .055), 0)]),
    "clock": (16, [(BALL, (0, 0, 0), (.22, .22, .04), 0), (BOX, (0, .07, .04), (.012, .08, .008), 1)]),
    "picture": (BACKGROUND, [(BOX, (0, 0, 0), (.4, .3, .02), 1), (BOX, (0, 0, .01), (.35, .25, .02), 0)]),
    "window": (0, [(BOX, (0, 0, 0), (.45, .4, .01), 0)]),  # the scanner sees no surface there: a hole
}  # fmt: skip
# How often each is drawn, relative to the others.
FLOOR_THINGS = {"chair": 4, "couch": 2.5, "bed": 2.5, "table": 2, "cabinet": 3, "plant": 1.5, "shelf": 1,
                "refrigerator": 1.5, "oven": 1.5, "sink": 1.5}  # fmt: skip
HUES = {"plant": (0.33, 0.7, 0.45), "tv": (0.6, 0.2, 0.1), "window": (0.58, 0.15, 1.0)}  # as hue, saturation, value
WHITE_GOODS = {"refrigerator", "oven", "sink", "microwave", "clock"}


@dataclass(frozen=True)
class Material:
    colour: Triple
    pattern: int  # BLOTCHES, STRIPES or CHECKS
    frequency: float
    contrast: float


@dataclass(frozen=True)
class Solid:
    round: bool
    centre: Floats
    half: Floats
    rotation: Floats  # columns are its own axes
    label: int
    material: Material


@dataclass(frozen=True)
class Room:
    half: Floats  # of the floor's sides in x and z, and of the height
    solids: list[Solid]  # the six walls come first
    sights: list[Floats]  # the centres of things worth a look
    footprints: list[tuple[Floats, float]]
    light: Floats
    tint: Floats


def turn(angle: float) -> Floats:
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]])


def material(rng: np.random.Generator, name: str = "") -> Material:
    hue, saturation, value = rng.uniform((0, 0.15, 0.3), (1, 0.8, 0.95))
    if name in HUES:
        hue, saturation, value = np.clip(HUES[name] + rng.normal(0, 0.04, 3), 0, 1)
    elif name in WHITE_GOODS or name == "wall":
        saturation = saturation * 0.35
        value = 0.6 + value * 0.4
    is_plain = name in {*WHITE_GOODS, "wall", "window"}
    contrast = rng.uniform(0.03, 0.12 if is_plain else 0.3)
    pattern = int(rng.integers(3))
    frequency = rng.uniform(6, 28)
    return Material(colorsys.hsv_to_rgb(hue, saturation, value), pattern, frequency, contrast)


def build(name: str, position: Floats, rotation: Floats, scale: Floats, materials: Sequence[Material]) -> list[Solid]:
    label, parts = THINGS[name]
    return [
        Solid(is_round, position + rotation @ (scale * centre), scale * size, rotation, label, materials[which])
        for is_round, centre, size, which in parts
    ]


def reach_of(name: str, scale: Floats) -> Floats:
    """How far a thing extends from where it stands, along each of its axes."""
    _, parts = THINGS[name]
    return scale * np.max([np.abs(centre) + size for _, centre, size, _ in parts], 0)


def walls(rng: np.random.Generator, half: Floats) -> list[Solid]:
    """Left and right, the floor and the ceiling, back and front."""
    middle = np.array([0, half[1], 0])
    paint = material(rng, "wall")
    floor = material(rng)
    ceiling = material(rng, "wall")
    surfaces = (paint, paint), (floor, ceiling), (paint, paint)  # at the low and the high end of each axis
    solids = []
    for axis, ends in zip(np.eye(3), surfaces, strict=True):
        slab = np.where(axis, 1, half + 1)  # 2 metres thick, and wider than the room, so that no corner has a gap
        for side, surface in zip((-1, 1), ends, strict=True):
            centre = middle + side * (half + 1) * axis
            solids.append(Solid(BOX, centre, slab, np.eye(3), BACKGROUND, surface))
    return solids


def lamp(rng: np.random.Generator, half: Floats) -> tuple[Floats, Floats]:
    """Its place and its tint."""
    middle = half * (0, 1, 0)
    place = middle + half * rng.uniform((-0.6, 0.6, -0.6), (0.6, 0.9, 0.6))
    colour = rng.uniform(0.85, 1.1, 3)
    strength = rng.uniform(0.8, 1.2)
    return place, colour * strength


def furnish(rng: np.random.Generator) -> Room:
    half = rng.uniform((2.0, 1.2, 2.0), (3.6, 1.6, 3.6))
    solids = walls(rng, half)
    sights: list[Floats] = []
    footprints: list[tuple[Floats, float]] = []

    def place(name: str, position: Floats, rotation: Floats, scale: Floats) -> None:
        parts = build(name, position, rotation, scale, (material(rng, name), material(rng)))
        solids.extend(parts)
        if parts[0].label > BACKGROUND:
            sights.append(parts[0].centre)

    def along_wall(extent: Floats) -> tuple[Floats, Floats]:
        """The position and rotation of a thing that has its back to one of the four walls."""
        rotation = turn(rng.integers(4) * np.pi / 2)
        free = np.abs(rotation.T @ half) - extent  # how far it can go from the centre, along its own axes
        sideways = rng.uniform(-1, 1) * free[0]
        return rotation @ [sideways, 0, -free[2]], rotation

    weights = np.array(list(FLOOR_THINGS.values()))
    attempts = rng.integers(10, 18)
    for name in rng.choice(list(FLOOR_THINGS), attempts, p=weights / weights.sum()):
        scale = rng.uniform(0.85, 1.2, 3)
        extent = reach_of(name, scale)
        position, rotation = along_wall(extent)
        if name in ("chair", "table", "plant"):  # these stand away from the walls
            position = position * rng.uniform(0.2, 0.9)
            rotation = turn(rng.uniform(0, 2 * np.pi))
        radius = float(np.hypot(extent[0], extent[2]))
        collides = any(np.linalg.norm(position - other) < 0.85 * (radius + reach) for other, reach in footprints)
        if collides:
            continue
        footprints.append((position, radius))
        place(name, position, rotation, scale)
        if name in ("table", "cabinet"):
            ornament = "vase" if name == "table" else rng.choice(["tv", "microwave", "vase"], p=[0.45, 0.4, 0.15])
            on_top = position + np.array([0, extent[1], 0])
            place(ornament, on_top, rotation, rng.uniform(0.9, 1.2, 3))

    for name in rng.choice(["clock", "picture", "window"], rng.integers(2, 6)):
        position, rotation = along_wall(np.array([0.6, 0, 0.01]))
        height = rng.uniform(1.4, 1.9)
        place(name, position + np.array([0, height, 0]), rotation, rng.uniform(0.8, 1.3, 3))

    middle = half * (0, 1, 0)
    light, tint = lamp(rng, half)
    return Room(half, solids, sights or [middle], footprints, light, tint)
