"""Teaching a `SharpHead`: to imitate its own backbone on enlarged images, and to predict the base tasks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.adaptation.loop import add_gradient
from unidense_pl.errors import UserError
from unidense_pl.models.sharp_head import WIDTH, SharpHead
from unidense_pl.progress import progress
from unidense_pl.stages.head_lessons import Lesson, Lessons
from unidense_pl.tasks.task import Task, Values

STEPS_PER_STAGE_STEP = 50  # so that a short trial of stage 1 stays short
MOST_STEPS = 3000
RATE = 2e-3
LEAST_CYCLE = 20  # steps: torch's schedule needs two of them to warm up in
TOKEN_DROPOUT = 0.1
ENTROPY_WEIGHT = 4.0  # beside the imitation's squared error
DICE_WEIGHT = 0.5


def step_count(head: SharpHead, stage_steps: int) -> int:
    return head.steps or min(MOST_STEPS, STEPS_PER_STAGE_STEP * stage_steps)


def distil(head: SharpHead, lessons: Lessons, tasks: Sequence[Task], steps: int) -> None:
    device = lessons.teacher.device
    to_teacher = nn.Conv2d(WIDTH, lessons.teacher.shape[1], 1).to(device)
    nn.init.dirac_(to_teacher.weight)
    student = nn.ModuleList([head, to_teacher]).requires_grad_()
    classes = torch.tensor([not isinstance(task, Values) for task in tasks for _ in range(task.channels)]).to(device)

    def loss(_: nn.Module, lesson: Lesson) -> Tensor:
        features = head.half_size(F.dropout2d(lesson.tokens, TOKEN_DROPOUT), lesson.images)
        imitation = to_teacher(_pooled_like(lesson.teacher, features)).float()
        logits = head.base_tasks(features).float()
        return F.mse_loss(imitation, lesson.teacher) + _label_loss(logits, lesson.targets, classes)

    optimizer = torch.optim.AdamW(student.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, max(steps, LEAST_CYCLE), pct_start=0.1)
    for _ in progress(range(steps), "teaching the head", steps, unit="step"):
        value = add_gradient(student, lessons.draw(), loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    head.requires_grad_(False)
    if not value.isfinite():
        raise UserError("the head's training diverged. Try another --seed.")


def _pooled_like(other: Tensor, maps: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(maps, (other.shape[2], other.shape[3]))


def _label_loss(logits: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy, and for the channels that are `classes` a Dice loss, without which small ones are never found."""
    weights = _pooled_like(logits, (~targets.isnan()).float())
    present = _pooled_like(logits, targets.nan_to_num())
    entropy = F.binary_cross_entropy_with_logits(logits, present / weights.clamp_min(1e-6), weights)

    found = logits.sigmoid() * weights
    pixels = 0, 2, 3
    dice = (2 * (found * present).sum(pixels) + 1) / ((found + present).sum(pixels) + 1)
    return ENTROPY_WEIGHT * entropy + DICE_WEIGHT * ((1 - dice) * classes).mean()
