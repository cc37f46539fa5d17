"""A task's model for whole images: it looks at each in one or more ways, and refines the mean of what it sees."""

from dataclasses import asdict, dataclass
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.models.backbone import resize
from unidense_pl.models.network import TaskModel
from unidense_pl.models.readout import Features, Readout
from unidense_pl.predictor.refiner import Refiner

Size = tuple[int, int]
MARGIN = 2  # tokens of a quarter's neighbours that it sees


@dataclass(frozen=True)
class Look:
    size: Size
    flipped: bool = False
    quartered: bool = False  # in four passes, since attention over all of it would cost more and see no better
    blurred: bool = False  # features are averaged with their neighbours, which suits smooth labels


@dataclass(frozen=True)
class Plan:
    """The sizes at which a task works, whatever the size of an image."""

    size: Size  # of the input
    looks: tuple[Look, ...]
    coarse: Size  # where the looks' outputs meet
    grid: Size | None  # of the refiner's output, if there is one

    def record(self) -> dict[str, Any]:
        looks = [asdict(look) for look in self.looks]
        return {"size": self.size, "views": looks, "coarse": self.coarse, "grid": self.grid}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Plan":
        looks = tuple(Look(**look | {"size": tuple(look["size"])}) for look in record["views"])
        return cls(tuple(record["size"]), looks, tuple(record["coarse"]), record["grid"] and tuple(record["grid"]))


def shrink(image: Tensor, size: Size) -> Tensor:
    return image if image.shape[-2:] == size else F.interpolate(image, size, mode="bilinear", antialias=True)


class Viewer(nn.Module):
    """Takes one RGB image in [0, 1], of the plan's size, and gives logits or values."""

    def __init__(self, model: TaskModel, plan: Plan, refiner: Refiner | None = None) -> None:
        super().__init__()
        self.model = model
        self.plan = plan
        self.refiner = refiner

    def forward(self, image: Tensor) -> Tensor:
        maps = self.read(self.model.readout, self.look(image))
        if self.refiner is None or self.plan.grid is None:
            return maps
        return self.refiner.whole(shrink(image, (2 * self.plan.grid[0], 2 * self.plan.grid[1])), maps)

    def look(self, image: Tensor) -> list[Features]:
        """Upright features for each look."""
        return [self._look(shrink(image, look.size), look) for look in self.plan.looks]

    def read(self, readout: Readout, seen: list[Features]) -> Tensor:
        return reduce(torch.add, (resize(readout(features), self.plan.coarse) for features in seen)) / len(seen)

    def _look(self, image: Tensor, look: Look) -> Features:
        network = self.model.network
        if look.flipped:
            image = image.flip(-1)
        if look.quartered:
            rows, columns = (side // 2 + MARGIN * network.backbone.stride for side in look.size)
            halves = image[..., :rows, :], image[..., -rows:, :]
            image = torch.cat([part for half in halves for part in (half[..., :columns], half[..., -columns:])])
        features, _ = self.model.features(network.encode(image))
        if look.quartered:
            features = features.map(partial(_join, seen=(rows, columns), whole=look.size))
        if look.blurred:
            features = features.map(lambda maps: _blur(_blur(maps.float())))
        return features.map(partial(torch.flip, dims=[-1])) if look.flipped else features


def _join(quarters: Tensor, seen: Size, whole: Size) -> Tensor:
    rows, columns = (quarters.shape[2 + axis] * whole[axis] // (2 * seen[axis]) for axis in (0, 1))
    halves = quarters[:2, :, :rows], quarters[2:, :, -rows:]
    return torch.cat([torch.cat([half[:1, ..., :columns], half[1:, ..., -columns:]], 3) for half in halves], 2)


def _blur(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)
