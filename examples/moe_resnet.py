"""A backbone from outside the package: a frozen ResNet, with a layer of experts on each of three of its maps.

unidense-pl fit --config pretrain.yaml --config small.yaml --model.backbone moe_resnet.MoEResNet
unidense-pl fit --config meta.yaml --config small.yaml --import moe_resnet
unidense-pl test --config small.yaml --import moe_resnet
"""

from collections.abc import Sequence

import timm
from torch import Tensor, nn

from unidense_pl.models.backbone import Backbone
from unidense_pl.moe.convert import Affine, convert_mlp
from unidense_pl.moe.layers import MoEMLP
from unidense_pl.moe.router import Router, Usage


class MoEResNet(Backbone):
    stride = 16

    def __init__(self, weights: str = "resnet18.a1_in1k", copies: int = 3) -> None:
        super().__init__()
        self.resnet = timm.create_model(weights, pretrained=True, features_only=True, out_indices=(1, 2, 3))
        timm.utils.freeze(self.resnet)  # its batch norms too, so that an image's result does not depend on its batch
        self.widths = self.resnet.feature_info.channels()[::-1]
        self.experts = nn.ModuleList(new_experts(width, copies) for width in self.widths)

    def start(self, encoded: Tensor) -> list[Tensor]:
        """What comes before the first router is computed once for all tasks."""
        config = self.resnet.pretrained_cfg
        mean = encoded.new_tensor(config["mean"])[:, None, None]
        deviation = encoded.new_tensor(config["std"])[:, None, None]
        return self.resnet((encoded - mean) / deviation)[::-1]

    def forward(
        self, encoded: Tensor, routers: Sequence[Router], started: Sequence[Tensor] = ()
    ) -> tuple[list[Tensor], list[Usage]]:
        maps = []
        usage = []
        for features, experts, router in zip(started or self.start(encoded), self.experts, routers, strict=True):
            tokens = features.flatten(2).transpose(1, 2).contiguous()
            change, used = experts(tokens, router)
            maps.append(features + change.transpose(1, 2).reshape_as(features))
            usage.append(used)
        return maps, usage


def new_experts(width: int, copies: int) -> MoEMLP:
    """A new MLP, cut in four, with `copies` of each piece for a router to choose from."""
    up = Affine.of(nn.Linear(width, 2 * width))
    down = Affine.of(nn.Linear(2 * width, width))
    return convert_mlp(up, nn.GELU(), down, slices=4, copies=copies, grouped=True)
