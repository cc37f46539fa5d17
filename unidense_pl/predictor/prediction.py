"""One image's prediction, which is made part by part so that its memory does not grow with the image."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding, Encoding, ObjectEncoding
from unidense_pl.labels.rasters.raster import MAX_PIXELS, Array, Size, Window, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.tiling import Axis, blend
from unidense_pl.predictor.trust import Observation, Trust

WHOLE = slice(None), slice(None)
RIM_LEAD = 0.5  # in logits


class Prediction:
    """`output` is the model, for inputs of `input_size`, each of which shows `view` pixels of the image."""

    def __init__(
        self,
        scene: Scene,
        view: Size,
        input_size: Size,
        output: Callable[[Tensor], Observation],
        encoding: Encoding,
        device: torch.device,
    ) -> None:
        if isinstance(encoding, ObjectEncoding) and scene.raster.is_large:
            raise UserError(
                f"{scene.raster.name} is over the limit of {MAX_PIXELS // 10**6} megapixels or 1 GiB for objects. "
                "Cut it into parts."
            )
        self.scene = scene
        self.trust = Trust(isinstance(encoding, ClassEncoding))  # complete once all parts have been made
        self.view = view
        self.input_size = input_size
        self.output = output
        self.encoding = encoding
        self.device = device
        self.tiled = scene.size[0] > view[0] or scene.size[1] > view[1]
        self._input = None if self.tiled else scene.crop(WHOLE).tensor(input_size)
        self._maps: Tensor | None = None

    def run(self) -> Tensor:
        """The model's pass over an image that needs only one."""
        if self._maps is None:
            assert self._input is not None
            self._maps = self._decoded(self._input)
            self._input = None
        return self._maps

    def parts(self, size: Size | None = None) -> Iterator[tuple[Window, Tensor]]:
        """Logits, or values in [0, 1], as [channels, rows, columns] of the image at its own size or at `size`."""
        down, across = map(Axis, self.scene.size, self.view, size or self.scene.size)
        output_of = self._tile if self.tiled else lambda _: self.run()
        return blend(down, across, output_of, self.encoding.task.channels, math.prod(self.input_size) // 4)

    def decide(self, maps: Tensor) -> Array:
        return decide(self.encoding, maps)

    def decided(self, size: Size | None = None) -> Array:
        """Of the whole image, as a scorer takes it."""
        decided = _joined(size or self.scene.size, ((window, self.decide(maps)) for window, maps in self.parts(size)))
        if isinstance(self.encoding, ObjectEncoding) and (holes := self.holes(WHOLE)) is not None:
            decided[nearest(holes, decided.shape)] = 0
        return with_objects(self.encoding, decided)

    def labels(self, decided: Array, holes: Array | None) -> Array:
        """In the ids, colours or units of the task's own labels."""
        labels = self.encoding.table[decided[..., 0]] if isinstance(self.encoding, ClassEncoding) else decided
        if self.encoding.nodata > 0 and not isinstance(self.encoding, ClassEncoding) and self._is_patchy:
            labels = labels.clip(max=int(self.encoding.nodata) - 1)  # no value may pass for a hole
        if holes is not None:
            labels = np.where(holes[..., None], labels.dtype.type(self.encoding.nodata), labels)
        return labels

    def all_labels(self) -> Array:
        if isinstance(self.encoding, ObjectEncoding):
            ids = self.decided()[..., 0]
            return ids.astype(id_type(int(ids.max())))
        parts = ((window, self.labels(self.decide(maps), self.holes(window))) for window, maps in self.parts())
        labels = _joined(self.scene.size, parts)
        return labels[..., 0] if labels.shape[2] == 1 else labels

    def all_probabilities(self) -> Array:
        planes = np.empty((self.encoding.task.channels, *self.scene.size), np.float32)
        for (rows, columns), maps in self.parts():
            planes[:, rows, columns] = probabilities_of(maps, self.holes((rows, columns)))
        return planes

    def holes(self, window: Window) -> Array | None:
        return self.scene.crop(window).holes() if self.scene.may_have_holes else None

    @cached_property
    def _is_patchy(self) -> bool:
        return self.scene.may_have_holes and (self.scene.raster.is_large or self.scene.holes() is not None)

    def _tile(self, window: Window) -> Tensor:
        tile = self.scene.crop(window)
        holes = tile.holes()
        if holes is not None and holes.all():
            return torch.zeros(1, self.encoding.task.channels, 1, 1, device=self.device)
        return self._decoded(tile.tensor(self.input_size))

    def _decoded(self, image: Tensor) -> Tensor:
        observation = self.output(image)
        self.trust.add(observation)
        output = observation.maps
        return output if isinstance(self.encoding, ClassEncoding) else self.encoding.task.decode(output)


def decide(encoding: Encoding, maps: Tensor) -> Array:
    """[rows, columns, channels] for a part: the classes' numbers, or values in their unit."""
    if isinstance(encoding, ObjectEncoding):
        return _best_zone(maps)[..., None].cpu().numpy()
    if isinstance(encoding, ClassEncoding):
        return _best_class(maps)[..., None].cpu().numpy()
    values = encoding.units(maps.permute(1, 2, 0))
    return values.cpu().numpy().astype(encoding.dtype, copy=False)


def with_objects(encoding: Encoding, decided: Array) -> Array:
    """Puts the ids before a whole image's zones. Other kinds stay as they are."""
    if not isinstance(encoding, ObjectEncoding):
        return decided
    return np.dstack([encoding.objects(decided[..., 0]).ids, decided])


def id_type(objects: int) -> str:
    return "uint16" if objects < 2**16 else "int32"


def probabilities_of(logits: Tensor, holes: Array | None) -> Array:
    planes = logits.softmax(0).cpu().numpy()
    if holes is not None:
        planes[:, holes] = np.nan
    return planes


def _best_zone(logits: Tensor) -> Tensor:
    """Cores and rim together must be likelier than the background. Where in doubt it is a rim, which parts objects."""
    in_object = logits[1:].logsumexp(0) > logits[0]
    zones = _best_class(torch.cat([logits[1:-1], logits[-1:] + RIM_LEAD]))
    return (zones + 1) * in_object


def _best_class(logits: Tensor) -> Tensor:
    """The arg max over the first axis, which torch's own is slow to find."""
    best = logits[0].clone()
    numbers = torch.zeros_like(best, dtype=torch.uint8)
    for number, plane in enumerate(logits[1:], 1):
        numbers.masked_fill_(plane > best, number)
        torch.maximum(best, plane, out=best)
    return numbers


def _joined(size: Size, parts: Iterator[tuple[Window, Array]]) -> Array:
    window, first = next(parts)
    whole = np.empty((*size, first.shape[2]), first.dtype)
    whole[window] = first
    for window, part in parts:
        whole[window] = part
    return whole
