"""From labels of objects, in any of their forms, to labels of zones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import BACKGROUND, UNNAMED, name_key
from unidense_pl.labels.encodings import LEAST_SHARE, ObjectEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.mask_classes import Code, known_pixels
from unidense_pl.labels.objects import SPECK, at_edge, classes_of, objects_in_mask, zones_of
from unidense_pl.labels.rasters.raster import Array
from unidense_pl.labels.storage import Form

RIM = "rim"
MOST_CLASSES = 254  # with the background and the rim, a zone's number fits a byte
SMALL = 0.1  # the quantile of a class's areas at which its objects count as small
MANY = 20  # objects in a label
LEAST_AREA = 3  # in pixels, of the median one among so many


@dataclass(frozen=True)
class Zoning:
    form: Form
    ignored: Sequence[Code]
    classes: dict[int, str]  # by their ids in drawings. Masks have only one

    @classmethod
    def of(cls, labels: Sequence[Label], form: Form, ignored: Sequence[Code]) -> "Zoning":
        names = labels[0].names
        if names is None:
            if lossy := [label.name for label in labels if label.lossy]:
                raise UserError(f"{lossy[0]} is in a lossy format, which blurs objects' ids. Save it as PNG or TIFF.")
            return cls(form, ignored, {1: UNNAMED})
        used = {int(n) for label in labels for n in np.unique(label.pixels[known_pixels(label.pixels, ignored)])}
        classes = {number: names[number] for number in sorted(used) if name_key(names[number]) != BACKGROUND}
        if len(classes) > MOST_CLASSES:
            raise UserError(f"the objects have {len(classes)} classes, and the limit is {MOST_CLASSES}.")
        return cls(form, ignored, classes or {1: UNNAMED})

    def __call__(self, label: Label) -> Label:
        pixels = self.form.conform(label)
        known = known_pixels(pixels, self.ignored)
        if label.objects is None:
            ids = objects_in_mask(pixels, known)
            numbers = (ids > 0).astype(np.uint8)
        else:
            numbers = np.zeros(known.shape, np.uint8)
            for number, drawn in enumerate(self.classes, 1):
                numbers[pixels[..., 0] == drawn] = number
            ids = np.where(numbers > 0, label.objects, 0)
        zones = zones_of(ids, numbers, rim=len(self.classes) + 1)
        zones[~known] = np.nan
        return Label(label.name, zones[..., None], objects=ids.astype(np.int32))

    def encoding(self, labels: Sequence[Label]) -> ObjectEncoding:
        names = [BACKGROUND, *self.classes.values(), RIM]
        pixels = np.zeros(len(names))
        areas = defaultdict(list)  # of each class's objects, over the median in their image
        for label in map(self, labels):
            assert label.objects is not None
            zones = label.pixels[..., 0]
            pixels += np.bincount(zones[~np.isnan(zones)].astype(int), minlength=len(names))
            _check_plausible(label.name, label.objects)
            for number, area in _relative_areas(label.objects, zones, rim=len(names) - 1):
                areas[number].append(area)
        shares = (pixels / pixels.sum()).clip(min=LEAST_SHARE).tolist()
        speck = min([SPECK, *(float(np.quantile(own, SMALL, method="lower")) / 2 for own in areas.values())])
        return ObjectEncoding([[number] for number in range(len(names))], shares, names=names, speck=speck)


def _check_plausible(name: str, ids: Array) -> None:
    areas = np.bincount(ids.ravel())[1:]
    areas = areas[areas > 0]
    if len(areas) > MANY and np.median(areas) < LEAST_AREA:
        raise UserError(f"most objects in {name} would be single pixels. Save it without smoothing at its edges.")
    if len(areas) > 2 and ids.all() and areas.max() > ids.size / 2:
        raise UserError(f"{name} has no 0 or black, and one value fills most of it. Make its background 0 or black.")


def _relative_areas(ids: Array, zones: Array, rim: int) -> Iterator[tuple[int, float]]:
    """Each object's class and area, but for those that the image's edge cuts."""
    areas = np.bincount(ids.ravel())
    present = np.unique(ids[ids > 0])
    typical = np.median(areas[present]) if len(present) else 1
    classes = classes_of(ids, np.nan_to_num(zones).astype(np.uint8), rim)
    for number in np.setdiff1d(present, at_edge(ids)):
        yield int(classes[number]), areas[number] / typical
