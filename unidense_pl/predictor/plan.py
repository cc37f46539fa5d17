"""The sizes at which a user's task works, fitted to its files. A "side" is that of a square of equal area."""

from unidense_pl.labels.encodings import ClassEncoding, SoftEncoding
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.labels.support import Support
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.multiscale import Look, Plan
from unidense_pl.predictor.refiner import STRIDE

CLASS_SIDE = 896  # classes gain from every token
VALUE_SIDES = 448, 336  # values need the whole scene in one look
MOST_WHOLE_SIDE = 560  # a larger look at classes is taken in quarters
MOST_ZOOM = 3
MOST_ASPECT = 16  # of the longer side to the shorter
LEAST_SIDE = 224
COARSE_SIDE = 256
CELLS_ACROSS = 2  # the refiner's grid puts this many cells across the labels' thin structures
MOST_CELLS = 6_000_000  # a cell is 2 x 2 pixels, so the refiner's input has up to 24 megapixels of RGB
MOST_OUTPUTS = 2**26  # cells times channels


def sized(support: Support, side: float, multiple: int) -> Size:
    """A size of the images' typical shape, with about the area of `side` squared, in steps of `multiple`."""
    aspect = support.shape[1] / support.shape[0]
    stretch = min(max(aspect, 1 / MOST_ASPECT), MOST_ASPECT) ** 0.5
    rows = max(2, round(side / stretch / multiple))
    columns = max(2, round(side * stretch / multiple))
    return rows * multiple, columns * multiple


def make_plan(base: Base, support: Support, flip: bool, side: int | None) -> Plan:
    """`side` overrides that of the largest look."""
    native = (support.shape[0] * support.shape[1]) ** 0.5
    stride = base.network.backbone.stride
    useful = max(LEAST_SIDE, MOST_ZOOM * native)
    looks: tuple[Look, ...]
    if not base.looks_closely:
        largest: float = side or max(base.trained_size, LEAST_SIDE)
        looks = (Look(sized(support, largest, stride)),)
    elif isinstance(support.encoding, ClassEncoding | SoftEncoding):
        largest = side or min(CLASS_SIDE, useful)
        looks = (Look(sized(support, largest, 2 * stride), quartered=largest > MOST_WHOLE_SIDE),)
    else:
        largest = side or min(VALUE_SIDES[0], useful)
        scale = largest / VALUE_SIDES[0]
        # Labels are smooth if their thin structures are wider than a token of the smaller look.
        smooth = support.thickness * scale * VALUE_SIDES[1] > stride
        sizes = [sized(support, scale * wanted, stride) for wanted in VALUE_SIDES]
        flips = (False, True) if flip else (False,)
        looks = tuple(Look(size, flipped, blurred=smooth) for size in sizes for flipped in flips)

    coarse = min(COARSE_SIDE, native)
    needed = native if isinstance(support.encoding, SoftEncoding) else CELLS_ACROSS / support.thickness
    affordable = min(MOST_CELLS * min(1, 3 / support.bands.count), MOST_OUTPUTS / support.encoding.task.channels) ** 0.5
    grid_side = max(coarse, min(needed, native, affordable))
    grid = sized(support, grid_side, STRIDE)
    refiner_input = 2 * grid[0], 2 * grid[1]
    size = max(looks[0].size, refiner_input)  # the taller one; both have about the same shape
    return Plan(size, looks, sized(support, coarse, STRIDE), grid, base.own_depths(support.encoding))
