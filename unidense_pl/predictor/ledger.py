"""Which text files in a folder are still as `predict` wrote them. Unlike pictures, they have no place for a mark."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from unidense_pl.files import write_json

NAME = ".unidense-pl.ledger.json"


class Ledger:
    def __init__(self, folder: Path, task: str) -> None:
        self.folder = folder
        self.task = task
        self.entries: dict[str, list[str]] = {}  # each file's task and checksum
        with suppress(OSError, ValueError, TypeError):  # without it, every file counts as a user's and is kept
            self.entries = dict(json.loads((folder / NAME).read_bytes()))

    def is_users(self, path: Path) -> bool:
        """Whether someone else wrote or changed what is there."""
        if not os.path.lexists(path):
            return False
        return not path.is_file() or self.entries.get(self._key(path), [])[1:] != [_checksum(path)]

    def is_this_tasks(self, path: Path) -> bool:
        return path.is_file() and self.entries.get(self._key(path)) == [self.task, _checksum(path)]

    def enter(self, path: Path) -> None:
        self.entries[self._key(path)] = [self.task, _checksum(path)]

    def save(self) -> None:
        write_json(self.folder / NAME, self.entries)

    def _key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def is_table(path: Path) -> bool:
    """Of some earlier `predict`."""
    return path.suffix == ".csv" and path.with_name(NAME).exists()


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
