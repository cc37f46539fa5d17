"""Showing an image of any bands to a backbone that takes RGB, as one picture or two."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.labels.support import Support
from unidense_pl.models.readout import Readout

SIDE = 128  # of the images that mixtures are fitted on
MOST_IMAGES = 16
SPREAD = 6  # a mixture's range, in deviations


class BandMixer(nn.Module):
    """The first picture has the first three bands, and the second the next three or mixtures of all."""

    weight: Tensor  # [3 for each picture, bands]
    bias: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.bands = bands
        groups = torch.eye(bands)[:6].split(3)
        # One band alone is shown as grey, and two with their mean as the third.
        pictures = [torch.cat([group, group.mean(0).expand(3 - len(group), -1)]) for group in groups]
        self.register_buffer("weight", torch.cat(pictures))
        self.register_buffer("bias", torch.zeros(3 * len(pictures)))

    def forward(self, image: Tensor) -> list[Tensor]:
        with torch.autocast(image.device.type, enabled=False):
            mixed = F.conv2d(image, self.weight[..., None, None], self.bias)
        return list(mixed.clamp(0, 1).split(3, 1))

    def widened(self, readout: Readout) -> Readout:
        """A readout for the features of all pictures, and for the bands themselves."""
        pictures = len(self.weight) // 3
        fine_width = pictures * readout.fine.in_channels + self.bands
        coarse_width = 0 if readout.coarse is None else pictures * readout.coarse.in_channels
        wide = Readout(readout.fine.out_channels, fine_width, readout.kernel, coarse_width, readout.fine_penalty)
        return wide.to(readout.fine.weight)

    def fit(self, support: Support) -> None:
        """For over six bands: the mixtures that best predict the labels, and then those that vary most."""
        if self.bands <= 6:
            return
        task = support.encoding.task
        indices = range(0, len(support), math.ceil(len(support) / MOST_IMAGES))
        labels = torch.cat([support.label(index, (SIDE, SIDE)) for index in indices])
        images = torch.cat([support.image(index, (SIDE, SIDE)) for index in indices])
        pixels, targets, weights = (
            maps.transpose(0, 1).flatten(1).double()
            for maps in (images, task.targets(labels), task.pixel_weights(labels))
        )
        moments = torch.cov(torch.cat([pixels, targets]), correction=0, aweights=weights[0] + 1e-9)
        covariance = moments[: self.bands, : self.bands]
        with_targets = moments[: self.bands, self.bands :]
        penalty = (1e-3 * covariance.diagonal().mean() + 1e-12) * torch.eye(self.bands)
        solution = torch.linalg.solve(covariance + penalty, with_targets)
        telling = solution @ _strongest(with_targets.T @ solution, 1 if task.channels <= 2 else 2)
        varied = F.pad(_strongest(covariance[3:, 3:], 3 - telling.shape[1]), (0, 0, 3, 0))
        directions = torch.cat([telling, varied], 1).T
        mixed = directions @ pixels
        scales = 1 / (SPREAD * mixed.std(1)).clamp_min(1e-6)
        self.weight[3:] = directions * scales[:, None]
        self.bias[3:] = 0.5 - mixed.mean(1) * scales


def _strongest(matrix: Tensor, count: int) -> Tensor:
    """The eigenvectors with the largest values, as columns."""
    return torch.linalg.eigh(matrix).eigenvectors.flip(1)[:, :count]
