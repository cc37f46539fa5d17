"""The closed-form start of a readout: ridge regression from its features to the support labels.

Shapes: P pixels, F inputs of the readout, C output channels. Moments are over the columns [inputs, 1, targets].
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cache, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.hardware import full_precision, in_float64
from unidense_pl.models.readout import Features, Readout
from unidense_pl.tasks.task import Classes, Task, Values

FOLDS = 3
PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 0.5, 2.5, 12.0, 60.0)  # for inputs of unit variance
FIRST_PENALTY = 4  # the index at which the search starts
LEAST_SHARE = 0.1  # a readout has seen a class if it has seen this share of its pixels
CALIBRATION_IMAGES = 12
CALIBRATION_PIXELS = 65536
FIRST_LOG_SCALE = 1.5  # of the factor from a regression's outputs to logits
MOST_LOG_SCALE = 8
BAND_PIXELS = 16384  # an image's moments are summed in bands of about this size, which bounds the memory


class Ridge:
    """Normal equations that are summed image by image, in folds of images. More images take no more memory."""

    def __init__(self, readout: Readout, task: Task, folds: int = FOLDS) -> None:
        self.readout = readout
        self.task = task
        self.fold_count = folds
        self.device = readout.fine.weight.device
        self.folds: list[Tensor] = []
        self.images = 0
        self.groups: dict[int, int] = {}  # each one's place in the order of arrival

    def add(self, views: Sequence[Features], labels: Tensor, group: int | None = None) -> int | None:
        """One image, seen in one or more ways. Returns its fold, unless it has no labelled pixel.

        Images of one `group` share a fold. By default each is its own.
        """
        weights = self.task.pixel_weights(labels)
        if not weights.any():
            return None
        with full_precision(self.device):
            targets = self.task.targets(labels)
            kernel = self.readout.kernel
            each_view = (
                _moments(view, pooled_labels(targets, weights, view.fine.shape[-2:]), kernel) for view in views
            )
            moments = reduce(torch.add, each_view)
        fold = self.groups.setdefault(self.images if group is None else group, len(self.groups)) % self.fold_count
        self.images += 1
        if fold == len(self.folds):
            self.folds.append(moments)
        else:
            self.folds[fold] += moments
        return fold

    def absorb(self, other: "Ridge") -> None:
        """Further views of the same images."""
        for fold, more in zip(self.folds, other.folds, strict=True):
            fold += more

    def held_out_errors(self, other: "Ridge", penalty: float) -> tuple[float, float, float]:
        """Squared errors on held-out images: in its own views, in `other` views of them, and of a constant."""
        with full_precision(self.device):
            systems = _without_each_fold(reduce(torch.add, self.folds), self.folds, self.readout)
            solutions = [system.solve(penalty) for system in systems]
            constants = [F.pad(system.target_mean[None], (0, 0, len(system.input_mean), 0)) for system in systems]
            own = _squared_error(solutions, self.folds)
            return own, _squared_error(solutions, other.folds), _squared_error(constants, self.folds)

    def solve(self, penalty: float | None = None) -> tuple[Readout, list[Readout]]:
        """The readout for all images, and for each fold one that has not seen it, if there is another fold.

        By default the penalty is the one that best predicts held-out images. A class that is nearly all in one fold
        keeps its weights there, or whatever learns from held-out outputs would learn that it is never found.
        """
        channels = self.task.channels
        with full_precision(self.device):
            total = reduce(torch.add, self.folds)
            penalty, held_out = _cross_validate(total, self.folds, self.readout, penalty)
            whole = _System(total, self.readout).solve(penalty)
        solutions = [whole]
        one = len(total) - channels - 1  # the row of the constant 1, which ends in each target's sum over the pixels
        for fold, solution in zip(self.folds, held_out, strict=True):
            if isinstance(self.task, Classes):
                only_here = fold[one, -channels:] > (1 - LEAST_SHARE) * total[one, -channels:]
                solution = torch.where(only_here, whole, solution)
            solutions.append(solution)
        readouts = [copy.deepcopy(self.readout) for _ in solutions]
        for readout, solution in zip(readouts, solutions, strict=True):
            readout.assign(solution[:-1].T, solution[-1])
        return readouts[0], readouts[1:]


@torch.no_grad()
def solve_readout(readout: Readout, task: Task, examples: Iterable[tuple[Features, Tensor]]) -> None:
    """Set `readout` from examples of one image each, so that it gives values or logits."""
    ridge = Ridge(readout, task)
    kept: list[tuple[Features, Tensor, int]] = []
    for features, labels in examples:
        fold = ridge.add([features], labels)
        if fold is not None and len(kept) < CALIBRATION_IMAGES and not isinstance(task, Values):
            kept.append((features, labels, fold))
    if not ridge.images:
        for parameter in readout.parameters():
            parameter.zero_()
        return

    solved, held_out = ridge.solve()
    readout.load_state_dict(solved.state_dict())
    if kept:
        with full_precision(ridge.device):
            scale, shift = _calibrate(task, kept, held_out)
        for parameter in readout.parameters():
            parameter.mul_(scale)
        readout.get_parameter("fine.bias").add_(shift)


def pooled_labels(targets: Tensor, weights: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """On the features' grid, as weighted means, with the image's total weight unchanged."""
    if targets.shape[-2:] == size:
        return targets, weights
    total, weight = (F.adaptive_avg_pool2d(maps, (size[0], size[1])) for maps in (targets * weights, weights))
    pixels_per_cell = weights.numel() / weight.numel()
    return total / weight.clamp_min(1e-12), weight * pixels_per_cell


def _moments(features: Features, labels: tuple[Tensor, Tensor], kernel: int) -> Tensor:
    """The sum over one image's pixels of weight * outer(row, row), without ever upsampling the coarse features."""
    targets, weights = labels
    fine = features.fine.float()
    height, width = targets.shape[-2:]
    extra = torch.cat([torch.ones_like(weights), targets], 1)
    padded = F.pad(fine, [kernel // 2] * 4)
    if features.coarse is not None:
        coarse = features.coarse[0].float().flatten(1).T  # [cells, coarse inputs]
        down = _upsampling(features.coarse.shape[-2], height, fine.device)
        across = _upsampling(features.coarse.shape[-1], width, fine.device)

    gram = in_float64(fine.new_zeros(()))  # the moments of all columns but the coarse inputs
    pooled = fine.new_zeros(())  # those columns, weighted and summed onto the coarse grid
    band = max(1, BAND_PIXELS // width)
    for top in range(0, height, band):
        rows = slice(top, top + band)
        patches = F.unfold(padded[..., top : top + band + kernel - 1, :], kernel)[0]
        columns = torch.cat([patches, extra[0, :, rows].flatten(1)])
        weighted = columns * weights[0, :, rows].flatten(1)
        gram = gram + in_float64(weighted @ columns.T)
        if features.coarse is not None:
            pooled = pooled + down[rows].T @ weighted.unflatten(1, (-1, width)) @ across
    if features.coarse is None:
        return gram

    cross = in_float64(pooled.flatten(1) @ coarse)
    size = len(gram) + coarse.shape[1]
    moments = gram.new_empty(size, size)
    # The coarse inputs go in the middle, after the fine ones and before the 1 and the targets.
    middle = slice(len(patches), -extra.shape[1])
    ends = torch.arange(len(gram), device=gram.device)
    ends[len(patches) :] += coarse.shape[1]
    moments[middle, middle] = coarse.T @ (_overlap(down, across, weights[0, 0]) @ coarse)
    moments[ends, middle] = cross
    moments[middle, ends] = cross.T
    moments[ends[:, None], ends] = gram
    return moments


def _upsampling(cells: int, pixels: int, device: torch.device) -> Tensor:
    """[pixels, cells]: bilinear upsampling along one axis, as a matrix."""
    return F.interpolate(torch.eye(cells, device=device)[None], pixels, mode="linear")[0].T


def _overlap(down: Tensor, across: Tensor, weights: Tensor) -> Tensor:
    """[cells, cells]: U' diag(weights) U, where U upsamples in both axes."""
    rows, columns = ((axis[:, :, None] * axis[:, None, :]).flatten(1) for axis in (down, across))
    height, width = down.shape[1], across.shape[1]
    pairs = (rows.T @ weights @ columns).view(height, height, width, width)
    return pairs.transpose(1, 2).reshape(height * width, height * width)


class _System:
    """The normal equations for some moments, with the unpenalised bias eliminated."""

    def __init__(self, moments: Tensor, readout: Readout) -> None:
        shares = readout.penalty_shares()
        one = len(shares)  # the column of the constant 1: inputs come before it, and targets after
        count = float(moments[one, one])
        self.input_mean = moments[one, :one] / count
        self.target_mean = moments[one, one + 1 :] / count
        # This is moments / count - outer(mean, mean), in one pass over the large matrix.
        self.covariance = moments[:one, :one].addr(self.input_mean, self.input_mean, beta=1 / count, alpha=-1)
        self.right = moments[:one, one + 1 :] / count - self.input_mean.outer(self.target_mean)
        # The floor keeps a constant input, whose variance is a rounding error, from getting a huge weight.
        floor = 1e-2 * moments.diagonal()[:one] / count
        self.unit_penalty = shares * (self.covariance.diagonal().clamp_min(0) + floor + 1e-12)

    def solve(self, penalty: float) -> Tensor:
        """[F + 1, C]: weights, then biases."""
        matrix = self.covariance.clone()
        matrix.diagonal().add_(penalty * self.unit_penalty)
        # The matrix is symmetric, and its transpose is already in LAPACK's memory order.
        factor, failed = torch.linalg.cholesky_ex(matrix.mT)
        # Under a tiny penalty, rounding can make it indefinite, and then Cholesky fails.
        weight = torch.linalg.solve(matrix, self.right) if failed else torch.cholesky_solve(self.right, factor)
        bias = self.target_mean - self.input_mean @ weight
        return torch.cat([weight, bias[None]])


def _without_each_fold(total: Tensor, folds: list[Tensor], readout: Readout) -> list[_System]:
    return [_System(total - fold if len(folds) > 1 else total, readout) for fold in folds]


def _cross_validate(
    total: Tensor, folds: list[Tensor], readout: Readout, penalty: float | None
) -> tuple[float, list[Tensor]]:
    """`penalty` or the one that a downhill walk ends at, and for each fold the solution that has not seen it."""
    systems = _without_each_fold(total, folds, readout)
    if penalty is not None or len(folds) == 1:
        penalty = penalty or PENALTIES[FIRST_PENALTY]
        return penalty, [system.solve(penalty) for system in systems]

    @cache
    def solutions(index: int) -> list[Tensor]:
        return [system.solve(PENALTIES[index]) for system in systems]

    @cache
    def error(index: int) -> float:
        return _squared_error(solutions(index), folds)

    best = FIRST_PENALTY
    for step in (1, -1):
        while 0 <= best + step < len(PENALTIES) and error(best + step) < error(best):
            best += step
    return PENALTIES[best], solutions(best)


def _squared_error(solutions: list[Tensor], folds: list[Tensor]) -> float:
    """Of each solution on its fold, summed."""
    minus_targets = -torch.eye(solutions[0].shape[1]).to(solutions[0])
    # A pixel's columns times one of these give its residuals, so a fold's moments give their sum of squares.
    residuals = (torch.cat([solution, minus_targets]) for solution in solutions)
    return sum(float((r * (fold @ r)).sum()) for r, fold in zip(residuals, folds, strict=True))


def _calibrate(
    task: Task, examples: list[tuple[Features, Tensor, int]], held_out: list[Readout]
) -> tuple[Tensor, Tensor]:
    """A regression on one-hot targets gives no logits. Fit one scale and C biases by the task's own loss."""
    outputs = []
    truths = []
    for features, labels, fold in examples:
        all_pixels = labels[0, 0].numel() * len(examples)
        every = max(1, round((all_pixels / CALIBRATION_PIXELS) ** 0.5))
        outputs.append(held_out[fold](features)[..., ::every, ::every].flatten(2))
        truths.append(labels[..., ::every, ::every].flatten(2))
    output = torch.cat(outputs, 2)[..., None]
    labels = torch.cat(truths, 2)[..., None]

    log_scale = output.new_full((), FIRST_LOG_SCALE).requires_grad_()
    shift = output.new_zeros(task.channels).requires_grad_()
    optimizer = torch.optim.LBFGS([log_scale, shift], max_iter=30, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        # The small pull keeps the fit finite where the classes separate perfectly or one is absent.
        pull = 1e-4 * (log_scale.square() + 0.1 * shift.square().mean())
        scale = log_scale.clamp(max=MOST_LOG_SCALE).exp()
        logits = output * scale + shift[:, None, None]
        loss = task.loss(logits, labels)[0] + pull
        loss.backward()
        return loss

    optimizer.step(closure)
    return log_scale.detach().clamp(max=MOST_LOG_SCALE).exp(), shift.detach()
