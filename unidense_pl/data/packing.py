"""Writing views into shards, for any benchmark.

Each shard is written whole, then a record of it under `records/`, and the manifest last. A rerun keeps every shard
whose record still holds, so it resumes after any interruption and repairs damage.
"""

import hashlib
import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from webdataset import TarWriter

from unidense_pl.data.manifest import FORMAT, MANIFEST, SPLITS, VERSION, Index, index_name, make_index
from unidense_pl.data.members import SUFFIX, Pixels, encode_member
from unidense_pl.errors import UserError
from unidense_pl.files import atomic, write_bytes, write_json
from unidense_pl.locks import FOLDER_LOCK
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress

SKIPPED = "skipped.txt"
RECORDS = "records"


class Maps(NamedTuple):
    files: dict[str, Pixels]
    classes: int  # with a bit for each class that the view shows
    rendered: bool = False


class View(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def image_set(self) -> int: ...

    def identity(self) -> object:
        """Changes if its files do."""

    def load(self, size: int) -> Maps | str:
        """Its maps at that size, or why it has to be skipped."""


@dataclass(frozen=True)
class Packing:
    out: Path
    size: int
    shard_views: int | None = None
    workers: int | None = None


@dataclass
class Packed:
    splits: dict[str, dict[str, Any]]  # as the manifest lists them
    indexes: dict[str, Index]
    skipped: list[str]
    rendered: bool

    def checksums(self) -> list[int]:
        return [split["index_crc32"] for split in self.splits.values()]


class _Job(NamedTuple):
    split: str
    number: int
    views: list[View]


def pack(
    packing: Packing, views: Callable[[str], Iterable[View]], total: int, class_bits: int, checksums: Iterable[int] = ()
) -> Packed:
    """Write the shards and indexes of each split's `views`. `checksums` are of whatever else decides the result."""
    # Small sets get small shards, so that they too keep many cores busy.
    shard_views = packing.shard_views or min(256, max(16, total // 64))
    everything = (view for split in SPLITS for view in views(split))
    _claim(packing.out, _digest([packing.size, shard_views, *checksums], everything))

    jobs = (
        _Job(split, number, chunk)
        for split in SPLITS
        for number, chunk in enumerate(_chunks(views(split), shard_views))
    )
    packed = Packed({split: {"shards": []} for split in SPLITS}, {}, [], False)
    parts = {split: [make_index([], class_bits)] for split in SPLITS}
    with progress(None, "preparing", total, unit="view") as bar:
        for split, image_set, record in parallel_map(partial(_shard, packing), jobs, packing.workers):
            parts[split].append(make_index(record["index"], class_bits))
            packed.splits[split]["shards"].append(record["file"] | {"image_set": image_set})
            packed.skipped += record["skipped"]
            packed.rendered |= record["rendered"]
            bar.update(len(record["index"]) + len(record["skipped"]))
    for split in SPLITS:
        index = packed.indexes[split] = np.concatenate(parts[split])
        packed.splits[split] |= {"views": len(index), "index_crc32": _write_index(packing.out, split, index)}
    return packed


def write_skipped(out: Path, lines: Iterable[str]) -> None:
    write_bytes(out / SKIPPED, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def write_manifest(packing: Packing, packed: Packed, **content: Any) -> None:
    header = {"format": FORMAT, "version": VERSION, "size": packing.size, "rendered": packed.rendered}
    write_json(packing.out / MANIFEST, header | content | {"splits": packed.splits})


def check_out(out: Path) -> None:
    """Shards go into a new folder, or one of shards."""
    claimed = (out / RECORDS / "plan.json").is_file()
    if not claimed and out.exists() and any(path.name not in (RECORDS, FOLDER_LOCK) for path in out.iterdir()):
        raise UserError(f"{out} holds other files. Choose a new folder for --out.")


def _claim(out: Path, plan: str) -> None:
    """Runs may be training on finished shards, so those are only ever rebuilt from the same input."""
    check_out(out)
    claim = out / RECORDS / "plan.json"
    if (out / MANIFEST).exists() and json.loads(claim.read_bytes()) != plan:
        raise UserError(f"{out} holds shards of other files or settings. Choose a new folder for --out, or delete it.")
    write_json(claim, plan)


def _chunks(views: Iterable[View], count: int) -> Iterator[list[View]]:
    """A shard holds views of one set of images."""
    for _, same_set in groupby(views, lambda view: view.image_set):
        while chunk := list(islice(same_set, count)):
            yield chunk


def _digest(settings: list[int], views: Iterable[View]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for view in views:
        digest.update(repr((view.key, view.identity())).encode())
    return digest.hexdigest()


def _shard(packing: Packing, job: _Job) -> tuple[str, int, dict[str, Any]]:
    path = packing.out / f"{job.split}-{job.number:05d}.tar"
    record_path = packing.out / RECORDS / f"{path.stem}.json"
    inputs = _digest([packing.size], job.views)
    record = json.loads(record_path.read_bytes()) if path.is_file() and record_path.is_file() else None
    if record is None or record["inputs"] != inputs or record["sha256"] != _file_digest(path):
        record = {"inputs": inputs, **_write_shard(path, packing.size, job)}
        write_json(record_path, record)
    return job.split, job.views[0].image_set, record


def _write_shard(path: Path, size: int, job: _Job) -> dict[str, Any]:
    record: dict[str, Any] = {"index": [], "skipped": [], "rendered": False}
    spans = []
    with atomic(path) as stream, TarWriter(stream, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as writer:
        for view in job.views:
            maps = view.load(size)
            if isinstance(maps, str):
                record["skipped"].append(f"{view.key}: {maps}")
                continue
            members = {f"{file}{SUFFIX}": encode_member(pixels) for file, pixels in maps.files.items()}
            start = writer.tarstream.offset
            writer.write({"__key__": view.key, **members})
            spans.append((view.key, start, writer.tarstream.offset - start, maps.classes))
            record["rendered"] |= maps.rendered
    with path.open("rb") as written:
        for key, offset, length, classes in spans:
            record["index"].append([key, job.number, offset, length, zlib.crc32(written.read(length)), classes])
    record["file"] = {"name": path.name, "views": len(spans), "bytes": path.stat().st_size}
    record["sha256"] = _file_digest(path)
    return record


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _write_index(out: Path, split: str, index: Index) -> int:
    """Returns its checksum."""
    stream = io.BytesIO()
    np.save(stream, index, allow_pickle=False)
    write_bytes(out / index_name(split), stream.getvalue())
    return zlib.crc32(stream.getvalue())
