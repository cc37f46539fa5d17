"""A camera's view of a room, by casting one ray for each pixel and one for its shadow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unidense_pl.data.rooms.scene import BLOTCHES, STRIPES, WALL_COUNT, Floats, Room, Solid

GAMMA = 0.8
SENSOR_NOISE = 0.006  # as a share of white


@dataclass(frozen=True)
class View:
    """Maps of [size, size, ...], in the camera's frame: x right, y down, z forward."""

    colour: Floats
    points: Floats
    normals: Floats  # pointing into the surface, so that a wall ahead has z = 1
    classes: NDArray[np.uint8]  # 0 in holes


def unit(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors))
    return vectors / lengths[..., None].clip(min=1e-12)


def photograph(room: Room, rng: np.random.Generator, size: int, camera: tuple[Floats, Floats] | None = None) -> View:
    """`camera` is its place and its axes as rows. By default it is clear of the furniture and aimed at some."""
    eye, axes = camera or _camera(room, rng)
    rays = _rays(size, field_of_view=np.radians(rng.uniform(50, 75)))
    directions = (rays @ axes).astype(np.float32)
    distance, hit = _cast(room.solids, eye, directions)
    points = (eye + distance[:, None] * directions).astype(np.float32)

    normals = np.empty_like(points)
    albedo = np.empty_like(points)
    for index in np.unique(hit):
        where = np.flatnonzero(hit == index)
        normals[where], albedo[where] = _surface(room.solids[index], points[where])
    classes = np.array([solid.label for solid in room.solids], np.uint8)[hit]

    light = _brightness(room, points, normals)
    is_hole = classes[:, None] == 0  # a window, which keeps its own brightness
    colour = albedo * np.where(is_hole, 1, light[:, None] * room.tint)
    colour = colour.clip(0, 1) ** GAMMA
    colour = (colour + rng.normal(0, SENSOR_NOISE, colour.shape)).clip(0, 1)

    def as_map(values: Floats) -> Floats:
        return values.reshape(size, size, 3).astype(np.float32)

    return View(
        colour=as_map(colour),
        points=as_map(distance[:, None] * rays),
        normals=as_map(-normals @ axes.T),
        classes=classes.reshape(size, size),
    )


def _rays(size: int, field_of_view: float) -> Floats:
    """[pixels, 3]: the direction through each pixel's centre, in the camera's frame."""
    centres = (np.arange(size) + 0.5 - size / 2) / (size / 2)  # from -1 to 1
    offsets = centres * np.tan(field_of_view / 2)
    x, y, z = np.broadcast_arrays(offsets, offsets[:, None], 1.0)
    return unit(np.stack([x, y, z], -1).reshape(-1, 3))


def _brightness(room: Room, points: Floats, normals: Floats) -> Floats:
    """The light at each point: some from everywhere, and the lamp's own where no furniture is in its way."""
    from_light = (points - room.light).astype(np.float32)
    reach = np.linalg.norm(from_light, axis=1)
    obstacle, _ = _cast(room.solids[WALL_COUNT:], room.light, unit(from_light))
    lit = obstacle > reach - 0.01  # the margin keeps a surface from shading itself
    facing = -np.einsum("ij,ij->i", normals, unit(from_light))
    ambient = 0.42 + 0.12 * facing + 0.08 * normals[:, 1]
    direct = 0.75 * facing.clip(min=0) * lit / (1 + 0.06 * reach**2)
    return ambient + direct


def _camera(room: Room, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The best of 32 places on the floor: first by being clear of the furniture, then by its distance from a sight."""
    sight = room.sights[rng.integers(len(room.sights))]
    places = rng.uniform(-1, 1, (32, 3)) * (room.half - 0.3) * [1, 0, 1]
    clearance = np.min([np.linalg.norm(places - centre, axis=1) - radius for centre, radius in room.footprints], 0)
    away = np.linalg.norm((places - sight)[:, ::2], axis=1)  # in x and z
    wanted_away = rng.uniform(1.8, 3.2)
    merit = 10 * clearance.clip(max=0.2) - np.abs(away - wanted_away)
    eye = places[np.argmax(merit)]
    eye[1] = rng.uniform(1.1, 1.7)

    wobble = rng.normal(0, (0.15, 0.08, 0.15))
    lift = [0, 0.08, 0]
    return aimed(eye, unit(sight - eye) + wobble + lift, rng)


def aimed(eye: Floats, direction: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    forward = unit(direction)
    roughly_up = rng.normal((0, 1, 0), 0.02)
    right = unit(np.cross(forward, roughly_up))
    down = np.cross(forward, right)
    return eye, np.stack([right, down, forward])


def _cast(solids: list[Solid], origin: Floats, directions: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """For rays from one origin: the distance to the nearest solid, and its number."""
    nearest = np.full(len(directions), np.inf, np.float32)
    hit = np.zeros(len(directions), np.intp)
    columns = np.ascontiguousarray(directions.T)
    for index, solid in enumerate(solids):
        towards = (solid.centre - origin).astype(np.float32)
        # Only rays that meet the sphere around the solid can hit it. From inside that sphere, any can.
        gap = towards @ towards - solid.half @ solid.half
        rays = np.flatnonzero(towards @ columns > np.sqrt(gap)) if gap > 0 else np.arange(len(directions))
        # In the frame where the solid is the unit cube or sphere.
        frame = (solid.rotation / solid.half).T.astype(np.float32)
        start = (frame @ -towards)[:, None]
        step = frame @ columns[:, rays]
        with np.errstate(divide="ignore", invalid="ignore"):
            distance = _to_sphere(start, step) if solid.round else _to_cube(start, step)
        closer = (distance > 0) & (distance < nearest[rays])
        nearest[rays[closer]] = distance[closer]
        hit[rays[closer]] = index
    return nearest, hit


def _to_sphere(start: Floats, step: Floats) -> Floats:
    """The least t at which start + t * step is on the unit sphere, by the quadratic formula. NaN for a miss."""
    a = (step * step).sum(0)
    half_b = (step * start).sum(0)
    c = (start * start).sum() - 1
    return (-half_b - np.sqrt(half_b**2 - a * c)) / a


def _to_cube(start: Floats, step: Floats) -> Floats:
    """The least t at which start + t * step is between all three pairs of the unit cube's faces. NaN for a miss."""
    centre = -start / step
    spread = np.abs(1 / step)
    enters = (centre - spread).max(0)
    leaves = (centre + spread).min(0)
    enters[enters > leaves] = np.nan
    return enters


def _surface(solid: Solid, points: Floats) -> tuple[Floats, Floats]:
    """Outward normals and colours at points on a solid."""
    local = ((points - solid.centre) @ solid.rotation).astype(np.float32)
    if solid.round:
        normals = unit(local / solid.half**2)
    else:
        face_axis = (np.abs(local) - solid.half).argmax(1)
        normals = np.eye(3)[face_axis] * np.sign(local)

    material = solid.material
    x, y, z = (local * material.frequency + 0.7).T
    if material.pattern == BLOTCHES:
        pattern = np.sin(x + 2 * np.sin(0.7 * y + z)) * np.sin(0.8 * z + 2 * np.sin(0.6 * x - y))
    elif material.pattern == STRIPES:
        pattern = np.tanh(4 * np.sin(x + z))
    else:
        pattern = np.tanh(20 * np.sin(x / 2) * np.sin(y / 2) * np.sin(z / 2))
    shade = 1 - material.contrast * (1 + pattern)
    return normals @ solid.rotation.T, np.outer(shade, material.colour)
