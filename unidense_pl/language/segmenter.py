"""What `segment` does with a checkpoint and without: names in, masks of their ids out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.rasters.raster import Picture
from unidense_pl.labels.scene import Scene
from unidense_pl.language.legends import identity_of, legend_of, named_encoding
from unidense_pl.language.names import BACKGROUND, typed_names
from unidense_pl.language.self_labelling import adapt_to_masks
from unidense_pl.predictor.interface import DensePredictor, Report
from unidense_pl.predictor.predictor import Predictor


class PhotographPredictor(DensePredictor):
    """It has no support images to set its bands and levels."""

    def open(self, image: Picture | Scene) -> Scene:
        return image if isinstance(image, Scene) else Scene.rgb(image)


class Segmenter(PhotographPredictor):
    """Ids count the names from 1, in their order. Where several fit, the best wins; where none does, the id is 0."""

    encoding: ClassEncoding
    weights: str  # a checksum

    def __init__(self, classes: str | Sequence[str]) -> None:
        self.names = names = typed_names(classes)
        if BACKGROUND in names:
            raise UserError(f"leave {BACKGROUND} out of --classes: it is whatever no name fits, and has the id 0.")
        self.encoding = named_encoding(names)

    def adapt(
        self,
        images: str | Path | Sequence[Picture],
        labels: str | Path | None = None,
        report: Report = print,
        **options: Any,
    ) -> Predictor:
        """Learn an ordinary task, with this segmenter's masks for its labels.

        Args:
            images: A folder, or a list of paths, Pillow images or arrays.
            labels: Corrected masks or LabelMe files for some of a folder's images, which are taken in its place.
            report: Is told what was understood. None also hides progress.
            options: Others of `unidense_pl.adapt`, such as `fast`.
        """
        return adapt_to_masks(self, images, labels, report, {"device": self.device} | options)

    def legend(self) -> str:
        return legend_of(self.names)

    @property
    def identity(self) -> str:
        return identity_of(self.weights, self.legend())
