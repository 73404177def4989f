"""When to stop sampling. Stopping on significance would give a third of identical pairs a verdict."""

import math
import statistics
from collections.abc import Sequence

from qsabench.stats.estimate import Times, estimate, is_plain
from qsabench.stats.verdict import judge, log_threshold

_FIRST_LOOK, _GROWTH = 32, 1.5
# Further samples whose mean is this many times the earlier ones' have a stall among them.
_STALLED = 1.25


def next_look(blocks: int) -> int:
    """The block count at which to look again."""
    return max(_FIRST_LOOK, math.ceil(blocks * _GROWTH))


def is_enough(control: Times, candidate: Times, tick: float, threshold: float) -> bool:
    """Whether the interval is narrow enough to stop, for [blocks, 2] times."""
    found = estimate(control, candidate, tick)
    if not found.is_sharp and found.half_width > log_threshold(threshold) / 2:
        return False
    # A narrow interval can still lie across the threshold. Going on cannot raise a false alarm, which
    # takes an error of twice this width.
    return judge(found, threshold) != "inconclusive"


def is_plain_enough(control: Times, candidate: Times, tick: float) -> bool:
    """Whether only a stall of the quicker side could still change the answer."""
    return is_plain(control, candidate) and estimate(control, candidate, tick).is_sharp


def shows_stalls(earlier: Sequence[float], further: Sequence[float]) -> bool:
    return statistics.fmean(further) > _STALLED * statistics.fmean(earlier)
