"""Opening a UniBoost checkpoint for use, and its masks by name."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.language.instances import Instances
from unidense_pl.language.network import UniBoost
from unidense_pl.language.segmenter import Segmenter
from unidense_pl.language.sets import Segments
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
