"""Calling the sides until their times have settled."""

import statistics
from collections.abc import Sequence

from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.result.settings import Settings
from qsabench.stats.estimate import PLAIN_RATIO

_FIRST_LOOK = 9
SHORTEST_S = 0.02
# An Apple GPU holds its idle clock for a while under load, so its early times look settled and are not.
SHORTEST_ON_METAL_S = 0.25
_SETTLED = 0.98
# After this long, two sides with a plain gap need not wait for the first look.
_LONG_S = 0.25


def warm_up(
    timer: Timer, works: Sequence[Workload], settings: Settings, shortest_s: float = SHORTEST_S
) -> list[Reading]:
    """Sample `works` in turn until none is getting faster, for at most a third of the budget.

    It lasts `shortest_s` however small the budget, as that of a gate or of a race is.
    Returns each one's quickest time, with its mean wall time, which is what sampling it will cost.
    """
    rounds: list[list[Reading]] = []
    start, look = timer.clock.seconds(), _FIRST_LOOK
    while len(rounds) != settings.warmup:
        rounds.append(timer.sample_each(works))
        if settings.warmup is None:
            elapsed = timer.clock.seconds() - start
            if elapsed > max(settings.budget / 3, shortest_s):
                break
            if elapsed >= max(_LONG_S, shortest_s) and _has_plain_gap(rounds):
                break
            if len(rounds) >= look:
                if elapsed >= shortest_s and all(map(_is_settled, zip(*rounds, strict=True))):
                    break
                look = len(rounds) * 3 // 2
    return [
        Reading(min(each.ms for each in readings), statistics.fmean(each.wall_ms for each in readings))
        for readings in zip(*rounds, strict=True)
    ]


def _has_plain_gap(rounds: Sequence[Sequence[Reading]]) -> bool:
    """Whether two sides are far apart in the last two rounds, and the slower one has settled."""
    if len(rounds) < 2 or len(rounds[0]) != 2:
        return False
    quick, slow = sorted([each.ms for each in side] for side in zip(*rounds[-2:], strict=True))
    return bool(min(slow) >= PLAIN_RATIO * max(quick) and slow[1] >= _SETTLED * slow[0])


def _is_settled(readings: Sequence[Reading]) -> bool:
    third = len(readings) // 3
    middle, last = ([reading.ms for reading in part] for part in (readings[third:-third], readings[-third:]))
    return statistics.median(last) >= _SETTLED * statistics.median(middle)
