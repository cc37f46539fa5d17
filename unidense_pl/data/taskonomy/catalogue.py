"""Finding the views of a Taskonomy download, in any of its layouts.

Taskonomy-tiny is about four million files, so the list lives in a temporary SQLite database rather than in memory.
"""

import hashlib
import os
import sqlite3
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from unidense_pl.data.taskonomy.files import FILE_NAME, KINDS, SPLIT_OF, kind_named
from unidense_pl.data.taskonomy.raw_view import RawView, Source
from unidense_pl.errors import UserError
from unidense_pl.progress import progress


class Catalogue:
    """Every benchmark file under `root`, joined on building, point and view."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(
                f"{root} is not a folder. Download Taskonomy there, or run `unidense-pl render --out {root}`."
            )
        self.problems: list[str] = []
        self.unplaced = 0
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (split, rank, key, kind, path, offset, length)")
        rows = progress(self._rows(root.absolute()), "listing", unit="file")
        self._database.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        self._database.execute("CREATE INDEX by_rank ON files (split, rank, key)")

    def count(self) -> int:
        return int(self._database.execute("SELECT count(DISTINCT key) FROM files").fetchone()[0])

    def views(self, split: str) -> Iterator[RawView]:
        """In an order that mixes the buildings and depends on nothing but the views' names."""
        rows = self._database.execute(
            # Where a file is there twice, as in a tar and beside it half unpacked, the longer copy comes last and wins.
            "SELECT key, kind, path, offset, length FROM files WHERE split = ? ORDER BY rank, key, length, path",
            [split],
        )
        for key, files in groupby(rows, lambda row: row[0]):
            yield RawView(key, {row[1]: Source(*row[2:]) for row in files})

    def _rows(self, root: Path) -> Iterator[tuple[str, int, str, str, str, int, int]]:
        for name, building, source in self._files(root):
            match = FILE_NAME.fullmatch(name)
            if match is None or (kind := kind_named(match["kind"])) not in KINDS:
                continue
            building = match["building"] or building
            if building not in SPLIT_OF:
                self.unplaced += 1
                continue
            key = f"{building}_{match['view']}"
            rank = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])
            yield SPLIT_OF[building], rank, key, kind, *source

    def _files(self, root: Path) -> Iterator[tuple[str, str, Source]]:
        seen = set()
        for folder, children, names in os.walk(root, onerror=self._note, followlinks=True):
            if (real := Path(folder).resolve()) in seen:  # a link that leads back up
                children.clear()
                continue
            seen.add(real)
            # Not the folders above, since /home/leonardo is no building.
            building = next((p for p in reversed(Path(folder).relative_to(root).parts) if p in SPLIT_OF), "")
            for name in names:
                path = Path(folder, name)
                try:
                    if name.endswith(".png"):
                        yield name, building, Source(str(path), 0, path.stat().st_size)
                    elif name.endswith(".tar") and not name.startswith("."):
                        yield from _members(path, next((w for w in path.stem.split("_") if w in SPLIT_OF), building))
                except (OSError, tarfile.TarError) as error:
                    self._note(f"{path}: {error}")

    def _note(self, problem: object) -> None:
        self.problems.append(str(problem))


def _members(path: Path, building: str) -> Iterator[tuple[str, str, Source]]:
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            if member.isfile():
                yield member.name.rpartition("/")[2], building, Source(str(path), member.offset_data, member.size)
