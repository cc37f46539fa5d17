"""`suggest`: which images to label, so that a readout of their features is left with the least doubt."""

import math
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.fewshot import task_model
from unidense_pl.data.episodes import spread_evenly
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.images import exposure, open_image
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.folder_prediction import readable
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.output_files import images_without_predictions
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.resemblance import SIDE, tokens_of

MOST_IMAGES = 5000  # of more, this many are considered, evenly spread by name
DIRECTIONS = 96  # of the features, in which images are compared
CONSTANT = 30.0  # a further input, so large that the bias has no penalty
SURVEYED = 100  # images, drawn at random, from which those directions are found
TASK_WORTH = 10  # a task's support counts as this many images


def suggest(
    images: str | Path,
    count: int = 10,
    *,
    task: Predictor | None = None,
    backbone: str | None = None,
    device: Device = None,
    report: Callable[[str], None] | None = print,
) -> list[Path]:
    """The images in a folder to label, with the most useful first.

    Args:
        images: The folder.
        count: How many.
        task: What has been learned so far. The images then add to its support images.
        backbone: With no task, the ViT that looks at them, as for `adapt`.
        device: With no task, where that runs.
        report: Is told of the files that are left out.
    """
    say = report or (lambda _: None)
    if count < 1:
        raise UserError(f"count is {count}, and must be 1 or more.")
    if task is not None and task.centroids is None:
        raise UserError("this task has no record of its support images. Adapt again, or leave the task out.")
    sources = images_without_predictions(Path(images).expanduser(), say)
    if len(sources) > MOST_IMAGES:
        say(f"Considering {MOST_IMAGES} of the {len(sources)} images, evenly spread by name.")
        sources = [sources[row] for row in spread_evenly(np.arange(len(sources)), MOST_IMAGES)]

    viewer = task.viewer if task else _plain_viewer(backbone, device)
    failures: list[str] = []
    shuffled = [sources[row] for row in np.random.default_rng(0).permutation(len(sources))]
    scenes = readable(task.open if task else _open_alone, shuffled, failures, "looking")
    seen = ((source, _tokens(viewer, scene)) for source, scene in scenes)
    surveyed = list(islice(seen, SURVEYED))
    if not surveyed:
        raise UserError(f"none of the images in {images} can be read. {' '.join(failures[:1])}")
    support = [] if task is None or task.centroids is None else [task.centroids[0].float().cpu()]
    directions = Directions(torch.cat([*support, *(tokens for _, tokens in surveyed)]))
    offers = {source: directions.information(tokens) for source, tokens in chain(surveyed, seen)}
    for failure in failures:
        say(f"Left out: {failure}")
    known = TASK_WORTH * sum(map(directions.information, support))
    chosen = _most_telling(torch.stack(list(offers.values())), known, count)
    return [list(offers)[number] for number in chosen]


def _plain_viewer(backbone: str | None, device: Device) -> Viewer:
    base = Base.plain(backbone).to(chosen_device(device))
    size = SIDE, SIDE
    return Viewer(task_model(base.network, None, 1), Plan(size, (), size, None)).eval()


def _open_alone(source: Path) -> Scene:
    """With its own black and white, since there are no support images to set them."""
    raster = open_image(source)
    return Scene.open(raster, Bands.of([exposure(raster)]), checked=False)


@torch.no_grad()
def _tokens(viewer: Viewer, scene: Scene) -> Tensor:
    with best_precision(viewer.model.readout.fine.weight.device):
        return tokens_of(viewer, scene.thinned()).float().cpu()


class Directions:
    """Those in which some images' tokens vary most. On average they have a variance of one."""

    def __init__(self, tokens: Tensor) -> None:
        self.mean = tokens.mean(0)
        variances, axes = torch.linalg.eigh(tokens.T.cov(correction=0))
        self.axes = axes[:, -DIRECTIONS:] / variances[-DIRECTIONS:].mean().clamp_min(1e-12).sqrt()

    def information(self, tokens: Tensor) -> Tensor:
        """What labels for one image's tokens would tell a ridge regression."""
        along = F.pad((tokens - self.mean) @ self.axes, (0, 1), value=CONSTANT)
        return along.T @ along / len(along)


def _most_telling(offers: Tensor, known: Tensor | float, count: int) -> list[int]:
    """Each in turn is the image that leaves the least variance in the regression's weights and predictions.

    The weights' favours rare things. The predictions' favours a common kind of image that none of the chosen is like.
    """
    importance = torch.eye(offers.shape[1]) + offers.mean(0)
    information = torch.eye(offers.shape[1]) + known
    chosen: list[int] = []
    for _ in range(min(count, len(offers))):
        variances = (torch.linalg.inv(information + offers) * importance).sum((1, 2))
        variances[chosen] = math.inf
        chosen.append(int(variances.argmin()))
        information = information + offers[chosen[-1]]
    return chosen
