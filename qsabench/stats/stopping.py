"""When to stop sampling. Stopping on significance would give a third of identical pairs a verdict."""

import math

from qsabench.stats.estimate import Times, estimate
from qsabench.stats.verdict import judge, log_threshold

_FIRST_LOOK, _GROWTH = 32, 1.5


def next_look(blocks: int) -> int:
    """The block count at which to look again."""
    return max(_FIRST_LOOK, math.ceil(blocks * _GROWTH))


def is_enough(control: Times, candidate: Times, tick: float, threshold: float) -> bool:
    """Whether the interval is narrow enough to stop, for [blocks, 2] times."""
    found = estimate(control, candidate, tick)
    if found.half_width > max(log_threshold(threshold) / 2, abs(found.log_speedup) / 10):
        return False
    # A narrow interval can still lie across the threshold. Going on cannot raise a false alarm, which
    # takes an error of twice this width.
    return judge(found, threshold) != "inconclusive"
