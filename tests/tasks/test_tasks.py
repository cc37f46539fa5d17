import math

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared

from unidense_pl.tasks import metrics
from unidense_pl.tasks.task import Classes, Masks, Values
from unidense_pl.tasks.taskonomy import TASKONOMY

NAN = math.nan


def row(*channels):
    return torch.tensor(channels, dtype=torch.float32)[None, :, None]


def score(metric, *batches):
    for prediction, labels in batches:
        metric.update(prediction, labels)
    return float(metric.compute())


@needs_shared
@pytest.mark.parametrize("name", [task.name for task in TASKONOMY.tasks])
def test_labels_masks_and_scores_match_the_benchmarks_code(name):
    reference, task = np.load(SHARED / "data/protocol/reference.npz"), TASKONOMY.task(name)
    files = {k: torch.from_numpy(np.atleast_3d(reference[f"file/{k}"])).permute(2, 0, 1)[None] for k in task.files}
    with torch.autocast("cpu", torch.bfloat16):  # labels are made inside the training step
        labels = task.labels(files)
    valid = reference[f"valid/{name}"]
    assert np.array_equal(~labels[0].isnan().numpy(), valid)
    assert np.abs(labels[0].numpy() - reference[f"label/{name}"])[valid].max() < 1e-4
    if not task.classes:
        prediction = torch.from_numpy(reference[f"prediction/{name}"])[None]
        benchmark = metrics.new_metric(task.metrics[0], task.kind)
        assert score(benchmark, (prediction, labels)) == pytest.approx(reference[f"score/{name}"], abs=1e-4)


def test_folds_are_numbered_as_in_the_paper():
    held_out = [[task.short for task in TASKONOMY.test_tasks(fold)] for fold in range(1, 6)]
    assert held_out == [["SS", "SN"], ["ED", "ZD"], ["TE", "OE"], ["K2", "K3"], ["RS", "PC"]]
    assert all(len(TASKONOMY.base_tasks(fold)) == 8 for fold in range(1, 6))


def test_the_benchmarks_figures_and_the_true_ones():
    errors = row([0.5, 0.5, 0.5]), row([0.2, 0.9, NAN])
    assert score(metrics.BenchmarkError(), errors) == pytest.approx(0.7 / 3)
    assert score(metrics.RootMeanSquare(), errors) == pytest.approx(math.sqrt(0.25 / 2))
    # Right against forward, and a hole.
    normals = row([1, 1], [0.5, 0.5], [0.5, 0.5]), row([0.5, 128 / 255], [0.5, 128 / 255], [1, 128 / 255])
    assert score(metrics.Angle(), normals) == pytest.approx(90)
    assert score(metrics.BenchmarkAngle(), [n[..., :1] for n in normals]) == pytest.approx(
        math.degrees(math.acos(5 / 6))
    )


def test_iou_is_pooled_over_pixels_at_a_threshold_of_one_fifth():
    task = TASKONOMY.task("segment_semantic").only("bed").kind
    first = task.decode(row([0.21, 0.19, 0.9]).logit()), row([1, 1, 0])
    assert score(metrics.IoU(), first, (row([1, 1, 1]), row([1, 1, 1]))) == pytest.approx(4 / 6)


@pytest.mark.parametrize(
    ("task", "output", "expected"),
    [
        (Values(1), row([0.5, 9]), 0.5),
        (Masks(1), row([0, 9]), math.log(2)),
        (Classes(3), row(*[[0, 9]] * 3), math.log(3)),
    ],
)
def test_losses_average_each_images_labelled_pixels(task, output, expected):
    labels = torch.cat([row([1, NAN]), row([NAN, NAN])])
    output = output.repeat(2, 1, 1, 1).requires_grad_()
    losses = task.loss(output, labels)
    assert losses.tolist() == pytest.approx([expected, 0])
    (gradient,) = torch.autograd.grad(losses.sum(), output)
    assert gradient.isfinite().all() and not gradient[..., 1].any()


def test_a_flat_image_has_no_texture_edges():
    assert not TASKONOMY.task("edge_texture").labels({"rgb": torch.full((1, 3, 32, 32), 77)}).any()
