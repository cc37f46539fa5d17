"""A folder for each image, with a mask for each of its objects. Subfolders name the objects' classes."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import UNNAMED, Drawing, Drawings, name_key, number_names
from unidense_pl.labels.label import read_label
from unidense_pl.labels.listing import list_files
from unidense_pl.labels.rasters.formats import open_raster
from unidense_pl.labels.rasters.raster import Array, Size


class MaskFolder(Drawing):
    def __str__(self) -> str:
        return str(self.file)

    def paint(self, size: Size) -> Array:
        """Small objects lie on large ones."""
        canvas = np.zeros(size, np.int32)
        areas = [np.inf]  # of the background, and of each object so far
        for place, (_, file) in enumerate(self.shapes, 1):
            strength = read_label(file).pixels.max(2)
            if strength.shape != size:
                raise UserError(f"{file} has another size than {self.shapes[0][1]}. Give an image's masks one size.")
            inside = strength > strength.max() / 2
            areas.append(inside.sum())
            canvas[inside] = np.where(np.array(areas)[canvas[inside]] > areas[-1], place, canvas[inside])
        return canvas


def read_mask_folders(folders: Mapping[Path, Path]) -> Drawings:
    """One drawing for each image, in their order."""
    masks = {image: list_files(folder) for image, folder in folders.items()}
    classes = {
        file: UNNAMED if file.parent == folders[image] else file.parent.name
        for image, files in masks.items()
        for file in files
    }
    names, ids, remarks = number_names(classes.values())
    drawings = []
    for image, files in masks.items():
        shapes = [(ids[name_key(classes[file])], file) for file in files]
        size = open_raster(files[0] if files else image).size
        drawings.append(MaskFolder(folders[image], PurePosixPath(image.name), size, shapes, names, 0))
    return Drawings(drawings, remarks)
