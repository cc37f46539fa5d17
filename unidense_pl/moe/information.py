"""Mutual information between tasks and experts (Eq. 13), and load balancing, which the paper compares it with.

Shapes: T tasks, G groups, C experts in a group. `probability[t]` is task t's mean softmax within each group.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unidense_pl.moe.router import Gate, Usage


def log_ratio(probability: Tensor) -> Tensor:
    """log(J / (P Q)) for [T, G, C], where J = probability / T and tasks are equally likely."""
    probability = probability.clamp_min(1e-12)
    return (probability / probability.mean(0)).log()


def mutual_information(probability: Tensor) -> Tensor:
    """I(task; expert) in nats for [T, G, C], taken within each group and averaged over groups."""
    return (probability * log_ratio(probability)).sum(-1).mean()


def imbalance(probability: Tensor) -> Tensor:
    """The squared coefficient of variation of a task's load within a group, averaged over tasks and groups."""
    return (probability.shape[-1] * probability.square().sum(-1) - 1).mean()


class RunningInformation(nn.Module):
    """The information of all layers, in a form that splits over tasks, ranks and micro-batches.

    I is not linear in J, but its gradient is that of J times a constant log(J / (P Q)). That constant comes from a
    running mean, which all ranks update once a step from the whole batch. With `load_balancing`, the reward is minus
    the imbalance instead, whose slope comes from the same mean.
    """

    probability: Tensor  # [T, experts of all layers]
    updates: Tensor

    def __init__(self, gates: Sequence[Gate], tasks: int, momentum: float = 0.9, load_balancing: bool = False) -> None:
        super().__init__()
        self.gates = list(gates)
        self.momentum = momentum
        self.load_balancing = load_balancing
        even = torch.cat([torch.full((gate.experts,), gate.groups / gate.experts) for gate in gates])
        self.register_buffer("probability", even.repeat(tasks, 1))
        self.register_buffer("updates", torch.zeros(()))

    @staticmethod
    def flatten(usage: Sequence[Usage]) -> Tensor:
        return torch.cat([layer.probability.flatten(-2) for layer in usage], -1)

    def surrogate(self, tasks: int | slice, probability: Tensor) -> Tensor:
        """Some tasks' term, for their flattened usage. The sum over tasks has the gradient of the reward."""
        slopes = []
        for layer in self._layers():
            task_count, groups, _ = layer.shape
            slopes.append(self._slope(layer).flatten(1) / (task_count * groups))
        return (probability * torch.cat(slopes, 1)[tasks]).sum()

    def update(self, probability: Tensor) -> None:
        self.updates += 1
        # The first updates give a plain mean, so that the even start leaves no trace.
        share = (1 / self.updates).clamp_min(1 - self.momentum)
        self.probability.lerp_(probability, share)

    def value(self) -> Tensor:
        """The sum over layers."""
        return torch.stack([mutual_information(layer) for layer in self._layers()]).sum()

    def reward(self) -> Tensor:
        if self.load_balancing:
            return -torch.stack([imbalance(layer) for layer in self._layers()]).sum()
        return self.value()

    def _slope(self, layer: Tensor) -> Tensor:
        if self.load_balancing:
            return -2 * layer.shape[-1] * layer  # the derivative of minus the imbalance
        return log_ratio(layer)

    def _layers(self) -> list[Tensor]:
        layers = self.probability.split([gate.experts for gate in self.gates], 1)
        return [layer.unflatten(1, (gate.groups, -1)) for layer, gate in zip(layers, self.gates, strict=True)]
