"""Prepared data: WebDataset tars, a manifest, and for each split an index of where every view's bytes are.

The index lets any view be read with one seek or one HTTP range request. So the order of training is a function of
the step alone, and an episode for a rare class reads only its own views.
"""

import io
import json
import tarfile
import time
import warnings
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from fsspec.core import url_to_fs
from numpy.typing import NDArray

from unidense_pl.data.taskonomy.files import Pixels, resize_view
from unidense_pl.errors import UserError
from unidense_pl.files import check_format

FORMAT, VERSION = "unidense-pl shard manifest", 1
MANIFEST = "manifest.json"
# `classes` has bit v set if the view's class file holds the value v.
INDEX = np.dtype(
    [("key", "S48"), ("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("crc32", "<u4"), ("classes", "<u4")]
)
RETRY_PAUSES = (0.5, 2, 10, 30, 60)  # seconds
REPAIR = "Copy it again, or rerun `unidense-pl prepare`, which rebuilds only the shards that are damaged."


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def encode_member(kind: str, pixels: Pixels) -> tuple[str, bytes]:
    """Lossless TIFF with Zstandard: as small as PNG, and several times as fast both to write and to read."""
    stream = io.BytesIO()
    tifffile.imwrite(  # imagecodecs' own writer leaves its padding uninitialised, so equal views would differ
        stream,
        pixels,
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
        compression="zstd",
        compressionargs={"level": 1},
        predictor=True,
        rowsperstrip=len(pixels),
        metadata=None,
    )
    return f"{kind}.tif", stream.getvalue()


class Shards:
    """The prepared data at a path, or at any URL that fsspec reads."""

    def __init__(self, location: str) -> None:
        self.location = location
        make = f"Make it with `unidense-pl prepare RAW --out {location}`, or point --data.shards at prepared data."
        try:
            self.manifest: dict[str, Any] = json.loads(self.read(MANIFEST, fix=make))
        except ValueError as error:
            raise UserError(f"{location}/{MANIFEST} is damaged ({error}). {REPAIR}") from error
        check_format(self.manifest, FORMAT, VERSION, f"{location}/{MANIFEST}")

    def read(self, name: str, start: int | None = None, end: int | None = None, fix: str = REPAIR) -> bytes:
        # A run of days should outlast a server's bad minute; a wrong address should fail at once.
        pauses = list(RETRY_PAUSES if start is not None and "://" in self.location else ())
        while True:
            try:
                files, root = self._open()
                return files.cat_file(f"{root}/{name}", start, end)
            except FileNotFoundError as error:
                raise UserError(f"cannot read {self.location}/{name}: it is missing. {fix}") from error
            except Exception as error:  # each protocol has exceptions of its own
                if not pauses:
                    raise UserError(f"cannot read {self.location}/{name}: {error}") from error
                time.sleep(pauses.pop(0))

    def size(self, name: str) -> int | None:
        try:
            files, root = self._open()
            return files.size(f"{root}/{name}")
        except FileNotFoundError as error:
            raise UserError(f"the shard {self.location}/{name} is missing. {REPAIR}") from error

    def _open(self) -> tuple[Any, str]:
        """Looked up for each use, because a connection does not survive the fork into a loader's worker."""
        files, root = url_to_fs(
            self.location if "://" in self.location else Path(self.location).expanduser().absolute()
        )
        return files, root.rstrip("/")


class Split:
    """The views of one split, by row of its index."""

    def __init__(self, shards: Shards, name: str) -> None:
        self.shards = shards
        self.name = name
        entry = shards.manifest["splits"][name]
        self.files: list[dict[str, Any]] = entry["shards"]
        content = shards.read(index_name(name))
        if zlib.crc32(content) != entry["index_crc32"]:
            raise UserError(f"{shards.location}/{index_name(name)} does not match the manifest. {REPAIR}")
        self.index = np.load(io.BytesIO(content), allow_pickle=False)
        for file in self.files:
            if (size := shards.size(file["name"])) not in (file["bytes"], None):
                raise UserError(
                    f"the shard {shards.location}/{file['name']} is truncated or changed: "
                    f"it has {size} bytes, not {file['bytes']}. {REPAIR}"
                )

    def rows(self, buildings: Collection[str] | None = None, class_value: int | None = None) -> NDArray[np.intp]:
        """The views in those buildings that contain that class."""
        keep = np.ones(len(self.index), bool)
        if buildings is not None:
            keep &= np.any([np.char.startswith(self.index["key"], f"{name}_".encode()) for name in buildings], 0)
        if class_value is not None:
            keep &= (self.index["classes"] >> class_value & 1).astype(bool)
        return np.flatnonzero(keep)

    def key(self, row: int) -> str:
        return str(self.index["key"][row].decode())

    def read(self, row: int, kinds: Collection[str], size: int) -> dict[str, Pixels]:
        """Only the images that were asked for are decoded; nothing else in a shard is ever interpreted."""
        _, shard, offset, length, crc32, _ = self.index[row].item()
        file = self.files[shard]
        key = self.key(row)
        content = self.shards.read(file["name"], offset, offset + length)
        if len(content) == file["bytes"]:  # a server without range requests sends the whole shard
            warnings.warn(f"{self.shards.location} ignores HTTP range requests, so reading is slow.", stacklevel=1)
            content = content[offset : offset + length]
        if zlib.crc32(content) != crc32:
            raise UserError(f"the shard {self.shards.location}/{file['name']} is damaged at the view {key}. {REPAIR}")
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            members = {
                member.name: content[member.offset_data : member.offset_data + member.size] for member in archive
            }
        return {kind: resize_view(imagecodecs.tiff_decode(members[f"{key}.{kind}.tif"]), kind, size) for kind in kinds}
