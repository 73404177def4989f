import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qsabench.stats.estimate import estimate, in_blocks, mean_estimate


def times(blocks, seed):
    return np.exp(np.random.default_rng(seed).normal(0, 0.1, (2, blocks, 2)))


@pytest.mark.parametrize("blocks", [8, 9, 32, 101])
def test_the_interval_is_yuens(blocks):
    control, candidate = times(blocks, blocks)
    ratios = np.log(control.min(axis=1) / candidate.min(axis=1))
    found = estimate(control, candidate)
    assert found.log_speedup == pytest.approx(stats.trim_mean(ratios, 0.2))
    # Against a constant sample of the same size, SciPy's two-sample test is the one-sample one.
    test = stats.ttest_ind(ratios, np.zeros(blocks), trim=0.2, equal_var=False)
    assert np.log(found.interval) == pytest.approx(
        tuple(test.confidence_interval(0.96 if blocks >= 32 else 0.95))
    )


@pytest.mark.parametrize("blocks", [2, 3, 7])
def test_few_blocks_get_a_paired_t_on_their_means(blocks):
    control, candidate = times(blocks, blocks)
    test = stats.ttest_rel(np.log(control.mean(axis=1)), np.log(candidate.mean(axis=1)))
    assert np.log(estimate(control, candidate).interval) == pytest.approx(tuple(test.confidence_interval()))


def test_one_block_has_no_interval():
    found = estimate(np.array([[2.0, 2.0]]), np.array([[1.0, 1.0]]))
    assert (found.speedup, found.interval) == (pytest.approx(2), None)


@given(st.integers(2, 60), st.integers(0, 1000), st.floats(0.01, 100))
def test_swapping_inverts_and_scaling_multiplies(blocks, seed, factor):
    control, candidate = times(blocks, seed)
    found, swapped = estimate(control, candidate), estimate(candidate * factor, control)
    assert swapped.speedup == pytest.approx(factor / found.speedup)
    assert swapped.half_width == pytest.approx(found.half_width)


def test_interruptions_do_not_move_the_estimate():
    control, candidate = np.full((40, 2), 1.1), np.ones((40, 2))
    candidate[:, 0] = 50
    candidate[:8] = 1000
    assert estimate(control, candidate).speedup == pytest.approx(1.1)


def test_the_tick_is_a_floor_on_the_width():
    assert estimate(np.full((40, 2), 4.0), np.full((40, 2), 2.0), tick=0.1).half_width == pytest.approx(0.05)


def test_a_wild_interval_stays_finite():
    low, high = mean_estimate(np.array([-50.0, 50.0])).interval
    assert 0 < low < 1 < high < math.inf


def test_a_half_block_is_dropped():
    assert in_blocks([1, 2, 3, 4, 5]).tolist() == [[1, 2], [3, 4]]


def test_a_busy_machine_still_shows_five_percent():
    """Half of all calls lose their core for several times their own length."""
    random, found, false_alarms = np.random.default_rng(0), 0, 0
    for _ in range(200):
        work = np.exp(random.normal(0, 0.02, (3, 200, 2)))
        control, same, slower = work * [[[1]], [[1]], [[1.05]]] + 4 * (random.random(work.shape) < 0.5)
        found += estimate(control, slower).interval[1] < 1
        low, high = estimate(control, same).interval
        false_alarms += not low <= 1 <= high
    assert found >= 190
    assert false_alarms <= 10
