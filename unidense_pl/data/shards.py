"""Reading prepared data: WebDataset tars, whose every byte is checked against an index before it is parsed.

The index also lets one view be read alone, so an episode for a rare class reads only its own views.
"""

import hashlib
import io
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from webdataset import DataPipeline
from webdataset.tariterators import group_by_keys, tar_file_expander

from unidense_pl.data.manifest import MANIFEST, Index, index_name, parse_manifest, shows_class
from unidense_pl.data.members import SUFFIX, Pixels, decode_member, resize_member
from unidense_pl.data.store import REPAIR, ShardFile, Store
from unidense_pl.errors import UserError
from unidense_pl.tasks.benchmark import Benchmark

Sample = dict[str, Any]  # as WebDataset gives it: a view's `__key__`, and its members' bytes


class Shards:
    """The prepared data at a path, or at any URL that fsspec reads."""

    def __init__(self, location: str, cache: str | None = None) -> None:
        self.store = Store(location, cache)
        source = f"{location}/{MANIFEST}"
        make = f"Make it with `unidense-pl prepare RAW --out {location}`, or point --data.shards at prepared data."
        try:
            self.manifest = parse_manifest(self.store.read(MANIFEST, fix=make), source)
            self.benchmark = Benchmark.from_record(self.manifest["benchmark"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{source} is damaged ({error}). {REPAIR}") from error


class Split:
    """The views of one split, by row of its index. A shard's rows follow each other, in the order of its bytes."""

    def __init__(self, shards: Shards, name: str) -> None:
        self.name = name
        self.store = shards.store
        self.benchmark = shards.benchmark
        entry = shards.manifest["splits"][name]
        content = self.store.read(index_name(name))
        if zlib.crc32(content) != entry["index_crc32"]:
            raise UserError(f"{self.store.location}/{index_name(name)} does not match the manifest. {REPAIR}")
        self.index: Index = np.load(io.BytesIO(content), allow_pickle=False)

        listed = entry["shards"]
        ends = accumulate(shard["views"] for shard in listed)
        self.shard_rows = [range(end - shard["views"], end) for shard, end in zip(listed, ends, strict=True)]
        self.image_sets = np.array([shard["image_set"] for shard in listed], int)  # of each shard
        split_size = sum(shard["bytes"] for shard in listed)
        self.files = []
        for shard, rows in zip(listed, self.shard_rows, strict=True):
            identity = hashlib.sha256(self.index[rows.start : rows.stop].tobytes()).hexdigest()[:32]
            self.files.append(ShardFile(shard["name"], shard["bytes"], identity, split_size))
            self.store.check_size(self.files[-1])

    def rows(
        self, image_set: int = 0, buildings: Collection[str] = (), class_bit: int | None = None
    ) -> NDArray[np.intp]:
        """The views of that set which are in those buildings, if any are named, and show that class."""
        keep = self.image_sets[self.index["shard"]] == image_set
        if buildings:
            keep &= np.any([np.char.startswith(self.index["key"], f"{name}_".encode()) for name in buildings], 0)
        if class_bit is not None:
            keep &= shows_class(self.index, class_bit)
        return np.flatnonzero(keep)

    def key(self, row: int) -> str:
        return str(self.index["key"][row].decode())

    def read(self, row: int, files: Collection[str], size: int) -> dict[str, Pixels]:
        (sample,) = self.samples(range(row, row + 1), files)
        return self.decode(sample, files, size)

    def samples(self, rows: range, files: Collection[str], block: int = 1, streaming: bool = False) -> DataPipeline:
        """A pipeline over neighbouring views of one shard, which reads `block` of them at a time."""
        wanted = tuple(f".{file}{SUFFIX}" for file in files)
        return DataPipeline(
            partial(self._blocks, rows, block, streaming),
            partial(tar_file_expander, select_files=lambda name: name.endswith(wanted)),
            group_by_keys,
        )

    def decode(self, sample: Sample, files: Collection[str], size: int) -> dict[str, Pixels]:
        """Only the maps that were asked for are decoded; nothing else in a shard is ever interpreted."""
        stored = {file: decode_member(sample[f"{file}{SUFFIX}"]) for file in files}
        return {file: resize_member(stored[file], self.benchmark.resampling_of(file), size) for file in files}

    def _blocks(self, rows: range, block: int, streaming: bool) -> Iterator[dict[str, Any]]:
        """Any run of whole views is itself a tar."""
        shard = self.files[self.index["shard"][rows.start]]
        for first in rows[::block]:
            entries = self.index[first : min(first + block, rows.stop)]
            yield {"url": shard.name, "stream": io.BytesIO(self._checked(shard, entries, streaming))}

    def _checked(self, shard: ShardFile, entries: Index, streaming: bool) -> bytes:
        start = int(entries["offset"][0])
        end = start + int(entries["length"].sum())
        for _ in range(2):  # the first time, the damage may be in the cache's copy alone
            content = self.store.read_part(shard, start, end, streaming)
            damaged = _first_damaged(content, entries)
            if damaged is None:
                return content
            self.store.discard_copy(shard)
        raise UserError(f"the shard {self.store.location}/{shard.name} is damaged at the view {damaged}. {REPAIR}")


def _first_damaged(content: bytes, entries: Index) -> str | None:
    rest = memoryview(content)
    for key, length, crc32 in entries[["key", "length", "crc32"]].tolist():
        if zlib.crc32(rest[:length]) != crc32:
            return str(key.decode())
        rest = rest[length:]
    return None
