"""A few vectors that stand for many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.hardware import full_precision

ROUNDS = 8


def k_means(tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """On unit vectors. A centroid that loses all its tokens becomes zero."""
    order = torch.randperm(len(tokens), generator=generator)
    centroids = tokens[order[torch.arange(count) % len(order)]]
    with full_precision(tokens.device):
        for _ in range(ROUNDS):
            members = F.one_hot((tokens @ centroids.T).argmax(1), count).float()
            centroids = F.normalize(members.T @ tokens, dim=1)
    return centroids
