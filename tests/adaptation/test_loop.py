import copy
import itertools

import pytest
import torch
from helpers import changed, snapshot
from torch import nn

from unidense_pl.adaptation.loop import Phase, tune
from unidense_pl.predictor.muon import orthogonal


def problem():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(32, 8)
    return model, x, lambda model, x: (model(x).float() - x[:, :1]).square().mean()


def test_phases_match_plain_adam_on_a_copy_and_leave_the_model_alone():
    model, x, loss = problem()
    before, plain = snapshot(model), copy.deepcopy(model)
    tuned = tune(model, itertools.repeat([x]), loss, [Phase(3, {"2": 0.1}), Phase(2, {"0": 0.01, "2": 0})])
    for steps, layer, rate in ((3, plain[2], 0.1), (2, plain[0], 0.01)):
        optimizer = torch.optim.Adam(layer.parameters(), rate)
        for _ in range(steps):
            plain.zero_grad()
            loss(plain, x).backward()
            optimizer.step()
    torch.testing.assert_close(tuned, dict(plain.state_dict()))
    assert not changed(before, model.state_dict()) and all(p.grad is None for p in model.parameters())


def test_it_learns_inside_one_autocast_block_as_in_fp32():
    model, x, loss = problem()
    phases, losses = [Phase(40, {"0": 0.02, "2": 0.02})], []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            tuned = tune(model, itertools.repeat([x]), loss, phases)
        losses.append(loss(lambda x, tuned=tuned: torch.func.functional_call(model, tuned, x), x).item())
    assert losses[1] == pytest.approx(losses[0], abs=0.01) and losses[1] < 0.05 * loss(model, x)


@pytest.mark.parametrize("shape", [(8, 40), (16, 16), (30, 10)])
def test_muon_keeps_a_gradients_directions_and_evens_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonal(left * torch.logspace(-1, 0.5, min(shape)) @ right) @ right.T
    assert (evened - evened.diagonal().diag()).abs().max() < 1e-3
    assert evened.diagonal().min() > 0.6 and evened.diagonal().max() < 1.25
