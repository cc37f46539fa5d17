"""Which files `predict` reads and writes, so that its folder holds one task's results and nobody's work is lost."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from unidense_pl.errors import UserError
from unidense_pl.labels.listing import list_files, list_images, other_files
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.predictor.interface import Remarks
from unidense_pl.predictor.ledger import Ledger, is_table
from unidense_pl.predictor.output_files import is_unchanged, needs_geotiff, read_mark

PREVIEWS = "previews"
PROBABILITIES = "probabilities"
CUTOUTS = "cutouts"
POLYGONS = "polygons"
EARLIER = "earlier"
SUFFIXES = ".png", ".tif"


class Extras(NamedTuple):
    """What is written beside labels, previews and tables."""

    probabilities: bool = False
    polygons: bool = False
    cutout: bool = False


class Targets(NamedTuple):
    labels: dict[str, Path]  # for each suffix, of which an image gets one
    preview: Path
    probabilities: Path
    cutout: Path
    polygons: dict[str, Path]

    def files(self) -> list[Path]:
        """Those that carry a mark."""
        return [*self.labels.values(), self.preview, self.probabilities, self.cutout]


class OutputFolder:
    """Everything that can be is checked before the first file is written. `suffix` is that of an ordinary image."""

    def __init__(self, images: Path, out: Path, task: str, suffix: str, extras: Extras) -> None:
        self.out = out
        self.task = task
        self.extras = extras
        self.remarks = Remarks()
        self.ledger = Ledger(out, task)
        self.root = root = images if images.is_dir() else images.parent
        if images.is_dir() and out.resolve() == root.resolve():
            raise UserError(f"predictions would mix with the images in {root}. Choose another folder for --out.")
        sources, others = list_images(images)
        others = [path for path in others if not is_table(path)]
        self.skipped = [other_files(others)] if others else []
        if images.is_dir():
            sources = self._without_predictions(sources, root)
        self.targets = {source: self._targets(source.relative_to(root)) for source in sources}
        self.inputs = {source.resolve() for source in sources}
        self._check_rivals()
        for source, targets in self.targets.items():
            self._check_replaceable(source, targets, suffix)
        self._check_other_tasks()

    def name_of(self, source: Path) -> str:
        return source.relative_to(self.root).as_posix()

    def has_prediction(self, name: str) -> bool:
        return any(path.exists() for path in self._targets(Path(name)).labels.values())

    def check_free(self, path: Path) -> None:
        if self._is_foreign(path):
            raise UserError(f"{path} exists and is not an earlier prediction. Choose another folder for --out.")

    def check_untouched(self, source: Path) -> None:
        """That nobody has corrected this image's earlier prediction."""
        targets = self.targets[source]
        for path in self._earlier([*targets.labels.values(), targets.cutout]):
            mark = read_mark(path)
            if mark and mark.pixels and not is_unchanged(path, mark):
                raise UserError(f"{path} was changed after it was predicted, so it is kept. Move it to predict anew.")

    def make_way(self, source: Path) -> None:
        """Labels that have no checksum may have been corrected, so they are moved and not replaced."""
        for path in self._earlier(self.targets[source].labels.values()):
            mark = read_mark(path)
            if mark and not mark.pixels:
                aside = self.out / EARLIER / path.relative_to(self.out)
                if aside.exists():
                    raise UserError(f"{path} is from an earlier release and may have been corrected. Move it.")
                aside.parent.mkdir(parents=True, exist_ok=True)
                path.rename(aside)
                self.remarks.note(f"from an earlier release, so moved to {self.out / EARLIER}", path)

    def remove_outdated(self, source: Path, written: list[Path], unchanged: bool) -> None:
        """The image's other files. They stay if the same task has given it the same labels again."""
        for path in self._earlier(self.targets[source].files()):
            mark = None if path in written else read_mark(path)
            if mark and not (unchanged and mark.task == self.task):
                path.unlink()
                self.remarks.note("removed, being of an earlier prediction", path)
        for path in self.targets[source].polygons.values():
            if not unchanged and path not in written:
                self.remove_own(path)

    def remove_own(self, path: Path) -> None:
        """A text file of an earlier prediction, unless someone has changed it."""
        if path.exists() and not self.ledger.is_users(path):
            path.unlink()
            self.remarks.note("removed, being of an earlier prediction", path)

    def _earlier(self, paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if os.path.lexists(path) and path.resolve() not in self.inputs]

    def _without_predictions(self, sources: list[Path], root: Path) -> list[Path]:
        """Unless predictions are all that there is, as when one task's results go into another."""
        predictions = {source for source in sources if read_mark(source)}
        if len(predictions) == len(sources):
            extras = PREVIEWS, PROBABILITIES, CUTOUTS, EARLIER
            predictions = {
                source
                for source in sources
                if source.relative_to(root).parts[0] in extras or source.resolve().is_relative_to(self.out.resolve())
            }
        if predictions:
            self.skipped.append(f"Left out {len(predictions)} files that predict wrote, such as {min(predictions)}.")
        return [source for source in sources if source not in predictions]

    def _targets(self, name: Path) -> Targets:
        labels = {suffix: self.out / name.with_suffix(suffix) for suffix in SUFFIXES}
        preview = self.out / PREVIEWS / name.with_suffix(".png")
        probabilities = self.out / PROBABILITIES / name.with_suffix(".tif")
        cutout = self.out / CUTOUTS / name.with_suffix(".png")
        polygons = {suffix: self.out / POLYGONS / name.with_suffix(suffix) for suffix in (".json", ".geojson")}
        return Targets(labels, preview, probabilities, cutout, polygons)

    def _check_rivals(self) -> None:
        owners: dict[str, Path] = {}
        for source, targets in self.targets.items():
            for target in targets.files():
                rival = owners.setdefault(str(target).casefold(), source)  # some file systems ignore case
                if rival != source:
                    raise UserError(f"{rival} and {source} would both be predicted as {target}. Rename one.")

    def _check_replaceable(self, source: Path, targets: Targets, suffix: str) -> None:
        if any(map(self._is_foreign, targets.labels.values())):
            self.check_free(targets.labels[".tif" if needs_geotiff(open_raster(source)) else suffix])
        self.check_free(targets.preview)
        if self.extras.probabilities:
            self.check_free(targets.probabilities)
        if self.extras.cutout:
            self.check_free(targets.cutout)

    def _is_foreign(self, path: Path) -> bool:
        return os.path.lexists(path) and (path.resolve() in self.inputs or not read_mark(path))

    def _check_other_tasks(self) -> None:
        """Those of other images would stay, and pass for this task's."""
        own = {path for targets in self.targets.values() for path in targets.files()}
        previews = list_files(self.out / PREVIEWS, SUFFIXES)
        folders = {self.out, *(self.out / path.parent.relative_to(self.out / PREVIEWS) for path in previews)}
        labels = [path for folder in sorted(folders) for path in sorted(folder.glob("*"))]
        for path in [*labels, *list_files(self.out / PROBABILITIES, SUFFIXES)]:
            mark = None if path in own else read_mark(path)
            if mark and mark.task not in (None, self.task) and path.resolve() not in self.inputs:
                raise UserError(
                    f"{self.out} holds another task's predictions for other images, such as {path}. "
                    "Choose another folder for --out, or remove them."
                )
