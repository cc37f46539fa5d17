"""The sizes at which a user's task works, fitted to its files. A "side" is that of a square of equal area."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, SoftEncoding
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.labels.support import Support
from unidense_pl.predictor.base_weights import CLASS_DEPTHS, SHALLOW_DEPTHS, VALUE_DEPTHS, Base
from unidense_pl.predictor.multiscale import Look, Plan
from unidense_pl.predictor.refiner import STRIDE

CLASS_SIDE = 896  # classes gain from every token
SMALLER_CLASS_SIDE = 616  # for under half of the time
VALUE_SIDE = 448  # values need the whole scene in one look
SECOND_VALUE_SIDE = 0.75  # as a share of the first
MOST_WHOLE_SIDE = 560  # a larger look at classes is taken in quarters
MOST_ZOOM = 3
MOST_ASPECT = 16  # of the longer side to the shorter
LEAST_SIDE = 224
COARSE_SIDE = 256
CELLS_ACROSS = 2  # the refiner's grid puts this many cells across the labels' thin structures
MOST_CELLS = 6_000_000  # a cell is 2 x 2 pixels, so the refiner's input has up to 24 megapixels of RGB
MOST_OUTPUTS = 2**26  # cells times channels
# With --fast: the sides of one look through all blocks, of one through half of them, and of two looks.
FAST_SIDES = 392, 532
FAST_PAIR_SIDE = 294
FAST_CELLS = 448**2


def sized(support: Support, side: float, multiple: int) -> Size:
    """A size of the images' typical shape, with about the area of `side` squared, in steps of `multiple`."""
    aspect = support.shape[1] / support.shape[0]
    stretch = min(max(aspect, 1 / MOST_ASPECT), MOST_ASPECT) ** 0.5
    rows = max(2, round(side / stretch / multiple))
    columns = max(2, round(side * stretch / multiple))
    return rows * multiple, columns * multiple


class Candidate(NamedTuple):
    base: Base
    plan: Plan


def usual_candidates(base: Base, support: Support, flip: bool, side: int | None) -> list[Candidate]:
    """The first is the safest. `side` overrides that of the largest look."""
    stride = base.network.backbone.stride
    if not base.looks_closely:
        look = Look(sized(support, side or max(base.trained_size, LEAST_SIDE), stride))
        plans = [_plan(support, (look,), None)]
    elif isinstance(support.encoding, ClassEncoding | SoftEncoding):
        largest = side or _useful(support, CLASS_SIDE)
        plans = [_plan(support, _class_looks(support, largest, stride), CLASS_DEPTHS)]
        if side is None and largest > SMALLER_CLASS_SIDE:
            plans.append(_plan(support, _class_looks(support, SMALLER_CLASS_SIDE, stride), CLASS_DEPTHS))
    else:
        largest = side or _useful(support, VALUE_SIDE)
        flips = (False, True) if flip else (False,)
        ways = list(product((largest, largest * SECOND_VALUE_SIDE), flips))
        plans = [_plan(support, _value_looks(support, ways, stride), VALUE_DEPTHS)]
        if side is None and largest > FAST_PAIR_SIDE:
            plans.append(_plan(support, _small_pair(support, flip, stride), VALUE_DEPTHS))
    return [Candidate(base, plan) for plan in plans]


def fast_candidates(base: Base, support: Support, flip: bool) -> list[Candidate]:
    """All take about the same time."""
    if not base.looks_closely:
        raise UserError("--fast needs a ViT with no VAE's decoder, which this checkpoint lacks. Leave one of them out.")
    stride = base.network.backbone.stride
    if isinstance(support.encoding, ClassEncoding | SoftEncoding):
        deep, shallow = (_class_looks(support, _useful(support, side), stride) for side in FAST_SIDES)
        plans = [_plan(support, deep, CLASS_DEPTHS, FAST_CELLS), _plan(support, shallow, SHALLOW_DEPTHS, FAST_CELLS)]
    else:
        plans = [_plan(support, _small_pair(support, flip, stride), VALUE_DEPTHS, FAST_CELLS)]
    return [Candidate(base, plan) for plan in plans]


def _native_side(support: Support) -> float:
    return (support.shape[0] * support.shape[1]) ** 0.5


def _useful(support: Support, side: float) -> float:
    return min(side, max(LEAST_SIDE, MOST_ZOOM * _native_side(support)))


def _class_looks(support: Support, side: float, stride: int) -> tuple[Look, ...]:
    return (Look(sized(support, side, 2 * stride), quartered=side > MOST_WHOLE_SIDE),)


def _small_pair(support: Support, flip: bool, stride: int) -> tuple[Look, ...]:
    side = _useful(support, FAST_PAIR_SIDE)
    second = side if flip else side * SECOND_VALUE_SIDE
    return _value_looks(support, [(side, False), (second, flip)], stride)


def _value_looks(support: Support, ways: Sequence[tuple[float, bool]], stride: int) -> tuple[Look, ...]:
    """Each way is a side, and whether to mirror."""
    # Labels are smooth if their thin structures are wider than a token of the smallest look.
    smooth = support.thickness * min(side for side, _ in ways) > stride
    return tuple(Look(sized(support, side, stride), flipped, blurred=smooth) for side, flipped in ways)


def _plan(
    support: Support, looks: tuple[Look, ...], depths: tuple[int, ...] | None, most_cells: int = MOST_CELLS
) -> Plan:
    native = _native_side(support)
    coarse = min(COARSE_SIDE, native)
    needed = native if isinstance(support.encoding, SoftEncoding) else CELLS_ACROSS / support.thickness
    affordable = min(most_cells * min(1, 3 / support.bands.count), MOST_OUTPUTS / support.encoding.task.channels) ** 0.5
    grid_side = max(coarse, min(needed, native, affordable))
    grid = sized(support, grid_side, STRIDE)
    refiner_input = 2 * grid[0], 2 * grid[1]
    size = max(looks[0].size, refiner_input)  # the taller one; both have about the same shape
    return Plan(size, looks, sized(support, coarse, STRIDE), grid, depths)
