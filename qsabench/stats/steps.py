"""Finding where a series of results steps to another level, and stays there."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qsabench.stats.estimate import Times

# Separate runs of one program differ by a few percent, even where they agree closely for a while. A machine's
# own speed wanders further, which a speedup cancels.
SMALLEST_STEP_PCT = {"speedup": 5, "time": 8}
_LEAST_NOISE = 0.005
# So few results cannot show their own noise apart from a step, so it is taken to be at most this.
FEW_RESULTS, _NOISE_OF_FEW = 8, 0.05
# In standard errors: the evidence for a step, and the distance of a stray result from its neighbours.
_STEP_ERRORS, _STRAY_ERRORS = 4.5, 3.5
# No neighbour confirms a result at either end, so it must lie this much further out than strays on its side.
_PAST_STRAYS = 1.5
_SHORTEST_SLOW_LEVEL, _LARGEST_STRAY = 3, math.log(1.6)
_LONGEST_SPELL = 5


def find_steps(costs: Sequence[float], smallest_pct: float) -> list[int]:
    """The index of the first result on each new level. The costs are positive, and higher is slower."""
    if len(costs) < 2:
        return []
    logs = np.log(costs)
    noise = noise_of(costs)
    excess = logs - np.median(sliding_window_view(np.pad(logs, 2, "edge"), 5), axis=1)
    kept = np.flatnonzero(np.abs(excess) <= _STRAY_ERRORS * noise)
    cuts = [0, *(int(kept[cut]) for cut in _cuts(logs[kept], noise)), len(logs)]

    def shortfall(at: int) -> float:
        """How far the step at `cuts[at]` is from being large enough."""
        before, after = logs[cuts[at - 1] : cuts[at]], logs[cuts[at] : cuts[at + 1]]
        rise = float(np.median(after) - np.median(before))
        needed = _STEP_ERRORS * noise * math.sqrt(1 / len(before) + 1 / len(after))
        if min(len(before), len(after)) == 1:
            is_slow = (rise > 0) == (len(after) == 1)
            needed = max(needed, _PAST_STRAYS * (excess.max() if is_slow else -excess.min()))
        # Slow results that a quicker level follows may have been the machine's.
        if rise < 0 and len(before) < _SHORTEST_SLOW_LEVEL:
            needed = max(needed, _LARGEST_STRAY)
        return max(needed, math.log1p(smallest_pct / 100)) - abs(rise)

    while len(cuts) > 2 and shortfall(weakest := max(range(1, len(cuts) - 1), key=shortfall)) > 0:
        del cuts[weakest]
        for at in range(max(1, weakest - 1), min(weakest + 1, len(cuts) - 1)):
            cuts[at] = _placed(logs, noise, *cuts[at - 1 : at + 2])
    for at in range(1, len(cuts) - 1):
        cuts[at] = _placed(logs, noise, *cuts[at - 1 : at + 2])
    return cuts[1:-1]


def _placed(logs: Times, noise: float, start: int, cut: int, end: int) -> int:
    """The cut that leaves each result nearest to its level. One that is slower than both has no say."""
    before, after, both = np.median(logs[start:cut]), np.median(logs[cut:end]), logs[start:end]
    leaning = np.abs(both - before) - np.abs(both - after)
    leaning[both > max(before, after) + _STRAY_ERRORS * noise] = 0
    return start + 1 + int(np.cumsum(leaning)[:-1].argmin())


def slow_spells(costs: Sequence[float]) -> list[float]:
    """How many times too slow each result is, in a spell of a few that then ended. Elsewhere it is 1."""
    padded = np.pad(costs, _LONGEST_SPELL, "edge")
    lowest = sliding_window_view(padded, _LONGEST_SPELL + 1).min(axis=1)
    factors = np.asarray(costs) / sliding_window_view(lowest, _LONGEST_SPELL + 1).max(axis=1)
    return [float(each) if each > 1 + SMALLEST_STEP_PCT["time"] / 100 else 1.0 for each in factors]


def noise_of(costs: Sequence[float]) -> float:
    """One result's standard deviation, from the differences of neighbours without steps and strays."""
    if len(costs) < 2:
        return _NOISE_OF_FEW
    jumps = np.abs(np.diff(np.log(costs)))
    usual = jumps[jumps <= 4 * np.median(jumps)]
    noise = max(_LEAST_NOISE, math.sqrt(np.square(usual).mean() / 2))
    return min(noise, _NOISE_OF_FEW) if len(costs) < FEW_RESULTS else noise


def _cuts(logs: Times, noise: float) -> list[int]:
    """Every likely step: each part is cut in two where their means differ most, while that is notable."""
    cuts, waiting = [], [(0, len(logs))]
    while waiting:
        start, end = waiting.pop()
        if (count := end - start) > 1:
            left, sums = np.arange(1, count), np.cumsum(logs[start:end] - logs[start:end].mean())[:-1]
            errors = np.abs(sums) / np.sqrt(left * (count - left) / count) / noise
            if errors.max() > _STRAY_ERRORS:
                cuts.append(cut := start + 1 + int(errors.argmax()))
                waiting += pairwise((start, cut, end))
    return sorted(cuts)
