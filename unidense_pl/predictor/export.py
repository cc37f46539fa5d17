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
from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.predictor.multiscale import Viewer

PRODUCER = "unidense-pl"
MOST_BYTES = 2**31 - 2**26  # of weights: a protobuf holds 2 GiB, and the graph needs some of that
EXAMPLE_SHAPE = 97, 131, 3  # of the image that is traced; the graph takes any height and width


class Pipeline(nn.Module):
    """`Predictor.predict` on tensors."""

    def __init__(self, viewer: Viewer, encoding: Encoding, white: int | None) -> None:
        super().__init__()
        self.viewer = copy.deepcopy(viewer).cpu().requires_grad_(False)
        self.encoding = encoding
        self.white = white or 255

    def forward(self, image: Tensor) -> Tensor:
        pixels = image.float().permute(2, 0, 1)[None] / self.white
        pixels = F.interpolate(pixels, self.viewer.plan.size, mode="bilinear", antialias=True)
        output = self.viewer(pixels.clamp(0, 1))
        if isinstance(self.encoding, ClassEncoding):
            numbers = F.interpolate(output, image.shape[:2], mode="bilinear")[0].argmax(0)
            return torch.from_numpy(self.encoding.table)[numbers].squeeze(2)
        scaled = F.interpolate(self.encoding.task.decode(output), image.shape[:2], mode="bilinear")
        values = self.encoding.units(scaled[0].permute(1, 2, 0))
        dtype = getattr(torch, self.encoding.dtype)
        return values.to(dtype).squeeze(2)


def export(viewer: Viewer, encoding: Encoding, white: int | None, path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise UserError(f"{path} exists and is not an earlier export. Choose another name with --out.")
    if sum(tensor.nbytes for tensor in viewer.state_dict().values()) > MOST_BYTES:
        raise UserError("this task's base has over 2 GB of weights, more than one ONNX file holds. Use a ViT base.")
    example = torch.zeros(EXAMPLE_SHAPE, dtype=torch.uint16 if white else torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Pipeline(viewer, encoding, white).eval(),
            (example,),
            input_names=["image"],
            output_names=["labels"],
            dynamic_shapes={"image": {0: "height", 1: "width"}},
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    program.model.producer_name = PRODUCER
    program.model.metadata_props["encoding"] = json.dumps(asdict(encoding))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_bytes(path, program.model_proto.SerializeToString())


def _is_ours(path: Path) -> bool:
    try:
        return onnx.load_model(path, "protobuf", load_external_data=False).producer_name == PRODUCER
    except DecodeError:
        return False
