"""What an estimate says, given the smallest change that matters. Thresholds are in percent."""

import math
from typing import Literal

from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Estimate, t_quantile

Verdict = Literal["faster", "slower", "same", "inconclusive"]

# In thresholds. On a busy machine, the gate's estimates for unchanged code stay within one.
_FAR_PAST = 4


def log_threshold(threshold: float) -> float:
    return math.log1p(threshold / 100)


def judge(found: Estimate, threshold: float) -> Verdict:
    limit = log_threshold(threshold)
    if -limit <= found.low and found.high <= limit:
        return "same"
    if found.low > 0 and found.log_speedup > limit:
        return "faster"
    return "slower" if found.high < 0 and found.log_speedup < -limit else "inconclusive"


def is_far_past(change_pct: float, threshold: float) -> bool:
    """Whether a slowdown is too large to pass, even where the noise leaves it unproven."""
    return change_pct > _FAR_PAST * threshold


def effort_to_decide(found: Estimate, threshold: float) -> float | None:
    """How many times the present sampling a verdict would take if the estimate held, where known."""
    size, limit = abs(found.log_speedup), log_threshold(threshold)
    # An estimate on the threshold itself would take for ever, but it will not stay there.
    needed = size if size > limit else max(limit - size, limit / 8)
    if math.isinf(found.half_width) or needed == 0:
        return None
    if found.count >= FEWEST_TRUSTED_BLOCKS:
        return max(1.0, (found.half_width / needed) ** 2)
    # Most of the width of so few blocks is Student's factor, which falls from 12.7 to about 2.
    settled = found.half_width * 2 / t_quantile(max(found.count - 1, 1), 0.975)
    return max(FEWEST_TRUSTED_BLOCKS / found.count, (settled / needed) ** 2)


def judge_unpaired(found: Estimate, threshold: float) -> Verdict:
    """For separate runs, whose intervals understate their noise: all of it must be past the threshold."""
    verdict = judge(found, threshold)
    is_past = max(found.low, -found.high) > log_threshold(threshold)
    return verdict if verdict == "same" or is_past else "inconclusive"


def hides_stalls(found: Estimate, threshold: float) -> bool:
    """Whether the typical call is so much quicker than the mean one that it would mislead."""
    return -found.hidden > max(log_threshold(threshold), abs(found.log_speedup - found.hidden) / 10)


def suspects_stalls(found: Estimate, threshold: float) -> bool:
    """Whether there are stalls that would matter, but too few to tell from the machine's interruptions."""
    return found.estimator == "median" and hides_stalls(found, threshold)
