"""`export`: a predictor as one ONNX graph, from an image's pixels to labels at its size."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.encodings import ClassEncoding, Encoding, encoding_record
from unidense_pl.labels.mask_classes import HUGE
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.scale import Scale

PRODUCER = "unidense-pl"
MOST_BYTES = 2**31 - 2**26  # of weights: a protobuf holds 2 GiB, and the graph needs some of that
EXAMPLE_SIZE = 97, 131  # of the image that is traced; the graph takes any height and width


class Pipeline(nn.Module):
    """`Predictor.predict` on tensors, for an image that is one view."""

    def __init__(self, viewer: Viewer, encoding: Encoding, bands: Bands) -> None:
        super().__init__()
        self.viewer = copy.deepcopy(viewer).cpu().requires_grad_(False)
        self.encoding = encoding
        self.low = torch.tensor(bands.low)[:, None, None]
        self.span = torch.tensor(bands.high)[:, None, None] - self.low

    def forward(self, image: Tensor) -> Tensor:
        pixels = (image.float().permute(2, 0, 1)[None] - self.low) / self.span
        pixels = torch.where(pixels.abs() < HUGE, pixels, 0.5)  # a NaN would spread over the whole result
        pixels = F.interpolate(pixels, self.viewer.plan.size, mode="bilinear", antialias=True)
        output = self.viewer(pixels.clamp(0, 1))
        if isinstance(self.encoding, ClassEncoding):
            numbers = F.interpolate(output, image.shape[:2], mode="bilinear")[0].argmax(0)
            return torch.from_numpy(self.encoding.table)[numbers].squeeze(2)
        scaled = F.interpolate(self.encoding.task.decode(output), image.shape[:2], mode="bilinear")
        values = self.encoding.units(scaled[0].permute(1, 2, 0))
        dtype = getattr(torch, self.encoding.dtype)
        return values.to(dtype).squeeze(2)


def export(viewer: Viewer, encoding: Encoding, bands: Bands, scale: Scale | None, path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise UserError(f"{path} exists and is not an earlier export. Choose another name with --out.")
    if sum(tensor.nbytes for tensor in viewer.state_dict().values()) > MOST_BYTES:
        raise UserError("this task's base has over 2 GB of weights, more than one ONNX file holds. Use a ViT base.")
    example = torch.zeros(*EXAMPLE_SIZE, bands.count, dtype=getattr(torch, input_type(bands)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Pipeline(viewer, encoding, bands).eval(),
            (example,),
            input_names=["image"],
            output_names=["labels"],
            dynamic_shapes={"image": {0: "height", 1: "width"}},
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    program.model.producer_name = PRODUCER
    program.model.metadata_props["encoding"] = json.dumps(encoding_record(encoding))
    program.model.metadata_props["bands"] = json.dumps(asdict(bands))
    program.model.metadata_props["scale"] = json.dumps(scale and asdict(scale))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_bytes(path, program.model_proto.SerializeToString())


def input_type(bands: Bands) -> str:
    return bands.dtype if bands.dtype in ("uint8", "uint16") else "float32"


def describe_input(bands: Bands, scale: Scale | None) -> str:
    what = "RGB" if bands.count == 3 else "all bands"
    pixels = f"{what} of [height, width, {bands.count}] as {input_type(bands)}"
    text = f"It takes `image`, {pixels}, and gives `labels` at that size."
    view = "" if scale is None else f", as {scale.view[1]} x {scale.view[0]} pixels of the support images are"
    return f"{text} It reads any image as one view{view}; cut larger scenes into such tiles."


def _is_ours(path: Path) -> bool:
    try:
        return onnx.load_model(path, "protobuf", load_external_data=False).producer_name == PRODUCER
    except DecodeError:
        return False
