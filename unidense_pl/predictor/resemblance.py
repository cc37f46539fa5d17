"""How much an image looks like the support images, by the backbone's features. Both are seen small, which is cheap."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.hardware import full_precision
from unidense_pl.labels.rasters.raster import Size
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import Support
from unidense_pl.models.network import TaskModel, UniDense
from unidense_pl.models.vit import ViTBackbone
from unidense_pl.predictor.base_weights import CLASS_DEPTHS
from unidense_pl.predictor.centroids import k_means
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.tiling import covering_windows, window_of

SIDE = 224
CENTROIDS = 256
MOST_IMAGES = 12
MOST_VIEWS = 5  # of a new image


def support_centroids(viewer: Viewer, support: Support, seed: int) -> Tensor:
    """[2, centroids, width]: of whole views, and of crops of half their side that are enlarged to a view."""
    indices = range(0, len(support), math.ceil(len(support) / MOST_IMAGES))
    generator = torch.Generator().manual_seed(seed)
    wholes = []
    crops = []
    for index in indices:
        scene = support.scene(index)
        halves = [math.ceil(side / 2) for side in scene.size]
        starts = [int(torch.randint(half, (), generator=generator)) for half in halves]
        rows, columns = (range(start, start + half) for start, half in zip(starts, halves, strict=True))
        wholes.append(tokens_of(viewer, scene))
        crops.append(tokens_of(viewer, scene.crop(window_of(rows, columns))))
    return torch.stack([k_means(torch.cat(tokens), CENTROIDS, generator) for tokens in (wholes, crops)]).half()


def resemblance(viewer: Viewer, centroids: Tensor, scene: Scene, view: Size) -> float:
    """The mean, over the tokens of a few such views, of the cosine to the nearest centroid."""
    of_views, of_crops = centroids.float()
    is_crop = scene.size[0] < view[0] and scene.size[1] < view[1]
    if is_crop:  # with so few tokens, its features would differ from a view's whatever it shows
        view = scene.size
    windows = covering_windows(scene.size, view)
    views = []
    for index in np.random.default_rng(0).permutation(len(windows)):
        tile = scene.crop(windows[index], view)
        holes = tile.holes()
        if holes is None or not holes.all():
            views.append(tile)
        if len(views) == MOST_VIEWS:
            break
    if not views:
        return 0.0
    tokens = torch.cat([tokens_of(viewer, tile) for tile in views])
    with full_precision(tokens.device):
        return float((tokens @ (of_crops if is_crop else of_views).T).amax(1).mean())


def _to_full_depth(model: TaskModel) -> TaskModel:
    """A plan may stop halfway through a ViT, but scale is told by its deep blocks."""
    backbone = model.network.backbone
    if not isinstance(backbone, ViTBackbone) or backbone.taps[-1] == len(backbone.vit.blocks) - 1:
        return model
    return model.on(UniDense(backbone.at_depths(CLASS_DEPTHS), model.network.head))


def tokens_of(viewer: Viewer, scene: Scene) -> Tensor:
    """[tokens, width], of unit length: the backbone's deepest map beside one from its middle."""
    height, width = viewer.plan.size
    zoom = SIDE / (height * width) ** 0.5
    size = max(1, round(height * zoom)), max(1, round(width * zoom))
    device = viewer.model.readout.fine.weight.device
    image = replace(scene, view=None).tensor(scene.filled(size)).to(device)
    model = _to_full_depth(viewer.model)
    chosen = []
    for colours in viewer.colours(image):
        maps = model.maps(model.network.encode(colours))
        chosen += [maps[0], maps[min(3, len(maps) - 1)]]
    grid = max(one.shape[-2:] for one in chosen)
    joined = torch.cat([F.normalize(F.interpolate(one.float(), grid), dim=1) for one in chosen], 1)
    return F.normalize(joined.permute(0, 2, 3, 1).flatten(0, 2), dim=1)
