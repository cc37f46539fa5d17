"""GeoJSON: polygons on the ground, for georeferenced images; or in pixels, as QuPath exports them."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import (
    UNNAMED,
    Drawing,
    Drawings,
    counted,
    keep_ids,
    name_key,
    number_names,
    parsing,
)
from unidense_pl.labels.label import Label
from unidense_pl.labels.rasters.gdal import gdal
from unidense_pl.labels.rasters.raster import Array, Raster, Size, Window

CLASS_PROPERTIES = "class", "classification", "class_name", "classname", "label", "category", "class_id"
DEGREES = "OGC:CRS84"


class Area(NamedTuple):
    rings: list[Array]  # the outline and then its holes, each as [points, 2]
    crs: str | None  # as its file names it


@dataclass(frozen=True, eq=False)
class GeoDrawing(Drawing):
    # The shapes' rings and bounding boxes in each CRS that an image has had. One file may serve a thousand images.
    projections: dict[Any, tuple[list[list[Array]], Array]] = field(default_factory=dict)

    def on(self, image: Raster) -> Drawing:
        if not self.shapes:
            return replace(self, size=image.size)
        place = image.place
        if place is None or place.transform is None:
            if place is not None or self._is_on_the_ground():
                raise UserError(f"{self.file} holds places on the ground, but {image.name} has no map transform.")
            return self._cut_to(image.size, [(number, area.rings) for number, area in self.shapes])
        with parsing(self):
            if place.crs not in self.projections:
                self.projections[place.crs] = self._projected(place.crs)
        polygons, boxes = self.projections[place.crs]
        height, width = image.size
        corners = np.column_stack(place.transform @ (np.array([0, width, 0, width]), np.array([0, 0, height, height])))
        near = (boxes[:, 1] >= corners.min(0)).all(1) & (boxes[:, 0] <= corners.max(0)).all(1)
        to_pixels = ~place.transform
        moved = [
            (self.shapes[index][0], [np.column_stack(to_pixels @ tuple(ring.T)) for ring in polygons[index]])
            for index in np.flatnonzero(near)
        ]
        return self._cut_to(image.size, moved)

    def draw_within(self, window: Window) -> Label:
        rows, columns = window
        corner = columns.start, rows.start
        shifted = [(number, [ring - corner for ring in area.rings]) for number, area in self.shapes]
        return self._cut_to((rows.stop - rows.start, columns.stop - columns.start), shifted).draw()

    def _cut_to(self, size: Size, polygons: list[tuple[float, list[Array]]]) -> Drawing:
        """With only the polygons, in pixels, that touch an image of that size, and small ones on top."""
        inside = [
            (number, Area(rings, None))
            for number, rings in polygons
            if (rings[0].max(0) > 0).all() and (rings[0].min(0) < size[::-1]).all()
        ]
        inside.sort(key=lambda shape: -_area(shape[1].rings[0]))
        return replace(self, size=size, shapes=inside, projections={})

    def _is_on_the_ground(self) -> bool:
        points = np.concatenate([area.rings[0] for _, area in self.shapes])
        return bool(self.shapes[0][1].crs or (_could_be_degrees(points) and np.ptp(points, axis=0).max() < 1))

    def _projected(self, target: Any) -> tuple[list[list[Array]], Array]:
        polygons = []
        for crs, group in groupby((area for _, area in self.shapes), key=lambda area: area.crs):
            areas = list(group)
            rings = [ring for area in areas for ring in area.rings]
            points = np.concatenate(rings)
            source = crs or (DEGREES if _could_be_degrees(points) else None)
            if source and target:
                points = np.column_stack(_project(source, target, *points.T))
            parts = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
            polygons += [[next(parts) for _ in area.rings] for area in areas]
        return polygons, np.array([(rings[0].min(0), rings[0].max(0)) for rings in polygons])

    def paint(self, size: Size) -> Array:
        canvas = np.zeros(size, np.int32)
        if not self.shapes:
            return canvas
        polygons = ({"type": "Polygon", "coordinates": [ring.tolist() for ring in a.rings]} for _, a in self.shapes)
        with gdal():
            from rasterio.features import rasterize

            return rasterize(zip(polygons, range(1, len(self.shapes) + 1), strict=True), out=canvas)


def _could_be_degrees(points: Array) -> bool:
    return bool((abs(points) <= (180, 90)).all())


def _project(source: str, target: Any, x: Array, y: Array) -> tuple[Array, Array]:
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


def read_geojson(contents: dict[Path, Any], folder: Path, layers: bool) -> Drawings:
    """With `layers`, the files make one drawing, and a file's name is the class of its features that have none."""
    named: dict[Path, list[tuple[str, Area]]] = {}
    shapeless = []
    unread: set[str] = set()
    for file, content in contents.items():
        areas = named.setdefault(next(iter(contents)) if layers else file, [])
        with parsing(file):
            crs = (content.get("crs") or {}).get("properties", {}).get("name")
            for number, feature in enumerate(content.get("features", [content]), 1):
                polygons = _polygons(feature.get("geometry"))
                properties = feature.get("properties") or {}
                name = _class_name(properties)
                if name is None:
                    unread |= properties.keys()
                    name = file.stem if layers and len(contents) > 1 else UNNAMED
                areas += [(name, Area(rings, crs)) for rings in polygons]
                if not polygons:
                    shapeless.append(f"feature {number} in {file}")
    if shapeless and not any(named.values()):
        raise UserError(f"{shapeless[0]} is no polygon, nor are the others. Give lines and points a buffer in a GIS.")

    used = {name for areas in named.values() for name, _ in areas}
    background = 0
    if used and all(name.isdecimal() for name in used):
        names, _, background, remarks = keep_ids({int(name): name for name in used}, set(map(int, used)))
        ids = {name: float(name) for name in used}
    else:
        names, ids, remarks = number_names(used)
    if unread:
        listed = ", ".join(sorted(unread)[:8])
        remarks.append(f"Some features have no property `class`. If one of {listed} holds their class, rename it so.")
    drawings = []
    for file, areas in named.items():
        shapes = [(ids[name_key(name)], area) for name, area in areas]
        image = PurePosixPath(file.relative_to(folder).as_posix())
        drawings.append(GeoDrawing(file, image, None, shapes, names, background))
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


def _class_name(properties: dict[str, Any]) -> str | None:
    given = {key.casefold(): value for key, value in properties.items() if value not in (None, "")}
    value = next((given[key] for key in CLASS_PROPERTIES if key in given), None)
    if isinstance(value, dict):
        return str(value.get("name") or ": ".join(value["names"]))
    return None if value is None else str(value).removesuffix(".0")
