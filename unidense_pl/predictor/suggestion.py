"""`suggest`: which images to label, so that they show as much as possible of what all of them show."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import task_model
from unidense_pl.data.episodes import spread_evenly
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.bands import Bands
from unidense_pl.labels.images import exposure, open_image
from unidense_pl.labels.listing import list_images, other_files
from unidense_pl.labels.scene import Scene
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.centroids import k_means
from unidense_pl.predictor.folder_prediction import readable
from unidense_pl.predictor.multiscale import Plan, Viewer
from unidense_pl.predictor.output_files import read_mark
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.resemblance import SIDE, tokens_of

MOST_IMAGES = 5000  # of more, this many are considered, evenly spread by name
PARTS = 16  # an image is summed up as this many typical features
MOST_NEEDS = 4096  # of all images' parts, this many have to be covered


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
    sources, others = list_images(Path(images).expanduser())
    if others:
        say(other_files(others))
    if predictions := set(filter(read_mark, sources)):
        say(f"Left out {len(predictions)} files that predict wrote, such as {min(predictions)}.")
        sources = [source for source in sources if source not in predictions]
    if len(sources) > MOST_IMAGES:
        say(f"Considering {MOST_IMAGES} of the {len(sources)} images, evenly spread by name.")
        sources = [sources[row] for row in spread_evenly(np.arange(len(sources)), MOST_IMAGES)]

    viewer = task.viewer if task else _plain_viewer(backbone, device)
    failures: list[str] = []
    scenes = readable(task.open if task else _open_alone, sources, failures, "looking")
    parts = {source: _parts(viewer, scene) for source, scene in scenes}
    for failure in failures:
        say(f"Left out: {failure}")
    if not parts:
        raise UserError(f"none of the images in {images} can be read.")
    known = None if task is None or task.centroids is None else task.centroids[0]
    chosen = _cover(list(parts.values()), known, count)
    return [list(parts)[number] for number in chosen]


def _plain_viewer(backbone: str | None, device: Device) -> Viewer:
    base = Base.plain(backbone).to(chosen_device(device))
    size = SIDE, SIDE
    return Viewer(task_model(base.network, None, 1), Plan(size, (), size, None)).eval()


def _open_alone(source: Path) -> Scene:
    """With its own black and white, since there are no support images to set them."""
    raster = open_image(source)
    return Scene.open(raster, Bands.of([exposure(raster)]), checked=False)


@torch.no_grad()
def _parts(viewer: Viewer, scene: Scene) -> Tensor:
    with best_precision(viewer.model.readout.fine.weight.device):
        tokens = tokens_of(viewer, scene.thinned())
    return k_means(tokens, PARTS, torch.Generator().manual_seed(0)).half().cpu()


def _cover(parts: Sequence[Tensor], known: Tensor | None, count: int) -> list[int]:
    """Each in turn is the image that most improves how well all images' parts are matched by those chosen."""
    everything = torch.cat(list(parts))
    order = torch.randperm(len(everything), generator=torch.Generator().manual_seed(0))
    needs = everything[order[:MOST_NEEDS]].float()

    def matches(offered: Tensor) -> Tensor:
        return (offered.cpu().float() @ needs.T).amax(0)

    offers = torch.stack(list(map(matches, parts)))
    covered = torch.full((len(needs),), -1.0) if known is None else matches(known)
    chosen: list[int] = []
    for _ in range(min(count, len(parts))):
        worth = torch.maximum(offers, covered).sum(1)
        worth[chosen] = -math.inf
        chosen.append(int(worth.argmax()))
        covered = torch.maximum(covered, offers[chosen[-1]])
    return chosen
