"""`predict --head`: a UniBoost checkpoint's values and restored images."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.encodings import ValueEncoding, encoding_from
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.labels.scene import Scene
from unidense_pl.language.legends import identity_of
from unidense_pl.language.segmenter import PhotographPredictor
from unidense_pl.language.sets import Measured, Restored
from unidense_pl.language.trained import load_for
from unidense_pl.predictor.interface import Zoom
from unidense_pl.predictor.trust import Observation


class Regressor(PhotographPredictor):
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
        return identity_of(self.header["sha256"], self.title)

    def view(self, scene: Scene, scale: Zoom) -> tuple[Size, str | None]:
        """Restoration works on the image's own pixels, in tiles."""
        return self.size if self.restores else scene.size, None

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        size = round(share[0] * self.size[0]), round(share[1] * self.size[1])
        return size, lambda image: Observation(self._values(image.to(self.device)))

    def _values(self, image: Tensor) -> Tensor:
        with best_precision(self.device):
            return self.network.regress(self.network.look(image), self.title, image, self.restores).float()
