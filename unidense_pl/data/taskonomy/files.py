"""Taskonomy's files: their names, their encodings, and how each is resized."""

import io
import re

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from unidense_pl.data.members import Pixels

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
LAST_CLASS = 17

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
