"""Values beyond the range of the support's labels."""

import numpy as np
import pytest
import torch

from unidense_pl.labels.pairs import gather_pairs
from unidense_pl.labels.survey import read_support

RAMP = np.linspace(0, 1, 100 * 100).reshape(100, 100)


def extremes(label, ignore=()):
    """The least and the most that a task of this label can predict."""
    pairs = gather_pairs(None, [np.zeros(label.shape, np.uint8)], [label])
    encoding = read_support(pairs, "values", [(), *ignore]).encoding
    return encoding.units(encoding.task.decode(torch.tensor([[[-99.0], [99.0]]]))).ravel().tolist()


@pytest.mark.parametrize(
    ("label", "ignore", "expected"),
    [
        (np.float32(3000 + 1000 * RAMP), (), [2000, 5000]),
        (np.float32(3000 + 1000 * RAMP.clip(max=0.9)), (), [2100, 3900]),  # it saturates
        (np.float32(0.1 + 0.8 * RAMP), (), [0.01, 0.99]),  # shares
        (np.float32(-0.9 + 1.8 * RAMP), (), [-0.99, 0.99]),  # cosines
        (np.float32(359 * RAMP), (), [0, 359.9]),
        (np.float32(-500 + 1000 * RAMP), (), [-1500, 1500]),
        (np.float32(1000 * RAMP), (), [0, 2000]),
        (np.float32(1000 * 10**RAMP), (), [100, 19000]),  # learned as a logarithm
        (np.uint16(1 + 60000 * RAMP), [(65000,)], [1, 64500]),  # neither 0 nor the marker may be reached
    ],
)
def test_values_pass_an_end_unless_it_is_a_bound(label, ignore, expected):
    assert extremes(label, ignore) == pytest.approx(expected, rel=1e-4, abs=1e-4)
