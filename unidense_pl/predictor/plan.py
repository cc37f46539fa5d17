"""The sizes at which a user's task works, fitted to its files. A "side" is that of a square of equal area."""

from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.support import Support
from unidense_pl.models.heads import VAEDecoderHead
from unidense_pl.models.vit import ViTBackbone
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.multiscale import Look, Plan, Size
from unidense_pl.predictor.refiner import STRIDE

CLASS_SIDE = 896  # classes gain from every token
VALUE_SIDES = 448, 336  # values need the whole scene in look
MOST_ZOOM = 3
LEAST_SIDE = 224
COARSE_SIDE = 256
CELLS_ACROSS = 2  # the refiner's grid puts this many cells across the labels' thin structures
MOST_CELLS, MOST_OUTPUTS = 6_000_000, 2**26  # so its input has up to 24 megapixels


def sized(support: Support, side: float, multiple: int) -> Size:
    """Of the images' typical shape."""
    stretch = min(max(support.shape[1] / support.shape[0], 1 / 16), 16) ** 0.5
    return max(2, round(side / stretch / multiple)) * multiple, max(2, round(side * stretch / multiple)) * multiple


def make_plan(base: Base, support: Support, flip: bool, side: int | None) -> Plan:
    """`side` overrides that of the largest look."""
    native = (support.shape[0] * support.shape[1]) ** 0.5
    stride = base.network.backbone.stride
    useful = max(LEAST_SIDE, MOST_ZOOM * native)
    looks: tuple[Look, ...]
    if not isinstance(base.network.backbone, ViTBackbone) or isinstance(base.network.head, VAEDecoderHead):
        looks = (Look(sized(support, side or max(base.trained_size, LEAST_SIDE), stride)),)  # a VAE is too costly
    elif isinstance(support.encoding, ClassEncoding):
        largest = side or min(CLASS_SIDE, useful)
        looks = (Look(sized(support, largest, 2 * stride), quartered=largest > 560),)
    else:
        scale = (side or min(VALUE_SIDES[0], useful)) / VALUE_SIDES[0]
        smooth = support.thickness * scale * VALUE_SIDES[1] > stride
        sizes = [sized(support, scale * wanted, stride) for wanted in VALUE_SIDES]
        looks = tuple(Look(size, flipped, blurred=smooth) for size in sizes for flipped in (False, True)[: 1 + flip])

    coarse = min(COARSE_SIDE, native)
    most = min(MOST_CELLS, MOST_OUTPUTS / support.encoding.task.channels) ** 0.5
    grid = sized(support, max(coarse, min(CELLS_ACROSS / support.thickness, native, most)), STRIDE)
    size = max(looks[0].size, (2 * grid[0], 2 * grid[1]))
    return Plan(size, looks, sized(support, coarse, STRIDE), grid)
