"""From labels of objects, in any of their forms, to labels of zones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import BACKGROUND, UNNAMED, name_key
from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.mask_classes import Code, known_pixels
from unidense_pl.labels.objects import objects_in_mask, zones_of
from unidense_pl.labels.storage import Form

RIM = "rim"
MOST_CLASSES = 254  # with the background and the rim, a zone's number fits a byte
LEAST_SHARE = 1e-4  # a rarer zone counts as this common, which bounds its weight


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
        for label in labels:
            zones = self(label).pixels
            pixels += np.bincount(zones[~np.isnan(zones)].astype(int), minlength=len(names))
        shares = (pixels / pixels.sum()).clip(min=LEAST_SHARE)
        return ObjectEncoding([[number] for number in range(len(names))], shares.tolist(), names=names)
