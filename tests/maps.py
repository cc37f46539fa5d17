"""Georeferenced files, as GDAL writes them."""

import numpy as np
import rasterio


def write_map(path, pixels, pixel=0.5, crs=32633, corner=(500_000, 5_000_000), **options):
    pixels = np.atleast_3d(pixels)
    height, width, count = pixels.shape
    transform = rasterio.Affine(pixel, 0, corner[0], 0, -pixel, corner[1])
    place = {"crs": rasterio.CRS.from_epsg(crs), "transform": transform}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **place, **options) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return path
