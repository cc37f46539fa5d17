"""Writing files so that a crash or a full disk never leaves half of one, and versioning what users keep."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from unidense_pl.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes replace `path` only once all of them are on the disk."""
    with atomic_path(path) as partial, partial.open("wb") as stream:
        yield stream


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """The same for a library that opens its file by name. Each writer has a partial file of its own."""
    # The file's own name may already be as long as names can be.
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Files written earlier are intact; "
            "put that right and run the same command again."
        ) from error
    finally:
        if partial.is_file():
            partial.unlink()


def remove_partials(folder: Path) -> None:
    """Those that a killed writer left. Nobody else may be writing there."""
    for path in folder.rglob(f".*.{'[0-9a-f]' * 8}.partial"):
        path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as stream:
        stream.write(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def check_format(header: Any, kind: str, version: int, source: object) -> None:
    """Refuse a file that is not of this `kind`, or that a later release wrote."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise UserError(f"{source} is not a {kind} file.")
    if header.get("version") not in range(1, version + 1):
        raise UserError(
            f"{source} has format version {header.get('version')}, and this release reads up to {version}. "
            "Upgrade unidense-pl."
        )
