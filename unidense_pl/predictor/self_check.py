"""What `adapt` can say of its own result, from the maps of readouts that have not seen their images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.ridge import pooled_labels
from unidense_pl.hardware import best_precision
from unidense_pl.labels.encodings import ClassEncoding, ObjectEncoding
from unidense_pl.labels.rasters.raster import capped, name_of, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import Support
from unidense_pl.models.backbone import resize
from unidense_pl.predictor.multiscale import Viewer
from unidense_pl.predictor.prediction import decide, with_objects
from unidense_pl.predictor.scores import Scores, figure
from unidense_pl.predictor.scoring import scorer
from unidense_pl.tasks.task import Classes

REFINED_IMAGES = range(3, 11)
REFINED_CELLS = 3_000_000  # in all of them, which bounds the time
SCORED_SIDE = 768
COMPARED_SIDE = 96
RIVALS = 4  # other images whose predictions are tried on each label
LEAST_GAIN = 0.95  # a task has learned if its error is under this share of a constant's and of the rivals'
SURE_GAIN = 0.15  # or under this share of a constant's, as where all labels are nearly the same
OUTLYING = 2.0  # a label is in doubt from this many times the typical error,
NO_BETTER = 0.8  # if that is over this share of the rivals' error too
SHARPNESSES = torch.logspace(-2, 2, 17, base=2)
CALIBRATION_SIDE = 96


@dataclass(frozen=True)
class SelfCheck:
    estimate: Scores | None = None  # unless there is only one image
    learned: bool = True
    doubtful: Sequence[str] = ()  # images whose labels disagree with the rest
    one_scene: bool = False
    sharpness: float = 1.0  # the factor on the logits that gives the best probabilities

    def lines(self) -> list[str]:
        if self.estimate is None:
            return ["There is no estimate of the error: that takes labels of two images."]
        scores = self.estimate
        lines = [
            f"Estimated error ({scores.measure}) on {scores.images} held-out images: {figure(scores.error)}. "
            f"A constant's is {figure(scores.constant)}."
        ]
        if self.one_scene:
            lines.append("Most images are nearly the same, so any estimate holds only for more of that scene.")
        if not self.learned:
            lines.append(
                "NOTHING WAS LEARNED: a held-out label is matched as well by a constant, or by another image's "
                "prediction. Check that each label belongs to its image, and that the images show what is labelled."
            )
        if self.doubtful:
            lines.append(f"These labels disagree with the rest, so check them: {', '.join(self.doubtful)}")
        return lines


@torch.no_grad()
def check(viewer: Viewer, support: Support, held_out: Mapping[int, Tensor]) -> SelfCheck:
    if len({support.groups[index] for index in held_out}) < 2:
        return SelfCheck()
    own, rivals, constant = _errors(support, held_out)
    total, rivals_total, constant_total = (sum(errors.values()) for errors in (own, rivals, constant))
    learned = total < LEAST_GAIN * min(rivals_total, constant_total) or total < SURE_GAIN * constant_total
    outlying = OUTLYING * median(own.values())
    doubtful = [n for n in own if learned and own[n] > max(outlying, NO_BETTER * rivals[n], SURE_GAIN * constant[n])]
    names = dict.fromkeys(_name(support, index) for index in doubtful)
    with best_precision(viewer.model.readout.fine.weight.device):
        estimate, sharpness = refined_scores(viewer, support, held_out)
    return SelfCheck(estimate, learned, list(names), support.is_one_scene, sharpness)


def _name(support: Support, index: int) -> str:
    image = support.images[index]
    name = name_of(image.raster if isinstance(image, Scene) else image)
    return f"image {index}" if name == name_of(None) else name


def _errors(support: Support, held_out: Mapping[int, Tensor]) -> list[dict[int, float]]:
    """Each label's squared error: of its own image's prediction, of other images' and of a constant.

    Labels often share a layout, such as sky above a road. Other images' predictions have that too.
    """
    task = support.encoding.task
    size = [min(side, COMPARED_SIDE) for side in next(iter(held_out.values())).shape[-2:]]
    outputs = {}
    truths = {}
    for index, maps in held_out.items():
        label = support.label(index, maps.shape[-2:])
        outputs[index] = F.adaptive_avg_pool2d(maps.float().cpu(), (size[0], size[1]))
        truths[index] = pooled_labels(task.targets(label), task.pixel_weights(label), size)
    total = sum((targets * weights).sum((2, 3), keepdim=True) for targets, weights in truths.values())
    mean = total / max(1e-9, sum(float(weights.sum()) for _, weights in truths.values()))

    def error(index: int, output: Tensor | float) -> float:
        targets, weights = truths[index]
        return float((weights * (output - targets).square()).mean())

    indices = list(held_out)
    rivals = {}
    for place, index in enumerate(indices):
        others = [n for n in indices[place:] + indices[:place] if support.groups[n] != support.groups[index]]
        rivals[index] = fmean(error(index, outputs[other]) for other in others[:RIVALS])
    return [{n: error(n, outputs[n]) for n in indices}, rivals, {n: error(n, mean) for n in indices}]


@torch.no_grad()
def refined_scores(viewer: Viewer, support: Support, held_out: Mapping[int, Tensor]) -> tuple[Scores, float]:
    """If the refiner has seen these images, the scores are somewhat too good. Also the best sharpness."""
    encoding = support.encoding
    plan = viewer.plan
    count = min(max(REFINED_CELLS // math.prod(plan.grid or plan.coarse), REFINED_IMAGES[0]), REFINED_IMAGES[-1])
    tally = scorer(encoding, support)
    losses = torch.zeros_like(SHARPNESSES)
    for index in list(held_out)[:: math.ceil(len(held_out) / count)]:
        scene = support.scene(index)
        maps = viewer.refined(scene.tensor(plan.size).to(held_out[index].device), held_out[index]).float().cpu()
        if isinstance(encoding, ClassEncoding):
            losses += _losses_by_sharpness(maps, support.label(index, maps.shape[-2:]))
        else:
            maps = encoding.task.decode(maps)
        rows, columns = scene.filled(maps.shape[-2:])
        truth = support.truth(index)
        size = capped(truth.shape[:2], SCORED_SIDE)
        small = nearest(truth, size) if isinstance(encoding, ObjectEncoding) else support.resized(index, size)
        decided = decide(encoding, resize(maps[..., :rows, :columns].contiguous(), size)[0])
        tally.add(with_objects(encoding, decided), small, scene.holes())
    return tally.scores(), float(SHARPNESSES[losses.argmin()]) if losses.any() else 1.0


def _losses_by_sharpness(logits: Tensor, label: Tensor) -> Tensor:
    every = math.ceil(math.prod(label.shape[-2:]) ** 0.5 / CALIBRATION_SIDE)
    logits, label = logits[..., ::every, ::every], label[..., ::every, ::every]
    unweighted = Classes(logits.shape[1])
    return torch.cat([unweighted.loss(sharpness * logits, label) for sharpness in SHARPNESSES])
