import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qsabench.stats.estimate import estimate, in_blocks, is_plain, mean_estimate, t_quantile
from qsabench.stats.verdict import judge


def times(blocks, seed):
    return np.exp(np.random.default_rng(seed).normal(0, 0.1, (2, blocks, 2)))


@pytest.mark.parametrize("blocks", [9, 32, 101])
def test_among_interruptions_the_interval_is_the_sign_tests(blocks):
    control, candidate = times(blocks, blocks)
    control[::4, 0] += 30
    candidate[1::4, 1] += 30
    ratios = np.log(control.min(axis=1) / candidate.min(axis=1))
    found = estimate(control, candidate)
    assert (found.estimator, found.log_speedup) == ("median", pytest.approx(np.median(ratios)))
    assert np.log(found.interval) == pytest.approx(
        tuple(stats.quantile_test(ratios).confidence_interval(0.99))
    )


def test_on_a_quiet_machine_the_interval_is_that_of_the_totals():
    control, candidate = np.exp(np.random.default_rng(0).normal(0, 0.001, (2, 200, 2)))
    found = estimate(control, candidate)
    assert (found.estimator, found.speedup) == ("totals", pytest.approx(control.sum() / candidate.sum()))
    test = stats.ttest_rel(np.log(control.sum(axis=1)), np.log(candidate.sum(axis=1)))
    assert np.log(found.interval) == pytest.approx(tuple(test.confidence_interval(0.99)), abs=1e-6)


@pytest.mark.parametrize(("share", "slowdown"), [(0.3, 0.06), (0.1, 0.2), (0.02, 2)])
def test_a_slowdown_in_some_blocks_is_never_the_same_and_in_the_end_slower(share, slowdown):
    random = np.random.default_rng(0)
    for blocks, allowed in ((50, ("inconclusive", "slower")), (1000, ("slower",))):
        for _ in range(20):
            control, candidate = np.exp(random.normal(0, 0.003, (2, blocks, 2)))
            candidate[random.choice(blocks, round(share * blocks), replace=False)] *= 1 + slowdown
            assert judge(estimate(control, candidate), 1) in allowed


@pytest.mark.parametrize("speedup", [18, 170])
def test_a_clear_win_is_decided_however_uneven_its_calls(speedup):
    control, candidate = times(32, 0)
    candidate[:, 0] *= 1.6
    candidate[::8, 1] *= 4
    found = estimate(control * speedup, candidate)
    assert judge(found, 1) == "faster" and found.speedup == pytest.approx(speedup / 1.49, rel=0.1)


@pytest.mark.parametrize("blocks", [2, 3, 7])
def test_few_blocks_get_a_paired_t_on_their_means(blocks):
    control, candidate = times(blocks, blocks)
    test = stats.ttest_rel(np.log(control.mean(axis=1)), np.log(candidate.mean(axis=1)))
    assert np.log(estimate(control, candidate).interval) == pytest.approx(tuple(test.confidence_interval()))


def test_one_block_gets_its_interval_from_its_two_pairs():
    found = estimate(np.array([[2.0, 2.02]]), np.array([[1.0, 1.0]]))
    assert found.count == 1 and found.interval == pytest.approx((1.887, 2.141), abs=0.001)
    assert mean_estimate(np.array([0.5])).interval is None


@given(st.integers(2, 60), st.integers(0, 1000), st.floats(0.01, 100))
def test_swapping_inverts_and_scaling_multiplies(blocks, seed, factor):
    control, candidate = times(blocks, seed)
    found, swapped = estimate(control, candidate), estimate(candidate * factor, control)
    assert swapped.speedup == pytest.approx(factor / found.speedup)
    # An interval that may end the sampling early is at 99%.
    ends_early = blocks < 8 and is_plain(candidate * factor, control)
    wider = t_quantile(blocks - 1, 0.995) / t_quantile(blocks - 1, 0.975) if ends_early else 1
    assert swapped.half_width / found.half_width in (pytest.approx(1), pytest.approx(wider))


def test_interruptions_of_both_sides_do_not_move_the_estimate():
    control, candidate = np.full((40, 2), 1.1), np.ones((40, 2))
    candidate[::2, 0], control[1::2, 1] = 50, 50
    candidate[:8], control[8:16] = 1000, 1000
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
