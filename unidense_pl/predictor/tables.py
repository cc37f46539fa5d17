"""The tables that `predict` writes. Each covers all of its folder's predictions, those of earlier calls too."""

import csv
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, count
from pathlib import Path

from unidense_pl.files import atomic_path
from unidense_pl.labels.matching import listed
from unidense_pl.predictor.measurements import Row
from unidense_pl.predictor.output_folder import EARLIER, OutputFolder
from unidense_pl.predictor.trust import Trust
from unidense_pl.spreadsheets import inert

SUMMARY = "summary.csv"
OBJECTS = "objects.csv"
TRUST_COLUMNS = "image", "unfamiliar", "familiarity", "confidence"


class Tables:
    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder
        self.columns: list[str] = []
        self.rows: list[list[str]] = []
        self.unfamiliar: list[tuple[float, Path]] = []
        self.object_columns: list[str] = []
        self.object_rows = tempfile.SpooledTemporaryFile(2**24, "w+", encoding="utf-8", newline="")  # noqa: SIM115

    def add(self, source: Path, trust: Trust, figures: Row) -> None:
        flag = None if trust.familiarity is None else int(trust.is_unfamiliar)
        self.columns = [*TRUST_COLUMNS, *figures]
        cells = self.folder.name_of(source), flag, trust.familiarity, trust.confidence, *figures.values()
        self.rows.append(list(map(_cell, cells)))
        if trust.is_unfamiliar:
            self.unfamiliar.append((trust.familiarity or 0, source))

    def add_objects(self, source: Path, columns: Mapping[str, Sequence[object]]) -> None:
        self.object_columns = ["image", *columns]
        name = self.folder.name_of(source)
        rows = zip(*columns.values(), strict=True)
        csv.writer(self.object_rows).writerows(map(_cell, (name, *row)) for row in rows)

    def write(self) -> None:
        with self.object_rows:
            if not self.rows:
                return
            fresh = {row[0] for row in self.rows}
            stays = cache(lambda image: image not in fresh and self._is_there(image))
            earlier = [row for row in self._earlier_rows(SUMMARY) if stays(row[0])]
            self._replace(SUMMARY, self.columns, sorted([*earlier, *self.rows], key=_trustworthiness))
            if self.object_columns:
                earlier_objects = (row for row in self._earlier_rows(OBJECTS) if stays(row[0]))
                self.object_rows.seek(0)
                self._replace(OBJECTS, self.object_columns, chain(earlier_objects, csv.reader(self.object_rows)))
            else:
                self.folder.remove_own(self.folder.out / OBJECTS)

    def warnings(self) -> list[str]:
        if not self.unfamiliar:
            return []
        sources = [source for _, source in sorted(self.unfamiliar)]
        return [f"Unlike the support images, so check their predictions: {listed(sources)}"]

    def _is_there(self, cell: str) -> bool:
        return any(map(self.folder.has_prediction, {cell, cell.removeprefix("'")}))

    def _earlier_rows(self, name: str) -> Iterator[list[str]]:
        path = self.folder.out / name
        if self.folder.ledger.is_this_tasks(path):
            with path.open(encoding="utf-8", newline="") as stream:
                rows = csv.reader(stream)
                next(rows)
                yield from rows

    def _replace(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        path = self.folder.out / name
        with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows(chain([columns], rows))
            if self.folder.ledger.is_users(path):
                self._set_aside(path)
        self.folder.ledger.enter(path)

    def _set_aside(self, path: Path) -> None:
        places = (self.folder.out / EARLIER / f"{path.stem}-{number}{path.suffix}" for number in count(1))
        aside = next(place for place in places if not place.exists())
        aside.parent.mkdir(exist_ok=True)
        path.rename(aside)
        self.folder.remarks.note(f"not as predict left it, so moved to {aside}", path)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}" if abs(value) >= 1000 else f"{value:.6g}"
    return "" if value is None else str(inert(value)).encode(errors="replace").decode()


def _trustworthiness(row: Sequence[str]) -> tuple[bool, float, str]:
    """A task can be confident of what it has never seen, so among the unfamiliar that does not count."""
    image, unfamiliar, familiarity, confidence = row[: len(TRUST_COLUMNS)]
    if unfamiliar == "1":
        return False, float(familiarity), image
    return True, float(familiarity or 1) * float(confidence or 1), image
