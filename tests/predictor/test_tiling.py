"""Blended tiles give what one pass over the whole image would, wherever that does not depend on the surroundings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from unidense_pl.predictor import tiling
from unidense_pl.predictor.tiling import Axis, blend


def blended(size, tile, output_of, result=None):
    result = result or size
    whole = torch.full((2, *result), torch.nan)
    for (rows, columns), maps in blend(*map(Axis, size, tile, result), output_of, 2, 1000):
        assert whole[:, rows, columns].isnan().all()
        whole[:, rows, columns] = maps
    return whole


@pytest.mark.parametrize("seed", range(20))
def test_any_tiles_in_any_parts_give_back_the_image(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size, tile = rng.integers(1, 700, 2).tolist(), rng.integers(20, 300, 2).tolist()
    monkeypatch.setattr(tiling, "PART_VALUES", int(rng.choice([2**12, 2**23])))
    monkeypatch.setattr(tiling, "KEPT_VALUES", int(rng.choice([1, 2**27])))
    padded = torch.rand(1, 2, size[0] + tile[0], size[1] + tile[1])
    whole = blended(size, tile, lambda window: padded[..., window[0], window[1]])
    torch.testing.assert_close(whole, padded[0, :, : size[0], : size[1]])


@pytest.mark.parametrize("result", [(7, 9), (333, 500)])
def test_one_tile_in_parts_is_a_bilinear_resize(result, monkeypatch):
    monkeypatch.setattr(tiling, "PART_VALUES", 50)
    maps = torch.rand(1, 2, 16, 24)
    expected = F.interpolate(maps, result, mode="bilinear")[0]
    torch.testing.assert_close(blended((100, 150), (100, 150), lambda _: maps, result), expected)


def test_tiles_that_disagree_meet_without_a_step_and_each_is_computed_once():
    windows = []

    def output_of(window):
        windows.append(str(window))
        return torch.rand(1, 2, 1, 1)

    whole = blended((900, 900), (200, 200), output_of)
    assert max(whole.diff(dim=axis).abs().max() for axis in (1, 2)) < 0.05
    assert len(windows) == len(set(windows)) == 36
