"""GeoJSON: polygons on the ground, for georeferenced images; or in pixels, as QuPath exports them."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import Drawing, Drawings, counted, name_key, number_names, parsing
from unidense_pl.labels.label import Label
from unidense_pl.labels.rasters.gdal import gdal
from unidense_pl.labels.rasters.raster import Array, Raster, Size, Window

CLASS_PROPERTIES = "class", "classification", "class_name", "classname", "label", "category", "class_id"
UNNAMED = "object"
DEGREES = "OGC:CRS84"


class Area(NamedTuple):
    rings: list[Array]  # the outline and then its holes, each as [points, 2]
    crs: str | None  # as its file names it


class GeoDrawing(Drawing):
    def on(self, image: Raster) -> Drawing:
        with parsing(self):
            return self._cut_to(image.size, self._in_pixels(image))

    def draw_within(self, window: Window) -> Label:
        rows, columns = window
        corner = columns.start, rows.start
        shifted = [(number, [ring - corner for ring in area.rings]) for number, area in self.shapes]
        return self._cut_to((rows.stop - rows.start, columns.stop - columns.start), shifted).draw()

    def _cut_to(self, size: Size, polygons: list[tuple[float, list[Array]]]) -> Drawing:
        """With only the shapes that touch an image of that size, and small ones on top."""
        height, width = size
        moved = [(number, Area(rings, None)) for number, rings in polygons]
        inside = [
            (number, area)
            for number, area in moved
            if (area.rings[0].max(0) > 0).all() and (area.rings[0].min(0) < (width, height)).all()
        ]
        inside.sort(key=lambda shape: -_area(shape[1].rings[0]))
        return replace(self, size=size, shapes=inside)

    def _in_pixels(self, image: Raster) -> list[tuple[float, list[Array]]]:
        if not self.shapes:
            return []
        rings = [ring for _, area in self.shapes for ring in area.rings]
        points = np.concatenate(rings)
        crs = self.shapes[0][1].crs
        could_be_degrees = bool((abs(points) <= (180, 90)).all())
        place = image.place
        if place is None or place.transform is None:
            if crs or place is not None or (could_be_degrees and np.ptp(points, axis=0).max() < 1):
                raise UserError(f"{self.file} holds places on the ground, but {image.name} has no map transform.")
        else:
            crs = crs or (DEGREES if could_be_degrees else None)
            x, y = points.T
            if crs and place.crs:
                x, y = _projected(crs, place.crs, x, y)
            points = np.column_stack(~place.transform @ (x, y))
        parts = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
        return [(number, [next(parts) for _ in area.rings]) for number, area in self.shapes]

    def paint(self, size: Size) -> Array:
        canvas = np.zeros(size, np.int32)
        if not self.shapes:
            return canvas
        polygons = ({"type": "Polygon", "coordinates": [ring.tolist() for ring in a.rings]} for _, a in self.shapes)
        with gdal():
            from rasterio.features import rasterize

            return rasterize(zip(polygons, range(1, len(self.shapes) + 1), strict=True), out=canvas)


def _projected(source: str, target: Any, x: Array, y: Array) -> tuple[Array, Array]:
    with gdal() as rasterio:
        from rasterio._err import CPLE_BaseError
        from rasterio.warp import transform

        # Only by its authority and code, since GDAL would also follow a name that is a path or an address.
        words = [word for word in source.replace("/", ":").split(":") if word]
        authority = next((word for word in words if word.upper() in ("EPSG", "ESRI")), "OGC")
        try:
            moved = transform(rasterio.CRS.from_authority(authority.upper(), words[-1]), target, x, y)
        except CPLE_BaseError as error:
            raise ValueError(f"its places cannot be put on the image's map ({error})") from error
    return np.array(moved[0]), np.array(moved[1])


def _area(ring: Array) -> float:
    x, y = ring.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


def read_geojson(contents: dict[Path, Any], folder: Path) -> Drawings:
    named: dict[Path, list[tuple[str, Area]]] = {}
    shapeless = []
    for file, content in contents.items():
        named[file] = []
        with parsing(file):
            crs = (content.get("crs") or {}).get("properties", {}).get("name")
            for number, feature in enumerate(content.get("features", [content]), 1):
                polygons = _polygons(feature.get("geometry"))
                name = _class_name(feature.get("properties") or {})
                named[file] += [(name, Area(rings, crs)) for rings in polygons]
                if not polygons:
                    shapeless.append(f"feature {number} in {file}")
    if shapeless and not any(named.values()):
        raise UserError(f"{shapeless[0]} is no polygon, nor are the others. Give lines and points a buffer in a GIS.")
    names, ids, remarks = number_names(name for areas in named.values() for name, _ in areas)
    drawings = []
    for file, areas in named.items():
        shapes = [(ids[name_key(name)], area) for name, area in areas]
        drawings.append(GeoDrawing(file, PurePosixPath(file.relative_to(folder).as_posix()), None, shapes, names, 0))
    return Drawings(drawings, remarks + counted(shapeless, "Features left out, being lines, points or empty"))


def _polygons(geometry: dict[str, Any] | None) -> list[list[Array]]:
    if geometry is None:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    listed = {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}.get(geometry["type"], [])
    polygons = [[np.array([point[:2] for point in ring], float) for ring in rings] for rings in listed if rings]
    if not all(len(ring) >= 3 and np.isfinite(ring).all() for rings in polygons for ring in rings):
        raise ValueError("a polygon has fewer than three points, or one that is not a number")
    return [[np.vstack([ring, ring[:1]]) for ring in rings] for rings in polygons]


def _class_name(properties: dict[str, Any]) -> str:
    given = {key.casefold(): value for key, value in properties.items() if value not in (None, "")}
    value = next((given[key] for key in CLASS_PROPERTIES if key in given), UNNAMED)
    return str(value["name"] if isinstance(value, dict) else value)
