import math

import pytest

from qsabench.stats.estimate import Estimate
from qsabench.stats.verdict import effort_to_decide, judge, judge_unpaired


@pytest.mark.parametrize(
    ("percent", "reach", "paired", "unpaired"),
    [
        (0, 0.9, "same", "same"),
        (0.6, 0.1, "same", "same"),
        (0, 1.1, "inconclusive", "inconclusive"),
        (0.9, 0.3, "inconclusive", "inconclusive"),
        (1.5, 1.0, "faster", "inconclusive"),
        (-1.5, 1.0, "slower", "inconclusive"),
        (5, 1.0, "faster", "faster"),
        (-5, 1.0, "slower", "slower"),
        (5, 5.1, "inconclusive", "inconclusive"),
        (50, math.inf, "inconclusive", "inconclusive"),
    ],
)
def test_verdicts_at_a_threshold_of_one_percent(percent, reach, paired, unpaired):
    found = Estimate.around(percent / 100, reach / 100, 32)
    assert (judge(found, 1), judge_unpaired(found, 1)) == (paired, unpaired)


def test_halving_the_width_takes_four_times_the_sampling():
    assert effort_to_decide(Estimate.around(0.05, 0.1, 100), 1) == pytest.approx(4)
    assert effort_to_decide(Estimate.around(0, 2 * math.log(1.01), 100), 1) == pytest.approx(4)


def test_the_effort_allows_for_students_factor_of_few_blocks():
    # Two blocks with a standard error of 5%: 50 of them give 2 errors of 1%, which is the effect.
    assert effort_to_decide(Estimate.around(0.02, 12.706 * 0.05, 2), 1) == pytest.approx(25, rel=0.001)
    assert effort_to_decide(Estimate.around(0.02, 0.03, 2), 1) == 4


def test_the_effort_is_unknown_without_a_width_or_a_target():
    assert effort_to_decide(Estimate.around(0.05, math.inf, 1), 1) is None
    assert effort_to_decide(Estimate.around(0, 0.1, 32), 0) is None
