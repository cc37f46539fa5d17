"""A camera's view of a room, by casting one ray for each pixel and one for its shadow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unidense_pl.data.rooms.scene import Floats, Room, Solid


@dataclass(frozen=True)
class View:
    """Maps of [size, size, ...], in the camera's frame: x right, y down, z forward."""

    colour: Floats
    points: Floats
    normals: Floats  # pointing into the surface, so that a wall ahead has z = 1
    classes: NDArray[np.uint8]  # 0 in holes


def unit(vectors: Floats) -> Floats:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None].clip(min=1e-12)


def photograph(room: Room, rng: np.random.Generator, size: int, camera: tuple[Floats, Floats] | None = None) -> View:
    """`camera` is its place and its axes as rows. By default it is clear of the furniture and aimed at some."""
    eye, axes = camera or _camera(room, rng)
    offsets = (np.arange(size) + 0.5 - size / 2) / (size / 2) * np.tan(np.radians(rng.uniform(50, 75)) / 2)
    rays = unit(np.stack(np.broadcast_arrays(offsets, offsets[:, None], 1.0), -1).reshape(-1, 3))
    directions = (rays @ axes).astype(np.float32)
    distance, hit = _cast(room.solids, eye, directions)
    points = (eye + distance[:, None] * directions).astype(np.float32)

    normals = np.empty_like(points)
    albedo = np.empty_like(points)
    for index in np.unique(hit):
        where = np.flatnonzero(hit == index)
        normals[where], albedo[where] = _surface(room.solids[index], points[where])
    classes = np.array([solid.label for solid in room.solids], np.uint8)[hit]

    from_light = (points - room.light).astype(np.float32)
    reach = np.linalg.norm(from_light, axis=1)
    lit = _cast(room.solids[6:], room.light, unit(from_light))[0] > reach - 0.01
    facing = -np.einsum("ij,ij->i", normals, unit(from_light))
    light = 0.42 + 0.12 * facing + 0.08 * normals[:, 1] + 0.75 * facing.clip(min=0) * lit / (1 + 0.06 * reach**2)
    colour = albedo * np.where(classes[:, None] == 0, 1, light[:, None] * room.tint)
    colour = (colour.clip(0, 1) ** 0.8 + rng.normal(0, 0.006, colour.shape)).clip(0, 1)

    maps = colour, distance[:, None] * rays, -normals @ axes.T
    colour, points, normals = (values.reshape(size, size, 3).astype(np.float32) for values in maps)
    return View(colour, points, normals, classes.reshape(size, size))


def _camera(room: Room, rng: np.random.Generator) -> tuple[Floats, Floats]:
    sight = room.sights[rng.integers(len(room.sights))]
    places = rng.uniform(-1, 1, (32, 3)) * (room.half - 0.3) * [1, 0, 1]
    clearance = np.min([np.linalg.norm(places - centre, axis=1) - radius for centre, radius in room.footprints], 0)
    away = np.linalg.norm((places - sight)[:, ::2], axis=1)
    eye = places[np.argmax(10 * clearance.clip(max=0.2) - np.abs(away - rng.uniform(1.8, 3.2)))]
    eye[1] = rng.uniform(1.1, 1.7)
    return aimed(eye, unit(sight - eye) + rng.normal(0, (0.15, 0.08, 0.15)) + [0, 0.08, 0], rng)


def aimed(eye: Floats, direction: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    forward = unit(direction)
    right = unit(np.cross(forward, rng.normal((0, 1, 0), 0.02)))
    return eye, np.stack([right, np.cross(forward, right), forward])


def _cast(solids: list[Solid], origin: Floats, directions: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """For rays from one origin: the distance to the nearest solid, and its number."""
    nearest = np.full(len(directions), np.inf, np.float32)
    hit = np.zeros(len(directions), np.intp)
    columns = np.ascontiguousarray(directions.T)
    for index, solid in enumerate(solids):
        towards = (solid.centre - origin).astype(np.float32)
        gap = towards @ towards - solid.half @ solid.half
        rays = np.flatnonzero(towards @ columns > np.sqrt(gap)) if gap > 0 else np.arange(len(directions))
        # In the frame where the solid is the unit cube or sphere.
        frame = (solid.rotation / solid.half).T.astype(np.float32)
        start = (frame @ -towards)[:, None]
        step = frame @ columns[:, rays]
        with np.errstate(divide="ignore", invalid="ignore"):
            if solid.round:
                square = (step * step).sum(0)
                half_b = (step * start).sum(0)
                distance = (-half_b - np.sqrt(half_b**2 - square * ((start * start).sum() - 1))) / square
            else:
                centre = -start / step
                spread = np.abs(1 / step)
                distance = (centre - spread).max(0)
                distance[distance > (centre + spread).min(0)] = np.nan
        closer = (distance > 0) & (distance < nearest[rays])
        nearest[rays[closer]] = distance[closer]
        hit[rays[closer]] = index
    return nearest, hit


def _surface(solid: Solid, points: Floats) -> tuple[Floats, Floats]:
    """Outward normals and colours at points on a solid."""
    local = ((points - solid.centre) @ solid.rotation).astype(np.float32)
    if solid.round:
        normals = unit(local / solid.half**2)
    else:
        normals = np.eye(3)[(np.abs(local) - solid.half).argmax(1)] * np.sign(local)

    material = solid.material
    x, y, z = (local * material.frequency + 0.7).T
    if material.pattern == 0:
        pattern = np.sin(x + 2 * np.sin(0.7 * y + z)) * np.sin(0.8 * z + 2 * np.sin(0.6 * x - y))
    elif material.pattern == 1:
        pattern = np.tanh(4 * np.sin(x + z))
    else:
        pattern = np.tanh(20 * np.sin(x / 2) * np.sin(y / 2) * np.sin(z / 2))
    return normals @ solid.rotation.T, np.outer(1 - material.contrast * (1 + pattern), material.colour)
