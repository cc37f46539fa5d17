import copy
import itertools

import pytest
import torch
from helpers import changed, snapshot
from torch import nn

from unidense_pl.adaptation.loop import tune


def problem():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(32, 8)
    return model, x, lambda model, x: (model(x).float() - x[:, :1]).square().mean()


def test_it_matches_plain_adam_on_a_copy_and_leaves_the_model_alone():
    model, x, loss = problem()
    before, plain = snapshot(model), copy.deepcopy(model)
    assert tune(model, itertools.repeat([x]), loss, 1, {"0": 0, "2": 0.1}).keys() == {"2.weight", "2.bias"}
    tuned = tune(model, itertools.repeat([x]), loss, 3, {"0": 0.01, "2": 0.1})
    optimizer = torch.optim.Adam(
        [{"params": plain[0].parameters()}, {"params": plain[2].parameters(), "lr": 0.1}], 0.01
    )
    for _ in range(3):
        plain.zero_grad()
        loss(plain, x).backward()
        optimizer.step()
    torch.testing.assert_close(tuned, dict(plain.state_dict()))
    assert not changed(before, model.state_dict()) and all(p.grad is None for p in model.parameters())


def test_it_learns_inside_one_autocast_block_as_in_fp32():
    model, x, loss = problem()
    losses = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            tuned = tune(model, itertools.repeat([x]), loss, 40, {"0": 0.02, "2": 0.02})
        losses.append(loss(lambda x, tuned=tuned: torch.func.functional_call(model, tuned, x), x).item())
    assert losses[1] == pytest.approx(losses[0], abs=0.01) and losses[1] < 0.05 * loss(model, x)
