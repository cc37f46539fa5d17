"""A UniBoost checkpoint's dense heads on a user's images: masks by name, values and restored images."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.encodings import ValueEncoding, encoding_from
from unidense_pl.labels.rasters.raster import Picture, Size
from unidense_pl.labels.scene import Scene
from unidense_pl.language.instances import Instances
from unidense_pl.language.network import UniBoost
from unidense_pl.language.segmenter import Segmenter
from unidense_pl.language.sets import Measured, Restored, Segments
from unidense_pl.predictor.interface import DensePredictor, Zoom
from unidense_pl.predictor.trust import Observation


def load_for(checkpoint: Path, tasks: str | Sequence[str], device: torch.device) -> tuple[UniBoost, dict[str, Any]]:
    """With its header. It must have been trained for the task, or for one of several."""
    network, header = UniBoost.load(checkpoint)
    wanted = [tasks] if isinstance(tasks, str) else tasks
    if not set(wanted) & set(header["tasks"]):
        raise UserError(
            f"{checkpoint} was not trained for {' or '.join(wanted)}, only for {', '.join(header['tasks'])}."
        )
    with best_precision(device):
        network.image = precast(network.to(device).image)
    return network, header


class TrainedSegmenter(Segmenter):
    def __init__(self, checkpoint: Path, classes: str | Sequence[str], device: Device = None) -> None:
        super().__init__(classes)
        target = chosen_device(device)
        self.network, self.header = load_for(checkpoint, [Segments.task, Instances.task], target)
        self.weights = self.header["sha256"]
        self.network.text.check_readable(self.names)
        with best_precision(target):
            self.embedded = self.network.embed(self.names)

    @property
    def device(self) -> torch.device:
        return self.embedded.device

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        return (self.header["size"], self.header["size"]), lambda image: Observation(self._logits(image))

    def _logits(self, image: Tensor) -> Tensor:
        with best_precision(self.device):
            logits = self.network.segment(self.network.look(image.to(self.device)), self.embedded)
        return F.pad(logits, (0, 0, 0, 0, 1, 0))  # the background comes first, with a logit of zero


class Regressor(DensePredictor):
    """The head of one set. Values come in its labels' unit, and restored images in 8-bit RGB."""

    def __init__(self, checkpoint: Path, title: str, device: Device = None) -> None:
        self.title = title
        self.network, self.header = load_for(checkpoint, [Measured.task, Restored.task], chosen_device(device))
        if title not in self.network.channels:
            raise UserError(f"{checkpoint} has no head {title!r}. Choose from {', '.join(self.network.channels)}.")
        self.restores = title not in self.header["scales"]
        self.size = self.header["size"], self.header["size"]
        colours = ValueEncoding([0] * 3, [255] * 3, "uint8")
        self.encoding = colours if self.restores else encoding_from(self.header["scales"][title])

    @property
    def device(self) -> torch.device:
        return self.network.piece_bias.device

    @property
    def identity(self) -> str:
        return f"{self.header['sha256'][:12]}{zlib.crc32(self.title.encode()):08x}"

    def open(self, image: Picture | Scene) -> Scene:
        return image if isinstance(image, Scene) else Scene.rgb(image)

    def view(self, scene: Scene, scale: Zoom) -> tuple[Size, str | None]:
        """Restoration works on the image's own pixels, in tiles."""
        return self.size if self.restores else scene.size, None

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        size = round(share[0] * self.size[0]), round(share[1] * self.size[1])
        return size, lambda image: Observation(self._values(image.to(self.device)))

    def _values(self, image: Tensor) -> Tensor:
        with best_precision(self.device):
            return self.network.regress(self.network.look(image), self.title, image, self.restores).float()
