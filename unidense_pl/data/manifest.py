"""The manifest of prepared data, and the index that says where each view's bytes are."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unidense_pl.files import check_format
from unidense_pl.tasks.taskonomy import TASKONOMY

FORMAT, VERSION = "unidense-pl shard manifest", 2
MANIFEST = "manifest.json"
SPLITS = "train", "val", "test"
KEY_LENGTH = 48
WORD = 32  # bits

Index = NDArray[np.void]


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def make_index(rows: list[list[Any]], class_bits: int) -> Index:
    """A row has a view's key, shard, offset, length and CRC-32, and a number with a bit for each class in it."""
    words = max(1, -(-class_bits // WORD))
    places = [("key", f"S{KEY_LENGTH}"), ("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("crc32", "<u4")]
    index = np.zeros(len(rows), [*places, ("classes", "<u4", (words,) if words > 1 else ())])
    for number, (*place, classes) in enumerate(rows):
        bits = np.frombuffer(classes.to_bytes(4 * words, "little"), "<u4")
        index[number] = (*place, bits if words > 1 else bits[0])
    return index


def shows_class(index: Index, bit: int) -> NDArray[np.bool_]:
    words = index["classes"] if index["classes"].ndim == 2 else index["classes"][:, None]
    return (words[:, bit // WORD] >> bit % WORD & 1).astype(bool)


def parse_manifest(content: bytes, source: str) -> dict[str, Any]:
    """In the current version, whichever was stored."""
    manifest: dict[str, Any] = json.loads(content)
    check_format(manifest, FORMAT, VERSION, source)
    return _from_version_1(manifest) if manifest["version"] == 1 else manifest


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """It was always Taskonomy, whose tasks all share one set of images."""
    for split in manifest["splits"].values():
        for shard in split["shards"]:
            shard["image_set"] = 0
    checksums = [split["index_crc32"] for split in manifest["splits"].values()]
    return manifest | {"benchmark": TASKONOMY.record(), "checksums": checksums}
