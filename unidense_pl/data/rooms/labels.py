"""A rendered view as the ten files that Taskonomy has for each view.

Depths, normals and classes are exact. The others are simple operators on the same geometry, in the same encodings and
at similar magnitudes; they are not the algorithms that made Taskonomy's.
"""

import numpy as np

from unidense_pl.data.members import DEPTH_HOLE, Pixels
from unidense_pl.data.rooms.raycast import View, unit
from unidense_pl.data.rooms.scene import Floats

STEPS_PER_METRE = 512  # in Taskonomy's depth files


def view_files(view: View) -> dict[str, Pixels]:
    hole = view.classes == 0
    distance = np.linalg.norm(view.points, axis=-1)
    facing = np.einsum("...i,...i", view.normals, unit(view.points)).clip(min=0)
    reshading = np.where(hole, 0, facing / (1 + 0.08 * distance**2))
    return {
        "rgb": as_bytes(255 * view.colour),
        "segment_semantic": view.classes,
        "normal": as_bytes(np.where(hole[..., None], 128, 127.5 * (view.normals + 1))),
        "depth_euclidean": _words(np.where(hole, DEPTH_HOLE, STEPS_PER_METRE * distance)),
        "depth_zbuffer": _words(np.where(hole, DEPTH_HOLE, STEPS_PER_METRE * view.points[..., 2])),
        "edge_occlusion": _words(_depth_edges(distance)),
        "keypoints2d": _words(_blobs(view.colour.mean(-1))),
        "keypoints3d": _words(np.where(hole, 0, _corners(view.normals))),
        "reshading": as_bytes(255 * reshading[..., None].repeat(3, -1)),
        "principal_curvature": as_bytes(np.where(hole[..., None], (127, 127, 0), _curvature(view))),
    }


def as_bytes(values: Floats) -> Pixels:
    return values.round().clip(0, 255).astype(np.uint8)


def _words(values: Floats) -> Pixels:
    return values.round().clip(0, 65535).astype(np.uint16)


def _blur(image: Floats, sigma: float) -> Floats:
    """A Gaussian over the last two axes. `sigma` is a share of the side, so that labels look alike at any size."""
    steps = np.arange(image.shape[-1], dtype=np.float32)
    deviations = (steps[:, None] - steps) / (sigma * len(steps))
    kernel = np.exp(-0.5 * deviations.clip(-8, 8) ** 2)
    kernel /= kernel.sum(1, keepdims=True)
    return kernel @ image @ kernel.T


def _slopes(image: Floats) -> tuple[Floats, ...]:
    """Derivatives down and across, for an image whose side is 1."""
    return tuple(np.gradient(image, 1 / image.shape[-1], axis=(-2, -1)))


def _depth_edges(distance: Floats) -> Floats:
    down, across = _slopes(_blur(np.log(distance), 0.004))
    return 20 * np.hypot(down, across) ** 1.5 + 5


def _blobs(grey: Floats) -> Floats:
    """From the determinant of the Hessian."""
    down, across = _slopes(_blur(grey, 0.012))
    yy, xy = _slopes(down)
    _, xx = _slopes(across)
    return 2 * np.sqrt(np.abs(xx * yy - xy**2))


def _corners(normals: Floats) -> Floats:
    """How much the normals nearby disagree."""
    mean = _blur(np.moveaxis(normals, -1, 0), 0.025)
    return 500 + 60000 * (1 - (mean**2).sum(0))


def _curvature(view: View) -> Floats:
    """How fast the normal turns along the surface, down the image and across it. The greater comes first."""
    turns = _slopes(_blur(np.moveaxis(view.normals, -1, 0), 0.008))
    steps = _slopes(np.moveaxis(view.points, -1, 0))
    down, across = (-(turn * step).sum(0) / (step * step).sum(0) for turn, step in zip(turns, steps, strict=True))
    most = 127 + 127 * np.tanh(np.maximum(down, across) / 12)
    least = 127 + 127 * np.tanh(np.minimum(down, across) / 12)
    return np.stack([most, least, np.zeros_like(most)], -1)
