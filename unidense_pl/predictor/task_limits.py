"""The sizes that a task file may ask for. They are above anything that `adapt` writes, and are checked before use."""

import math
from typing import Any

MOST_INPUT_PIXELS = 32_000_000
MOST_LOOK_PIXELS = 6_000_000
MOST_LOOKS = 8
DEEPEST = 12  # a ViT's blocks are named in twelfths of its depth
MOST_CHANNELS = 1024  # of images, labels and heads
MOST_COPIES = 16  # of an expert


def check_limits(record: dict[str, Any]) -> None:
    """Raises a ValueError that names what is out of bounds."""
    plan = record["plan"]
    _check_size("input", plan["size"], MOST_INPUT_PIXELS)
    _check_size("output", plan["coarse"], MOST_LOOK_PIXELS)
    if plan["grid"] is not None:
        _check_size("refiner's grid", plan["grid"], MOST_INPUT_PIXELS // 4)
    _check_count("looks", len(plan["views"]), MOST_LOOKS)
    for look in plan["views"]:
        _check_size("look", look["size"], MOST_LOOK_PIXELS)
    if not all(type(depth) is int and 1 <= depth <= DEEPEST for depth in plan.get("depths", ())):
        raise ValueError(f"it asks for the blocks {plan['depths']}")
    if record["scale"] is not None:
        for key in ("image", "view"):
            _check_size(f"support {key}", record["scale"][key], math.inf)

    encoding = record["encoding"]
    _check_count("outputs", len(encoding.get("codes") or encoding["low"]), MOST_CHANNELS)
    _check_count("bands", len(record["bands"]["low"]), MOST_CHANNELS)
    for part in record["base"].get("architecture", {}).values():
        for name, value in part["arguments"].items():
            if type(value) is int:
                _check_count(name, value, MOST_COPIES if name == "copies" else MOST_CHANNELS)


def _check_size(name: str, size: Any, most: float) -> None:
    height, width = size
    if not all(type(side) is int and side > 0 for side in size) or height * width > most:
        raise ValueError(f"its {name} would be {width} x {height} pixels")


def _check_count(name: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ValueError(f"it asks for {count} {name}")
