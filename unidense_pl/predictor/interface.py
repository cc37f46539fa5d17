"""What every predictor does around its network: labels at the image's own size, in an encoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import Encoding
from unidense_pl.labels.rasters.raster import Array, Picture, Size
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.prediction import Prediction
from unidense_pl.predictor.trust import Observation

Report = Callable[[str], None] | None
Zoom = float | str | None  # as `--scale` takes it


class DensePredictor(ABC):
    encoding: Encoding

    def predict(self, image: Picture, scale: Zoom = None, report: Report = print) -> Array:
        """[H, W], or [H, W, channels], at the size of `image`: a path, a Pillow image or an array.

        Args:
            image: With the bands of the support images.
            scale: How many times larger things are in it than in those, or "fit" if it shows as much as they do.
            report: Is told, once, whatever had to be chosen for an image that is unlike them.
        """
        return self._reported(image, scale, report).all_labels()

    def probabilities(self, image: Picture, scale: Zoom = None, report: Report = print) -> Array:
        """[classes, H, W], in the order of `encoding.codes`."""
        self.check_has_classes()
        return self._reported(image, scale, report).all_probabilities()

    def check_has_classes(self) -> None:
        if self.encoding.kind != "classes":
            raise UserError(f"this task predicts {self.encoding.describe()}, and only classes have probabilities.")

    def begin(self, image: Picture | Scene, scale: Zoom = None) -> Prediction:
        """Reads the image and chooses its scale."""
        scene = self.open(image)
        view, remark = self.view(scene, scale)
        if remark:
            scene = replace(scene, remarks=(*scene.remarks, remark))
        return self.in_views(scene, view)

    def in_views(self, scene: Scene, view: Size) -> Prediction:
        tile = min(view[0], scene.size[0]), min(view[1], scene.size[1])
        input_size, output = self.network_for((tile[0] / view[0], tile[1] / view[1]))
        return Prediction(scene, tile, input_size, output, self.encoding, self.device)

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def identity(self) -> str:
        """Differs between predictors, so that their files can be told apart."""

    @abstractmethod
    def open(self, image: Picture | Scene) -> Scene: ...

    def view(self, scene: Scene, scale: Zoom) -> tuple[Size, str | None]:
        """How many of the image's pixels one pass covers, and what to say of that."""
        return scene.size, None

    @abstractmethod
    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        """For an image that fills these shares of a view: its input size, and a function to logits or values."""

    @cached_property
    def _said(self) -> set[str]:
        return set()

    def _reported(self, image: Picture, scale: Zoom, report: Report) -> Prediction:
        prediction = self.begin(image, scale)
        for remark in prediction.scene.remarks:
            if report and remark not in self._said:
                self._said.add(remark)
                report(f"{prediction.scene.raster.name}: {remark}.")
        return prediction


class Remarks:
    """What was chosen for many images, with each choice said once."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}

    def add(self, scene: Scene) -> None:
        for remark in scene.remarks:
            self.note(remark, scene.raster.name)

    def note(self, remark: str, name: object) -> None:
        self.names.setdefault(remark, []).append(str(name))

    def lines(self) -> list[str]:
        lines = []
        for remark, (first, *others) in self.names.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{first}{more}: {remark}.")
        return lines
