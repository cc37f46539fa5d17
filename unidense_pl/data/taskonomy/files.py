"""Taskonomy's files: their names, their encodings, and how each is resized."""

import io
import re

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

Pixels = NDArray[np.uint8] | NDArray[np.uint16]

# Each kind's Pillow mode in a shard. A download's reshading has three equal channels, of which one is kept.
KINDS = {
    "rgb": "RGB",
    "segment_semantic": "L",
    "normal": "RGB",
    "depth_euclidean": "I;16",
    "depth_zbuffer": "I;16",
    "edge_occlusion": "I;16",
    "keypoints2d": "I;16",
    "keypoints3d": "I;16",
    "reshading": "L",
    "principal_curvature": "RGB",
}
BUILDINGS = {
    "train": (
        "allensville", "beechwood", "benevolence", "coffeen", "cosmos", "forkland", "hanson", "hiteman", "klickitat",
        "lakeville", "leonardo", "lindenwood", "marstons", "merom", "mifflinburg", "newfields", "onaga", "pinesdale",
        "pomaria", "ranchester", "shelbyville", "stockman", "tolstoy", "wainscott", "woodbine",
    ),
    "val": ("collierville", "corozal", "darden", "markleeville", "wiconisco"),
    "test": ("ihlen", "mcdade", "muleshoe", "noxapater", "uvalda"),
}  # fmt: skip
SPLIT_OF = {building: split for split, buildings in BUILDINGS.items() for building in buildings}
PAPER_TEST_BUILDING = "muleshoe"
DEPTH_HOLE = 65535
LAST_CLASS = 17
MIN_SIZE, MAX_SIZE = 16, 1024

FILE_NAME = re.compile(r"(?:(?P<building>[a-z]+)_)?(?P<view>point_\d+_view_\d+)_domain_(?P<kind>\w+)\.png")
# Rendered files say so in a PNG text chunk, which follows them into any layout or archive.
RENDERED_BY = "unidense-pl render"


def file_name(point: int, view: int, kind: str) -> str:
    return f"point_{point}_view_{view}_domain_{kind.replace('segment_semantic', 'segmentsemantic')}.png"


def kind_named(domain: str) -> str:
    return domain.replace("segmentsemantic", "segment_semantic")


def rendered_png(pixels: Pixels) -> bytes:
    text = PngInfo()
    stream = io.BytesIO()
    text.add_text("Software", RENDERED_BY)
    Image.fromarray(pixels).save(stream, "PNG", pnginfo=text, compress_level=3)
    return stream.getvalue()


def decode_png(content: bytes, kind: str) -> tuple[Pixels, bool]:
    """The pixels in the mode that `KINDS` gives, and whether they were rendered. Raises if they are not that kind's."""
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        pixels = np.asarray(image)
        rendered = image.info.get("Software") == RENDERED_BY
        match KINDS[kind], image.mode:
            case ("RGB", "RGB") | ("I;16", "I;16") | ("L", "L"):
                return pixels, rendered
            case "RGB", "RGBA":
                return pixels[..., :3], rendered
            case "L", "RGB" | "RGBA":
                return pixels[..., 0], rendered
            case "L", "P" if kind == "segment_semantic":
                return pixels, rendered
        raise ValueError(f"its mode is {image.mode}, not {KINDS[kind]}")


def resize_view(pixels: Pixels, kind: str, size: int) -> Pixels:
    """Nearest for classes and bilinear otherwise, with depth holes kept out of the blend."""
    if pixels.shape[:2] == (size, size):
        return pixels
    if pixels.dtype == np.uint8:
        method = Image.Resampling.NEAREST if kind == "segment_semantic" else Image.Resampling.BILINEAR
        return np.asarray(Image.fromarray(pixels).resize((size, size), method))

    def blend(values: NDArray[np.generic]) -> NDArray[np.float32]:
        return np.asarray(Image.fromarray(values.astype(np.float32)).resize((size, size), Image.Resampling.BILINEAR))

    solid = pixels != DEPTH_HOLE
    if not kind.startswith("depth") or solid.all():
        return blend(pixels).round().astype(np.uint16)
    share = blend(solid)
    return np.where(share > 0.5, blend(pixels * solid) / share.clip(min=0.5), DEPTH_HOLE).round().astype(np.uint16)
