import numpy as np
import pytest
from scipy import stats

from unidense_pl.reporting.comparison import paired, shared_experts
from unidense_pl.tasks.taskonomy import TASKONOMY


def test_one_task_is_a_paired_t_test_on_the_logarithms_of_errors():
    ours, theirs = [0.62, 0.55, 0.71], [0.60, 0.50, 0.69]
    interval = stats.ttest_rel(np.log(1 - np.array(ours)), np.log(1 - np.array(theirs))).confidence_interval()
    difference = paired(TASKONOMY, {"segment_semantic": ours, "normal": [1, 2, 3]}, {"segment_semantic": theirs})
    assert difference[1:] == pytest.approx(np.expm1(interval)) and difference.change < 0


def test_intervals_hold_the_true_change_as_often_as_they_claim():
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        theirs = {task: rng.uniform(5, 20, 3) for task in ("normal", "reshading")}
        ours = {task: theirs[task] * 0.9 * rng.lognormal(0, s, 3) for task, s in zip(theirs, (0.1, 0.04), strict=True)}
        difference = paired(TASKONOMY, ours, theirs)
        held += difference.low < -0.1 < difference.high
    assert 930 < held < 985


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([8, 9, 7.1], "better"), ([12, 13.4, 11], "worse"), ([9, 12, 9], "tie"), ([10, 11, 9], "tie"), ([1], "unknown")],
)
def test_verdicts(ours, verdict):
    assert paired(TASKONOMY, {"normal": ours}, {"normal": [10, 11, 9]}).verdict == verdict


def test_experts_in_common():
    ours = [[0.8, 0.2, 0, 0.1, 0.9, 0], [0.6, 0.4]]
    theirs = [[0.7, 0.1, 0.2, 0, 0.3, 0.7], [0.9, 0.1]]
    assert shared_experts(ours, theirs) == (1 / 2 + 1) / 2
