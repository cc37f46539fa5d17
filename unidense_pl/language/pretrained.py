"""Masks from names with no checkpoint: pretrained SigLIP and DINOv2 as they are."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.checkpoints import digest
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.labels.scene import Scene
from unidense_pl.language.cells import Cells, Tokens, guide_maps, pooled_cells, read_view
from unidense_pl.language.edges import snapped
from unidense_pl.language.encoders import paired_encoders
from unidense_pl.language.rivals import SUREST, embedded_rivals, prompts, shares_among
from unidense_pl.language.segmenter import Segmenter
from unidense_pl.models.backbone import resize
from unidense_pl.models.vit import DINOV2_SMALL, ViTBackbone
from unidense_pl.predictor.interface import Zoom
from unidense_pl.predictor.trust import Observation

# Each is the side of a square of the same area.
GUIDE_SIDE = 448
WHOLE_SIDE = 320
CORNER_SIDE = 224
EDGE_SIDE = 144

CORNER = 0.58  # of the image's sides
LONGEST = 2.5  # an image that is more than this many times as long as wide is taken in parts


class PretrainedSegmenter(Segmenter):
    def __init__(
        self, classes: str | Sequence[str], encoders: str | None, backbone: str | None, device: Device = None
    ) -> None:
        super().__init__(classes)
        target = chosen_device(device)
        image, text = paired_encoders(encoders)
        text.check_readable(self.names)
        guide = ViTBackbone(backbone or DINOV2_SMALL, [12]).eval()
        self.weights = digest(torch.nn.ModuleList([image.model.head, guide.vit.blocks[-1]]).state_dict())
        self.rivals = embedded_rivals(text.to(target))
        self.embedded = text.pooled(prompts(self.names))
        with best_precision(target):
            self.encoder = precast(image.to(target))
            self.guide = precast(guide.to(target))

    @property
    def device(self) -> torch.device:
        return self.embedded.device

    def view(self, scene: Scene, scale: Zoom) -> tuple[Size, str | None]:
        """A square, so that the shares of it that an image fills give its shape."""
        side = min(max(scene.size), round(LONGEST * min(scene.size)))
        return (side, side), None

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        return _shaped(share, GUIDE_SIDE), lambda image: Observation(self._logits(image.to(self.device)))

    def _logits(self, image: Tensor) -> Tensor:
        shares = shares_among(self._cells(image), self.embedded, self.rivals)
        winners = shares.argmax(1).unique()
        small = _at_side(image, EDGE_SIDE)
        sharp = small.new_zeros(1, shares.shape[1], *small.shape[-2:])
        sharp[:, winners] = snapped(resize(shares[:, winners], small.shape[-2:]), small)
        return sharp.clamp_min(SUREST).log()

    def _cells(self, image: Tensor) -> Cells:
        """From the whole image, and from its corners closer and mirrored, since each view makes other mistakes."""
        with best_precision(self.device):
            guide = guide_maps(self.guide, image)
            whole, _ = read_view(self.encoder, _at_side(image, WHOLE_SIDE), guide)
            corners, _ = read_view(
                self.encoder, _at_side(_mirrored_corners(image), CORNER_SIDE), _mirrored_corners(guide)
            )
            together = Tokens(*(part.flatten(0, 1)[None] for part in corners))
            return pooled_cells(self.encoder, [whole, together], guide)


def _mirrored_corners(maps: Tensor) -> Tensor:
    """A batch of four, from one of one."""
    height, width = (round(CORNER * side) for side in maps.shape[-2:])
    windows = product((slice(height), slice(-height, None)), (slice(width), slice(-width, None)))
    return torch.cat([maps[..., rows, columns] for rows, columns in windows]).flip(3)


def _shaped(shape: Sequence[float], side: int) -> Size:
    stretch = (shape[1] / shape[0]) ** 0.5
    return round(side / stretch), round(side * stretch)


def _at_side(image: Tensor, side: int) -> Tensor:
    return F.interpolate(image, _shaped(image.shape[-2:], side), mode="bilinear", antialias=True)
