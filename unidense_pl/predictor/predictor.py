"""A learned task, which predicts for images of any size and is kept in a task file."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import task_model
from unidense_pl.adaptation.loop import precast
from unidense_pl.errors import UserError
from unidense_pl.hardware import best_device, best_precision
from unidense_pl.labels.encodings import ClassEncoding, Encoding, encoding_from
from unidense_pl.labels.images import Picture, name_of, read_image
from unidense_pl.labels.inference import Ignore, parse_ignore
from unidense_pl.labels.mask_classes import Code
from unidense_pl.labels.pairs import Pictures, gather_pairs
from unidense_pl.labels.support import image_tensor
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.interface import DensePredictor
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.refiner import Refiner
from unidense_pl.predictor.scores import Scores
from unidense_pl.predictor.taskfile import read_task, write_task

MOST_CLIPPED = 0.2  # the share of a 16-bit image's pixels that may be brighter than the task's white


class Predictor(DensePredictor):
    """One learned task. It predicts in the ids, colours or units of the labels that it learned from."""

    def __init__(
        self, viewer: Viewer, base: dict[str, Any], encoding: Encoding, white: int | None, ignore: list[Code] | None
    ) -> None:
        self.viewer = viewer.eval()
        self.base = base
        self.encoding = encoding
        self.white = white
        self.ignore = ignore
        self.validation: Scores | None = None

    def evaluate(
        self,
        labelled: str | Path | None = None,
        *,
        images: Pictures = None,
        labels: Pictures = None,
        ignore: Ignore | None = None,
        page: str | Path | None = None,
        report: Callable[[str], None] | None = print,
    ) -> Scores:
        """Score labelled images, given as to `adapt`. `page` names an HTML file to show the worst and best in."""
        from unidense_pl.predictor.evaluation import evaluate  # its libraries are slow to import

        pairs = gather_pairs(labelled, images, labels)
        if report and pairs.unpaired:
            report(pairs.left_out())
        ignored = self.ignore if ignore is None else parse_ignore(ignore)
        page_path = None if page is None else Path(page).expanduser()
        return evaluate(self, pairs, ignored, page_path, verbose=report is not None)

    def export(self, path: str | Path) -> None:
        """Write an ONNX model from an image's pixels to what `predict` gives."""
        from unidense_pl.predictor.export import export  # its libraries are slow to import

        export(self.viewer, self.encoding, self.white, Path(path).expanduser())

    def save(self, path: str | Path) -> None:
        # Without a checkpoint any head is the task's own; the backbone is never tuned.
        without_checkpoint = "architecture" in self.base
        shared = ("network.backbone.",) if without_checkpoint else ("network.", "projections.")
        state = self.viewer.state_dict()
        tensors = {name: tensor for name, tensor in state.items() if not name.removeprefix("model.").startswith(shared)}
        record = {
            "base": self.base,
            "encoding": asdict(self.encoding),
            "plan": self.viewer.plan.record(),
            "white": self.white,
            "ignore": self.ignore,
        }
        write_task(Path(path).expanduser(), record, tensors)

    def prepare(self, image: Picture) -> tuple[Tensor, tuple[int, int]]:
        pixels = read_image(image)
        sample = pixels[::4, ::4]
        if self.white and (sample > self.white).mean() > MOST_CLIPPED:
            raise UserError(
                f"{name_of(image)} is brighter than this task's white, {self.white}, which the support images set. "
                "Add one like it to them and adapt again."
            )
        return image_tensor(pixels, self.viewer.plan.size, self.white), (pixels.shape[0], pixels.shape[1])

    @torch.no_grad()
    def output(self, prepared: Tensor) -> Tensor:
        device = self.viewer.model.readout.fine.weight.device
        with best_precision(device):
            return self._quick(prepared.to(device))

    @cached_property
    def _quick(self) -> Viewer:
        model = self.viewer.model
        return Viewer(model.on(precast(model.network)), self.viewer.plan, self.viewer.refiner)


def load(path: str | Path, checkpoint: str | Path | None = None) -> Predictor:
    """Open a task file. `checkpoint` says where its checkpoint is, if that has moved since `adapt`."""
    record, tensors = read_task(Path(path).expanduser())
    base = Base.recorded(record["base"], checkpoint, path)
    encoding = encoding_from(record["encoding"])
    plan = Plan.from_record(record["plan"])
    channels = encoding.task.channels
    refiner = None if plan.grid is None else Refiner(channels, isinstance(encoding, ClassEncoding))
    viewer = Viewer(task_model(base.network, base.meta, channels), plan, refiner)
    viewer.load_state_dict(viewer.state_dict() | tensors)
    ignore = None if record["ignore"] is None else [tuple(code) for code in record["ignore"]]
    return Predictor(viewer.to(best_device()), base.identity, encoding, record["white"], ignore)
