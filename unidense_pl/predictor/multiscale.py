"""A task's model for whole images: it looks at each in one or more ways, and refines the mean of what it sees."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.labels.rasters.raster import Size
from unidense_pl.models.backbone import resize
from unidense_pl.models.meta import three_channels
from unidense_pl.models.network import TaskModel
from unidense_pl.models.readout import Features, Readout
from unidense_pl.predictor.band_mixer import BandMixer
from unidense_pl.predictor.refiner import STRIDE, Refiner

MARGIN = 2  # each quarter of an image reaches this many tokens into its neighbours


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
    depths: tuple[int, ...] | None = None  # the blocks of a ViT that are read, in place of any head

    @property
    def cost(self) -> int:
        """Roughly proportional to the backbone's time."""
        return max(self.depths or [1]) * sum(look.size[0] * look.size[1] for look in self.looks)

    def part(self, share: Sequence[float], stride: int) -> "Plan":
        """For an image that fills only these shares of a view's height and width, at the same scale."""

        def cut(size: Size, multiple: int) -> Size:
            height, width = (max(2, round(side * part / multiple)) for side, part in zip(size, share, strict=True))
            return height * multiple, width * multiple

        looks = []
        for look in self.looks:
            quartered = look.quartered and min(share) > 0.5
            looks.append(replace(look, size=cut(look.size, 2 * stride if quartered else stride), quartered=quartered))
        grid = None if self.grid is None else cut(self.grid, STRIDE)
        return Plan(cut(self.size, 1), tuple(looks), cut(self.coarse, STRIDE), grid, self.depths)

    def record(self) -> dict[str, Any]:
        looks = [asdict(look) for look in self.looks]
        record = {"size": self.size, "views": looks, "coarse": self.coarse, "grid": self.grid}
        return record if self.depths is None else record | {"depths": self.depths}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Plan":
        looks = tuple(Look(**look | {"size": tuple(look["size"])}) for look in record["views"])
        grid = None if record["grid"] is None else tuple(record["grid"])
        depths = tuple(record["depths"]) if "depths" in record else None
        return cls(tuple(record["size"]), looks, tuple(record["coarse"]), grid, depths)


def shrink(image: Tensor, size: Size) -> Tensor:
    return image if image.shape[-2:] == size else F.interpolate(image, size, mode="bilinear", antialias=True)


class Viewer(nn.Module):
    """Takes one image in [0, 1], of the plan's size, and gives logits or values. Its mixer makes RGB of other bands."""

    def __init__(
        self, model: TaskModel, plan: Plan, refiner: Refiner | None = None, mixer: BandMixer | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.plan = plan
        self.refiner = refiner
        self.mixer = mixer

    def forward(self, image: Tensor) -> Tensor:
        return self.refined(image, self.read(self.model.readout, self.look(image)))

    def refined(self, image: Tensor, maps: Tensor) -> Tensor:
        if self.refiner is None or self.plan.grid is None:
            return maps
        rows, columns = self.plan.grid
        return self.refiner.whole(shrink(image, (2 * rows, 2 * columns)), maps)

    def look(self, image: Tensor) -> list[Features]:
        """Upright features for each look."""
        return [self._look(shrink(image, look.size), look) for look in self.plan.looks]

    def read(self, readout: Readout, seen: list[Features]) -> Tensor:
        """The mean of the looks' outputs."""
        return self.mean(self.outputs(readout, seen))

    def outputs(self, readout: Readout, seen: list[Features]) -> list[Tensor]:
        return [resize(readout(features), self.plan.coarse) for features in seen]

    @staticmethod
    def mean(outputs: list[Tensor]) -> Tensor:
        return reduce(torch.add, outputs) / len(outputs)

    def colours(self, image: Tensor) -> list[Tensor]:
        """The RGB pictures that the backbone gets."""
        if self.mixer is not None:
            return self.mixer(image)
        bands = image.shape[1]
        return [image if bands == 3 else three_channels(image)]

    def _look(self, image: Tensor, look: Look) -> Features:
        seen = [self._features(picture, look) for picture in self.colours(image)]
        if self.mixer is None:
            return seen[0]
        height, width = seen[0].fine.shape[-2:]
        fine = [features.fine.float() for features in seen]
        coarse = [features.coarse for features in seen if features.coarse is not None]
        return Features(torch.cat([*fine, shrink(image, (height, width))], 1), torch.cat(coarse, 1) if coarse else None)

    def _features(self, image: Tensor, look: Look) -> Features:
        network = self.model.network
        if look.flipped:
            image = image.flip(-1)
        if look.quartered:
            rows, columns = (side // 2 + MARGIN * network.backbone.stride for side in look.size)
            image = _quarters(image, rows, columns)
        features, _ = self.model.features(network.encode(image))
        if look.quartered:
            features = features.map(partial(_join, seen=(rows, columns), whole=look.size))
        if look.blurred:
            features = features.map(lambda maps: _blur(_blur(maps.float())))
        return features.map(partial(torch.flip, dims=[-1])) if look.flipped else features


def _quarters(image: Tensor, rows: int, columns: int) -> Tensor:
    """A batch of the four corners: top left, top right, bottom left, bottom right."""
    top = image[..., :rows, :]
    bottom = image[..., -rows:, :]
    return torch.cat([top[..., :columns], top[..., -columns:], bottom[..., :columns], bottom[..., -columns:]])


def _join(quarters: Tensor, seen: Size, whole: Size) -> Tensor:
    """One map from those of `_quarters`, without their margins. Each covers `seen` pixels of the `whole` image."""
    rows = quarters.shape[2] * whole[0] // (2 * seen[0])
    columns = quarters.shape[3] * whole[1] // (2 * seen[1])
    top = torch.cat([quarters[0:1, :, :rows, :columns], quarters[1:2, :, :rows, -columns:]], 3)
    bottom = torch.cat([quarters[2:3, :, -rows:, :columns], quarters[3:4, :, -rows:, -columns:]], 3)
    return torch.cat([top, bottom], 2)


def _blur(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)
