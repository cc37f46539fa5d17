"""`unidense_pl.segmenter`."""

from collections.abc import Sequence
from pathlib import Path

from unidense_pl.errors import UserError
from unidense_pl.hardware import Device
from unidense_pl.language.pretrained import PretrainedSegmenter
from unidense_pl.language.segmenter import Segmenter
from unidense_pl.language.trained import TrainedSegmenter


def segmenter(
    classes: str | Sequence[str],
    checkpoint: str | Path | None = None,
    *,
    encoders: str | None = None,
    backbone: str | None = None,
    device: Device = None,
) -> Segmenter:
    """Something that finds classes by their names. Its `predict` gives their ids from 1, and 0 for the background.

    Args:
        classes: A list of names, or one text with commas between them.
        checkpoint: One of UniBoost's. Without, it takes pretrained SigLIP 2 and DINOv2-S as they are.
        encoders: Another SigLIP, as a Hugging Face name or a folder.
        backbone: Another ViT for DINOv2-S, as a timm name or `local-dir:FOLDER`.
        device: `cpu`, `cuda`, `cuda:1` or `mps`. By default a CUDA GPU if there is one.
    """
    if checkpoint is None:
        return PretrainedSegmenter(classes, encoders, backbone, device)
    if encoders or backbone:
        raise UserError("a checkpoint brings its own encoders. Leave out --encoders and --backbone.")
    return TrainedSegmenter(Path(checkpoint).expanduser(), classes, device)
