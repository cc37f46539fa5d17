"""All that `predict` writes for one image, from one walk over the parts of its prediction."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from torch import Tensor

from unidense_pl.files import write_bytes
from unidense_pl.labels.encodings import ClassEncoding, Encoding, ObjectEncoding, ValueEncoding, show
from unidense_pl.labels.objects import Objects
from unidense_pl.labels.rasters.raster import Array, Size, Window, nearest
from unidense_pl.predictor import polygons
from unidense_pl.predictor.cutouts import cut_out, opacity
from unidense_pl.predictor.measurements import Totals
from unidense_pl.predictor.object_table import object_columns
from unidense_pl.predictor.output_files import (
    Write,
    label_file,
    needs_geotiff,
    probability_file,
    read_mark,
    write_picture,
)
from unidense_pl.predictor.output_folder import OutputFolder
from unidense_pl.predictor.prediction import WHOLE, Prediction, id_type, probabilities_of
from unidense_pl.predictor.previews import paint, thumbnail
from unidense_pl.predictor.tables import Tables
from unidense_pl.progress import progress

PREVIEW_SIDE = 512


class ImageFiles:
    def __init__(self, folder: OutputFolder, source: Path, prediction: Prediction) -> None:
        self.folder = folder
        self.source = source
        self.prediction = prediction
        self.encoding = encoding = prediction.encoding
        self.raster = raster = prediction.scene.raster
        self.targets = folder.targets[source]
        self.extras = folder.extras
        if raster.is_large and (self.extras.polygons or self.extras.cutout):
            folder.remarks.note("too large to hold whole, so it has no polygons or cutout", source)
            self.extras = self.extras._replace(polygons=False, cutout=False)
        self.image = thumbnail(prediction.scene, PREVIEW_SIDE)
        channels = 1 if isinstance(encoding, ClassEncoding) else len(encoding.low)
        self.preview = np.empty((*self.image.shape[:2], channels), np.float32)
        self.totals = Totals(encoding, raster)
        needs_whole = isinstance(encoding, ObjectEncoding) or self.extras.polygons
        self.classes = np.empty(raster.size if needs_whole else (0, 0), np.uint8)
        self.alpha = np.empty(raster.size if self.extras.cutout else (0, 0), np.uint8)
        self.holed = False
        self.written: list[Path] = []

    def write(self, tables: Tables) -> None:
        marks = self._label_marks()
        objects = self._write_labels()
        shown = paint(self.encoding, self.preview, self.image)
        self._write_picture(self.targets.preview, np.hstack([self.image, shown]))
        if self.extras.cutout:
            self._write_picture(self.targets.cutout, cut_out(self.prediction.scene, self.alpha))
        if self.extras.polygons:
            self._write_polygons(objects)
        if self.holed and objects is None:
            nodata = show([self.encoding.nodata])
            self.folder.remarks.note(f"has pixels with no data, where its prediction holds {nodata}", self.source)
        self.folder.remove_outdated(self.source, self.written, unchanged=marks == self._label_marks())

        tables.add(self.source, self.prediction.trust, self.totals.row(objects))
        if objects is not None and isinstance(self.encoding, ObjectEncoding):
            tables.add_objects(self.source, object_columns(objects, self.encoding, self.prediction.scene))

    def _label_marks(self) -> list[object]:
        return list(map(read_mark, self.targets.labels.values()))

    def _write_labels(self) -> Objects | None:
        """Also the probabilities. Objects have no ids until all parts are there."""
        encoding = self.encoding
        objects = None
        with ExitStack() as files:
            write_labels = None if isinstance(encoding, ObjectEncoding) else self._label_file(files, encoding)
            write_planes = None
            if self.extras.probabilities and isinstance(encoding, ClassEncoding):
                path = self.targets.probabilities
                write_planes = files.enter_context(probability_file(path, self.raster, encoding, self.folder.task))
                self.written.append(path)
            for window, maps, decided, holes in self._parts():
                if write_labels:
                    write_labels(window, self.prediction.labels(decided, holes))
                if write_planes:
                    write_planes(window, probabilities_of(maps, holes))
            if isinstance(encoding, ObjectEncoding):
                objects = self._write_objects(files, encoding)
            self.folder.check_untouched(self.source)  # again, since a large image takes long
        return objects

    def _parts(self) -> Iterator[tuple[Window, Tensor, Array, Array | None]]:
        prediction = self.prediction
        options = {"unit": "pixel", "unit_scale": True, "disable": not prediction.tiled}
        with progress(None, self.source.name, math.prod(self.raster.size), **options) as bar:
            for window, maps in prediction.parts():
                decided = prediction.decide(maps)
                holes = prediction.holes(window)
                self.holed |= holes is not None
                self.totals.add(decided, holes)
                _sample_into(self.preview, self.raster.size, window, decided, holes)
                if self.classes.size:
                    self.classes[window] = decided[..., 0] if holes is None else decided[..., 0] * ~holes
                if self.alpha.size:
                    self.alpha[window] = opacity(self.encoding, maps, holes)
                yield window, maps, decided, holes
                bar.update(maps[0].numel())

    def _label_file(self, files: ExitStack, encoding: Encoding) -> Write:
        path = self.targets.labels[".tif" if needs_geotiff(self.raster) else encoding.suffix]
        self.folder.check_free(path)
        self.written.append(path)
        has_nodata = not isinstance(self.encoding, ObjectEncoding)
        opened = label_file(path, self.raster, encoding, self.folder.task, lambda: self.holed and has_nodata)
        return files.enter_context(opened)

    def _write_objects(self, files: ExitStack, encoding: ObjectEncoding) -> Objects:
        objects = encoding.objects(self.classes)
        count = len(objects.classes) - 1
        stored = ValueEncoding([0], [count], id_type(count))
        height, width = self.raster.size
        ids = objects.ids[..., None]
        self._label_file(files, stored)((slice(0, height), slice(0, width)), ids.astype(stored.dtype))
        self.preview = np.where(np.isnan(self.preview), np.nan, nearest(ids, self.preview.shape))
        return objects

    def _write_picture(self, path: Path, pixels: Array) -> None:
        write_picture(path, pixels, self.folder.task)
        self.written.append(path)

    def _write_polygons(self, objects: Objects | None) -> None:
        assert isinstance(self.encoding, ClassEncoding)
        on_map = polygons.is_map(self.raster)
        path = self.targets.polygons[".geojson" if on_map else ".json"]
        if self.folder.ledger.is_users(path):
            self.folder.remarks.note("not as predict left it, so kept and not written anew", path)
            return
        areas = polygons.areas_of(self.encoding, self.classes, objects, self.prediction.holes(WHOLE))
        content = polygons.geojson(areas, self.raster) if on_map else polygons.labelme(areas, self.source, path)
        write_bytes(path, json.dumps(content).encode())
        self.folder.ledger.enter(path)
        self.written.append(path)


def _sample_into(small: Array, size: Size, window: Window, decided: Array, holes: Array | None) -> None:
    """The pixels of a preview whose middles lie in this window of an image of that size."""
    targets = []
    sources = []
    for part, side, count in zip(window, size, small.shape, strict=False):
        middles = ((np.arange(count) + 0.5) * side / count).astype(int)
        inside = np.flatnonzero((middles >= part.start) & (middles < part.stop))
        targets.append(inside)
        sources.append(middles[inside] - part.start)
    sampled = decided[np.ix_(*sources)].astype(np.float32)
    if holes is not None:
        sampled[holes[np.ix_(*sources)]] = np.nan
    small[np.ix_(*targets)] = sampled
