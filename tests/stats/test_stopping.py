"""The schedule, the stopping rule, and the two signs that keep sampling or warn."""

import random
from collections import Counter

import numpy as np
import pytest

from qsabench.stats.drift import find_drift
from qsabench.stats.estimate import estimate
from qsabench.stats.schedule import Blocks
from qsabench.stats.stopping import is_enough, next_look
from qsabench.stats.verdict import hides_stalls, judge


def blocks(speedup, spread, count=32):
    """Block ratios spread evenly about `speedup`, so that the estimate is exactly that."""
    ratios = speedup * np.exp(np.linspace(-spread, spread, count))
    return np.repeat(ratios[:, None], 2, axis=1), np.ones((count, 2))


def test_blocks_are_abba_or_its_mirror_by_a_fair_coin():
    coin = random.Random(0)
    orders = Counter("".join(Blocks(("A", "B"), coin).next_order()) for _ in range(1000))
    assert orders.keys() == {"ABBA", "BAAB"}
    assert 450 < orders["ABBA"] < 550
    assert "".join(Blocks(("A", "B"), None).next_order()) == "ABBA"


def test_looks_start_at_32_and_grow_by_half():
    assert [next_look(count) for count in (0, 32, 48, 72)] == [32, 48, 72, 108]


@pytest.mark.parametrize(
    ("speedup", "spread", "verdict", "enough"),
    [
        (1.0, 0.01, "same", True),
        (1.0, 0.025, "same", False),
        (1.05, 0.05, "faster", False),
        (1.5, 0.05, "faster", True),
        (1 / 1.5, 0.05, "slower", True),
        (1.009, 0.01, "inconclusive", False),
    ],
)
def test_sampling_stops_on_width_and_never_on_significance(speedup, spread, verdict, enough):
    control, candidate = blocks(speedup, spread)
    assert judge(estimate(control, candidate), 1) == verdict
    assert is_enough(control, candidate, 0, 1) == enough


def test_a_coarse_clock_is_never_enough():
    assert not is_enough(*blocks(1.0, 0), 0.02, 1)


@pytest.mark.parametrize(("stalls", "verdict"), [(0, "faster"), (2, "inconclusive"), (24, "slower")])
def test_sampling_goes_on_while_stalls_are_only_suspected(stalls, verdict):
    control, candidate = blocks(1.2, 0.001)
    candidate[:stalls, 0] = 10
    found = estimate(control, candidate)
    assert (judge(found, 1), hides_stalls(found, 1)) == (verdict, bool(stalls))
    assert is_enough(control, candidate, 0, 1) == (not stalls)
    assert is_enough(np.tile(control, (9, 1)), np.tile(candidate, (9, 1)), 0, 1) == (stalls != 2)


def test_drift_is_the_change_from_the_first_quarter_to_the_last():
    steady = np.ones((40, 2))
    assert find_drift(steady) is None
    assert find_drift(np.concatenate([steady, 1.2 * steady])) == pytest.approx(0.2)
    assert find_drift(np.concatenate([steady, 1.05 * steady])) is None
