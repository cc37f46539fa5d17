import math

import pytest
import torch

from unidense_pl.moe.information import RunningInformation, mutual_information
from unidense_pl.moe.router import Gate


def by_definition(probability):
    joint = probability / len(probability)
    marginals = joint.sum(2, keepdim=True) * joint.sum(0, keepdim=True)
    return (joint * (joint / marginals).log()).sum((0, 2)).mean()


def test_known_values():
    assert mutual_information(torch.eye(3)[:, None]) == pytest.approx(math.log(3))
    assert mutual_information(torch.tensor([0.2, 0.8]).expand(4, 2, 2)) == pytest.approx(0, abs=1e-7)


def evenness(probability):
    return -(probability.var(-1, correction=0) / probability.mean(-1).detach() ** 2).mean()


@pytest.mark.parametrize("reward", [by_definition, evenness])
def test_the_sum_of_the_tasks_surrogates_has_the_true_gradient(reward):
    logits = [torch.randn(5, 4, 3, requires_grad=True), torch.randn(5, 1, 6, requires_grad=True)]
    layers = [layer.softmax(-1) for layer in logits]
    flat = torch.cat([layer.flatten(1) for layer in layers], 1)
    running = RunningInformation([Gate(8, 12, 4, 4), Gate(8, 6, 2, 1)], tasks=5, load_balancing=reward is evenness)
    running.update(flat.detach())

    true, surrogate = sum(map(reward, layers)), sum(running.surrogate(task, flat[task]) for task in range(5))
    torch.testing.assert_close(running.reward(), true)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, retain_graph=True) for y in (surrogate, true)))
