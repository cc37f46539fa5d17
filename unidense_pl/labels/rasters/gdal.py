"""What rasterio reads for us: an image's place on the ground, and windows of large files."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unidense_pl.labels.rasters.raster import Array, Place, Raster, Window, reading

CACHE_BYTES = 2**28  # GDAL would take a twentieth of the machine's memory
METRES_PER_DEGREE = 111_320
# Each file is opened as the format of its suffix, since some of GDAL's others can point to further files or hosts.
DRIVERS = {".tif": "GTiff", ".tiff": "GTiff", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jp2": "JP2OpenJPEG"}


@contextmanager
def gdal() -> Iterator[Any]:
    """rasterio, which is slow to import."""
    import rasterio

    ungeoreferenced = rasterio.errors.NotGeoreferencedWarning
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES), warnings.catch_warnings(action="ignore", category=ungeoreferenced):
        yield rasterio


def open_dataset(path: Path, page_offset: int | None = None) -> Any:
    """`page_offset` says where in a TIFF the page starts, if it is not the first."""
    name = path.absolute() if page_offset is None else f"GTIFF_DIR:off:{page_offset}:{path.absolute()}"
    with gdal() as rasterio:
        return rasterio.open(name, driver=DRIVERS[path.suffix.lower()])


class WindowedPixels:
    """The bands of one or more datasets of equal size; or with `mask`, where the first one has data."""

    def __init__(self, name: str, datasets: Sequence[Any], mask: bool = False) -> None:
        self.name = name
        self.datasets = datasets
        self.mask = mask
        self.shape = *datasets[0].shape, 1 if mask else sum(dataset.count for dataset in datasets)
        self.dtype = np.dtype(np.uint8 if mask else datasets[0].dtypes[0])

    def __getitem__(self, window: Window, /) -> Array:
        rows, columns = (range(side)[part] for side, part in zip(self.shape, window, strict=False))
        bounds = (rows.start, rows.stop), (columns.start, columns.stop)
        options = {"window": bounds, "out_shape": (len(rows), len(columns))}
        with reading(self.name), gdal():
            if self.mask:
                return self.datasets[0].read_masks(1, **options)[..., None]
            return np.concatenate([dataset.read(**options) for dataset in self.datasets]).transpose(1, 2, 0)


def has_sidecar(path: Path) -> bool:
    """Whether a world file or GDAL's own lies beside it, as they do for maps in PNG and JPEG."""
    suffix = path.suffix.lower()
    if suffix not in DRIVERS:
        return False
    endings = f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld", f"{path.suffix}.aux.xml"
    names = [path.stem + spelling for ending in endings for spelling in (ending, ending.upper())]
    return any(os.path.exists(path.with_name(name)) for name in names)  # noqa: PTH110 (a name may be too long)


def placed(raster: Raster, path: Path) -> Raster:
    """With the place, pixel size and nodata value that its file or a sidecar gives."""
    with gdal(), open_dataset(path) as dataset:
        points, points_crs = dataset.gcps
        transform = None if dataset.transform.is_identity else dataset.transform
        place = Place(dataset.crs or points_crs, transform, points or None, dataset.rpcs)
        raster = replace(raster, nodata=dataset.nodata)
        if transform is None and not points and not dataset.rpcs:
            return raster
        return replace(raster, place=place, pixel_size=_pixel_size(dataset) or raster.pixel_size)


def _pixel_size(dataset: Any) -> tuple[float, float] | None:
    crs = dataset.crs
    if not crs or dataset.transform.is_identity:
        return None
    across, down = dataset.res
    if crs.is_projected:
        _, metres = crs.linear_units_factor
        return down * metres, across * metres
    if crs.is_geographic:
        _, latitude = dataset.xy(dataset.height // 2, dataset.width // 2)
        return down * METRES_PER_DEGREE, across * METRES_PER_DEGREE * abs(math.cos(math.radians(latitude)))
    return None
