import numpy as np
import pytest

from qsabench.stats.steps import find_steps


@pytest.mark.parametrize(
    ("costs", "steps"),
    [
        ([], []),
        ([1], []),
        ([1, 1.1], []),
        ([1, 2], [1]),
        ([1] * 10 + [1.03] * 10, []),
        ([1] * 10 + [0.8] * 10, [10]),
        ([1] * 6 + [1.2] * 6 + [1] * 6, [6, 12]),
        ([1] * 6 + [3, 3] + [1] * 6, []),
        ([1.3] + [1] * 12, []),
        ([1] + [1.15] * 12, [1]),
        ([1] * 12 + [1.15], [12]),
        ([1] * 6 + [1.3] + [1] * 6 + [1.3], []),
        ([1] * 8 + [1.6] + [1.15] * 8, [8]),
        ([1] * 8 + [1.9, 1.03] + [1.15] * 8, [10]),
        ([1] + [1.15] * 6 + [2] + [1.15] * 6, [1]),
        ([1] * 6 + [2] + [1] * 6 + [0.85], [13]),
    ],
)
def test_a_step_is_a_level_that_stays(costs, steps):
    assert find_steps(costs, 5) == steps


def test_the_commit_that_slowed_it_is_marked_and_no_other():
    dice, right, false = np.random.default_rng(0), 0, 0
    for slow in dice.integers(1, 20, 200):
        noise = dice.lognormal(0, 0.02, 20)
        right += find_steps(noise * np.where(np.arange(20) >= slow, 1.15, 1), 8) == [slow]
        false += bool(find_steps(noise, 5))
    assert right >= 180 and false <= 4
