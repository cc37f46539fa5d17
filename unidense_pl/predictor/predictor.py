"""A learned task, which predicts for images of any size and is kept in a task file."""

import json
import zlib
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import task_model
from unidense_pl.adaptation.loop import precast
from unidense_pl.checkpoints import digest
from unidense_pl.errors import first_line
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.encodings import ClassEncoding, Encoding, encoding_from, encoding_record
from unidense_pl.labels.inference import Ignore, parse_ignore
from unidense_pl.labels.mask_classes import Code
from unidense_pl.labels.pairs import Pictures, gather_pairs
from unidense_pl.labels.rasters.raster import Picture, Size
from unidense_pl.labels.scene import Scene
from unidense_pl.models.network import TaskModel
from unidense_pl.predictor.band_mixer import BandMixer
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.familiarity import Familiarity
from unidense_pl.predictor.interface import DensePredictor, Zoom
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.refiner import Refiner
from unidense_pl.predictor.resemblance import resemblance
from unidense_pl.predictor.scale import Scale, choose_view, parse_zoom
from unidense_pl.predictor.scores import Scores
from unidense_pl.predictor.task_limits import check_limits
from unidense_pl.predictor.taskfile import damaged, read_task, write_task
from unidense_pl.predictor.trust import Observation, agreement

# Tensors in a task file, which earlier files lack.
CENTROIDS = "centroids"
FAMILIAR = "familiar"


class Predictor(DensePredictor):
    """One learned task. It predicts in the ids, colours or units of the labels that it learned from."""

    def __init__(
        self,
        viewer: Viewer,
        base: dict[str, Any],
        encoding: Encoding,
        bands: Bands,
        ignore: list[Code] | None,
        scale: Scale | None = None,
        centroids: Tensor | None = None,
        familiarity: Familiarity | None = None,
        sharpness: float = 1.0,
    ) -> None:
        self.viewer = viewer.eval()
        self.base = base
        self.encoding = encoding
        self.bands = bands
        self.scale = scale
        self.centroids = centroids  # of the support images' features
        self.familiarity = familiarity
        self.sharpness = sharpness  # a factor on the logits, which calibrates the probabilities
        self.ignore = ignore
        self.estimate: Scores | None = None
        self.validation: Scores | None = None

    def evaluate(
        self,
        labelled: str | Path | None = None,
        *,
        images: Pictures = None,
        labels: Pictures = None,
        ignore: Ignore | None = None,
        empty: bool = False,
        scale: Zoom = None,
        page: str | Path | None = None,
        report: Callable[[str], None] | None = print,
    ) -> Scores:
        """Score labelled images, given as to `adapt`. `page` names an HTML file to show the worst and best in."""
        from unidense_pl.predictor.evaluation import evaluate  # its libraries are slow to import

        zoom = parse_zoom(scale)
        pairs = gather_pairs(labelled, images, labels, empty, objects=self.encoding.kind == "objects")
        for line in pairs.report():
            if report:
                report(line)
        ignored = self.ignore if ignore is None else parse_ignore(ignore)
        page_path = None if page is None else Path(page).expanduser()
        return evaluate(self, self.bands, pairs, ignored, zoom, page_path, report)

    def export(self, path: str | Path) -> None:
        """Write an ONNX model from an image's pixels to what `predict` gives."""
        from unidense_pl.predictor.export import export  # its libraries are slow to import

        export(self.viewer, self.encoding, self.bands, self.scale, Path(path).expanduser())

    def save(self, path: str | Path) -> None:
        write_task(Path(path).expanduser(), self._record(), self._own_tensors())

    def _record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "base": self.base,
            "encoding": encoding_record(self.encoding),
            "plan": self.viewer.plan.record(),
            "bands": asdict(self.bands),
            "scale": self.scale and asdict(self.scale),
            "ignore": self.ignore,
        }
        # An earlier file has neither, and its identity must stay as it was.
        if self.familiarity:
            record["distances"] = {"usual": self.familiarity.usual, "limit": self.familiarity.limit}
        return record if self.sharpness == 1 else record | {"sharpness": self.sharpness}

    def _own_tensors(self) -> dict[str, Tensor]:
        # Without a checkpoint any head is the task's own; the backbone is never tuned.
        without_checkpoint = "architecture" in self.base
        shared = ("network.backbone.",) if without_checkpoint else ("network.", "projections.")
        state = self.viewer.state_dict()
        tensors = {name: tensor for name, tensor in state.items() if not name.removeprefix("model.").startswith(shared)}
        if self.familiarity:
            tensors[FAMILIAR] = self.familiarity.centroids
        return tensors if self.centroids is None else tensors | {CENTROIDS: self.centroids}

    @cached_property
    def identity(self) -> str:
        record = self._record() | {"base": self.base["sha256"]}  # wherever those weights are
        return f"{digest(self._own_tensors())[:12]}{zlib.crc32(json.dumps(record).encode()):08x}"

    def open(self, image: Picture | Scene) -> Scene:
        return Scene.open(image, self.bands)

    def view(self, scene: Scene, scale: Zoom) -> tuple[Size, str | None]:
        return choose_view(self.scale, scene.raster, scale, partial(self._resemblance, scene))

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        plan = self.viewer.plan
        if share != (1, 1):  # filling the view up would change what the backbone makes of all of it
            plan = plan.part(share, self.viewer.model.network.backbone.stride)
        return plan.size, partial(self.observe, plan=plan)

    @torch.no_grad()
    def observe(self, image: Tensor, plan: Plan | None = None) -> Observation:
        viewer = self._quick(plan)
        image = image.to(self.device)
        with best_precision(self.device):
            seen = viewer.look(image)
            outputs = viewer.outputs(viewer.model.readout, seen)
            maps = viewer.refined(image, viewer.mean(outputs))
        observation = Observation(maps * self.sharpness, agreement=agreement(torch.cat(outputs)))
        if (familiar := self.familiarity) is None:
            return observation
        distance = familiar.distance(seen)
        return observation._replace(distance=distance / familiar.usual, limit=familiar.limit / familiar.usual)

    @torch.no_grad()
    def _resemblance(self, scene: Scene, view: Size) -> float:
        assert self.centroids is not None
        with best_precision(self.device):
            return resemblance(self._quick(), self.centroids.to(self.device), scene, view)

    @property
    def device(self) -> torch.device:
        return self.viewer.model.readout.fine.weight.device

    def _quick(self, plan: Plan | None = None) -> Viewer:
        return Viewer(self._precast, plan or self.viewer.plan, self.viewer.refiner, self.viewer.mixer)

    @cached_property
    def _precast(self) -> TaskModel:
        return self.viewer.model.on(precast(self.viewer.model.network))


def load(
    path: str | Path, checkpoint: str | Path | None = None, *, backbone: str | None = None, device: Device = None
) -> Predictor:
    """Open a task file. `checkpoint` or `backbone` says where its base weights are, if they have moved."""
    target = chosen_device(device)
    record, tensors = read_task(Path(path).expanduser())
    try:  # files of earlier releases have no checksum, so their record may hold anything
        check_limits(record)
        predictor = _assembled(record, tensors, Base.recorded(record["base"], checkpoint, backbone, path))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise damaged(path, first_line(error)) from error
    predictor.viewer.to(target)
    return predictor


def _assembled(record: dict[str, Any], tensors: dict[str, Tensor], base: Base) -> Predictor:
    encoding = encoding_from(record["encoding"])
    bands = Bands(**record["bands"])
    plan = Plan.from_record(record["plan"])
    channels = encoding.task.channels
    refiner = None if plan.grid is None else Refiner(channels, isinstance(encoding, ClassEncoding), bands.count)
    model = task_model(base.reading(plan.depths).network, base.meta, channels)
    mixer = None
    if bands.count != 3:
        mixer = BandMixer(bands.count)
        model.readout = mixer.widened(model.readout)
    viewer = Viewer(model, plan, refiner, mixer)
    ignore = None if record["ignore"] is None else [tuple(code) for code in record["ignore"]]
    scale = record["scale"] and Scale.from_record(record["scale"])
    centroids = tensors.pop(CENTROIDS, None)
    familiar = tensors.pop(FAMILIAR, None)
    familiarity = None if familiar is None else Familiarity(familiar, **record["distances"])
    sharpness = record.get("sharpness", 1.0)
    predictor = Predictor(viewer, base.identity, encoding, bands, ignore, scale, centroids, familiarity, sharpness)
    if missing := predictor._own_tensors().keys() - tensors.keys() - {CENTROIDS, FAMILIAR}:
        raise ValueError(f"it lacks the tensor {min(missing)}")
    viewer.load_state_dict(viewer.state_dict() | tensors)
    return predictor
