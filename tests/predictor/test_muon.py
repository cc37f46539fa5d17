import pytest
import torch

from unidense_pl.predictor.muon import orthogonal


@pytest.mark.parametrize("shape", [(8, 40), (16, 16), (30, 10)])
def test_muon_keeps_a_gradients_directions_and_evens_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonal(left * torch.logspace(-1, 0.5, min(shape)) @ right) @ right.T
    assert (evened - evened.diagonal().diag()).abs().max() < 1e-3
    assert evened.diagonal().min() > 0.6 and evened.diagonal().max() < 1.25
