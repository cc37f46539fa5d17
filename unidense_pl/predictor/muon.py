"""Muon (Jordan et al., 2024): momentum, made orthogonal before it is applied."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # applied five times, it takes every singular value to about 1


class Muon(torch.optim.Optimizer):
    """torch's own takes no convolution kernels, and works in bf16, which most CPUs can only emulate."""

    def __init__(self, kernels: Iterable[Tensor], lr: float) -> None:
        super().__init__(kernels, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                mean = self.state[kernel].setdefault("mean", torch.zeros_like(kernel))
                mean.lerp_(kernel.grad, 1 - MOMENTUM)
                direction = orthogonal(kernel.grad.lerp(mean, MOMENTUM).flatten(1))
                kernel.sub_(direction.view(kernel.shape), alpha=group["lr"])


def orthogonal(matrix: Tensor) -> Tensor:
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
