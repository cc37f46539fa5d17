"""A checkpoint's ViT for close looks, which are far larger than the images that its head was trained on."""

from collections.abc import Sequence

from unidense_pl.models.backbone import Backbone
from unidense_pl.models.heads import BareHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.readout import Readout
from unidense_pl.models.vit import ViTBackbone

TAUGHT_PENALTY = 0.03  # of the blocks' own, or their many features would drown the head's few


class CloseNetwork(UniDense):
    """It gives the blocks at `depths`, as with no checkpoint. What the stages taught comes from `trained`."""

    def __init__(self, trained: UniDense, depths: Sequence[int]) -> None:
        assert isinstance(trained.backbone, ViTBackbone)
        backbone = trained.backbone.at_depths(depths)
        super().__init__(backbone, _BothHead(backbone, trained.head.readout(1).fine.in_channels))
        self.trained = trained


class _BothHead(BareHead):
    """Its readout awaits the blocks' features, and after them the trained head's."""

    def __init__(self, backbone: Backbone, taught_width: int) -> None:
        super().__init__(backbone)
        self.penalties = [1.0] * self.width + [TAUGHT_PENALTY] * taught_width

    def readout(self, channels: int) -> Readout:
        return Readout(channels, len(self.penalties), kernel=1, fine_penalties=self.penalties)
