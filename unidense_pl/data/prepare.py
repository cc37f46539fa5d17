"""`unidense-pl prepare`: a Taskonomy download to shards.

Each shard is written whole, then a record of it under `records/`, and the manifest last. A rerun keeps every shard
whose record still holds, so it resumes after any interruption and repairs damage.
"""

import hashlib
import io
import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from webdataset import TarWriter

from unidense_pl.data.shards import FORMAT, INDEX, MANIFEST, VERSION, encode_member, index_name
from unidense_pl.data.taskonomy.catalogue import Catalogue, RawView, Source
from unidense_pl.data.taskonomy.files import BUILDINGS, KINDS, LAST_CLASS, decode_png, resize_view
from unidense_pl.errors import UserError
from unidense_pl.files import atomic, write_bytes, write_json
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress

SKIPPED = "skipped.txt"


class Job(NamedTuple):
    split: str
    number: int
    views: list[RawView]


class Packed(NamedTuple):
    members: dict[str, bytes]
    classes: int
    rendered: bool


def prepare(
    raw: Path, out: Path, size: int = 256, shard_views: int | None = None, workers: int | None = None
) -> dict[str, Any]:
    """Returns the manifest."""
    catalogue = Catalogue(raw)
    total = catalogue.count()
    if not total:
        raise UserError(
            f"{raw} has no views of Taskonomy-tiny's buildings. Files are named like point_0_view_0_domain_rgb.png, "
            "with the building as a folder above them, as a prefix, or in the name of their tar."
        )
    shard_views = shard_views or min(256, max(16, total // 64))  # small sets, too, should keep many cores busy
    _claim(out, _digest([size, shard_views], (view for split in BUILDINGS for view in catalogue.views(split))))

    jobs = (
        Job(split, number, views)
        for split in BUILDINGS
        for number, views in enumerate(_chunks(catalogue.views(split), shard_views))
    )
    files: dict[str, list[dict[str, Any]]] = {split: [] for split in BUILDINGS}
    rows = {split: [np.zeros(0, INDEX)] for split in BUILDINGS}
    skipped = list(catalogue.problems)
    rendered = False
    with progress(None, "preparing", total, unit="view") as bar:
        for split, record in parallel_map(partial(_shard, out, size), jobs, workers):
            rows[split].append(np.array(list(map(tuple, record["index"])), INDEX))
            files[split].append(record["file"])
            skipped += record["skipped"]
            rendered |= record["rendered"]
            bar.update(len(record["index"]) + len(record["skipped"]))
    splits = {name: _write_index(out, name, np.concatenate(rows[name])) | {"shards": files[name]} for name in BUILDINGS}

    write_bytes(out / SKIPPED, "".join(f"{line}\n" for line in skipped).encode())
    if not any(split["views"] for split in splits.values()):
        raise UserError(f"no view in {raw} has all ten kinds of file intact ({skipped[-1]}). See {out / SKIPPED}.")
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "size": size,
        "rendered": rendered,
        "skipped": len(skipped),
        "files_of_other_buildings": catalogue.unplaced,
        "missing_buildings": [
            b for name, split in splits.items() for b in BUILDINGS[name] if b not in split["buildings"]
        ],
        "splits": splits,
    }
    write_json(out / MANIFEST, manifest)
    return manifest


def describe(manifest: dict[str, Any], out: Path) -> str:
    counts = ", ".join(f"{split['views']} {name}" for name, split in manifest["splits"].items())
    lines = [f"Prepared {counts} views{' of rendered rooms' if manifest['rendered'] else ''} in {out}"]
    if manifest["skipped"]:
        lines.append(f"Skipped {manifest['skipped']} corrupt or incomplete views or files, listed in {out / SKIPPED}")
    if manifest["files_of_other_buildings"]:
        lines.append(f"Left out {manifest['files_of_other_buildings']} files that belong to no benchmark building.")
    if manifest["missing_buildings"] and not manifest["rendered"]:
        lines.append(f"Missing buildings: {' '.join(manifest['missing_buildings'])}")
    return "\n".join(lines)


def _chunks(views: Iterator[RawView], count: int) -> Iterator[list[RawView]]:
    while chunk := list(islice(views, count)):
        yield chunk


def _digest(settings: list[int], views: Iterable[RawView]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for view in views:
        digest.update(repr((view.key, sorted((kind, file.length) for kind, file in view.sources.items()))).encode())
    return digest.hexdigest()


def _claim(out: Path, plan: str) -> None:
    """Runs may be training on finished shards, so those are only ever rebuilt from the same input."""
    claim = out / "records" / "plan.json"
    if claim.is_file():
        if (out / MANIFEST).exists() and json.loads(claim.read_bytes()) != plan:
            raise UserError(
                f"{out} holds shards of other files or settings. Choose a new folder for --out, or delete it."
            )
    elif out.exists() and any(path.name != "records" for path in out.iterdir()):
        raise UserError(f"{out} holds other files. Choose a new folder for --out.")
    write_json(claim, plan)


def _shard(out: Path, size: int, job: Job) -> tuple[str, dict[str, Any]]:
    path = out / f"{job.split}-{job.number:05d}.tar"
    inputs = _digest([size], job.views)
    record_path = out / "records" / f"{path.stem}.json"
    if path.is_file() and record_path.is_file():
        record: dict[str, Any] = json.loads(record_path.read_bytes())
        if record["inputs"] == inputs and record["sha256"] == _file_digest(path):
            return job.split, record

    record = {"inputs": inputs, "index": [], "skipped": [], "rendered": False}
    spans = []
    with atomic(path) as stream, TarWriter(stream, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as writer:
        for view in job.views:
            packed = _pack(size, view)
            if isinstance(packed, str):
                record["skipped"].append(f"{view.key}: {packed}")
                continue
            start = writer.tarstream.offset
            writer.write({"__key__": view.key, **packed.members})
            spans.append((view.key, start, writer.tarstream.offset - start, packed.classes))
            record["rendered"] |= packed.rendered
    for key, offset, length, classes in spans:
        crc32 = zlib.crc32(Source(str(path), offset, length).read())
        record["index"].append((key, job.number, offset, length, crc32, classes))
    record["file"] = {"name": path.name, "views": len(spans), "bytes": path.stat().st_size}
    record["sha256"] = _file_digest(path)
    write_json(record_path, record)
    return job.split, record


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _pack(size: int, view: RawView) -> Packed | str:
    """A view's members, or why it has to be skipped."""
    if missing := [kind for kind in KINDS if kind not in view.sources]:
        return f"no file for {', '.join(missing)}"
    members = []
    classes = 0
    any_rendered = False
    for kind in KINDS:
        try:
            pixels, rendered = decode_png(view.sources[kind].read(), kind)
            if kind == "segment_semantic" and pixels.max() > LAST_CLASS:
                raise ValueError(f"it holds {pixels.max()}, and classes end at {LAST_CLASS}")
        except (OSError, SyntaxError, ValueError) as error:  # all three are Pillow's words for a broken PNG
            reason = "not a PNG" if "cannot identify" in str(error) else error
            return f"{kind} in {view.sources[kind].path} is corrupt: {reason}"
        pixels = resize_view(pixels, kind, size)
        if kind == "segment_semantic":
            classes = sum(1 << int(value) for value in np.flatnonzero(np.bincount(pixels.ravel())))
        members.append(encode_member(kind, pixels))
        any_rendered |= rendered
    return Packed(dict(members), classes, any_rendered)


def _write_index(out: Path, split: str, index: np.ndarray[Any, Any]) -> dict[str, Any]:
    stream = io.BytesIO()
    np.save(stream, index, allow_pickle=False)
    write_bytes(out / index_name(split), stream.getvalue())
    return {
        "views": len(index),
        "buildings": dict(sorted(Counter(key.partition(b"_")[0].decode() for key in index["key"]).items())),
        "views_with_class": {str(value): int((index["classes"] >> value & 1).sum()) for value in range(LAST_CLASS + 1)},
        "index_crc32": zlib.crc32(stream.getvalue()),
    }
