"""A candidate that is usually quick and sometimes very slow, which block minima hide."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Times, t_quantile

_NOTABLE_EXCESS = 0.02
_CONFIDENCE = 0.99
# A delay this many times the control's worst is not the machine's doing.
_LONE_STALL = 5.0
# A call that follows its own arm finds the caches warmer, by up to a fifth on an H100. So much spread
# within a block is no stall, as long as it is also small beside the difference between the arms.
_MILD_SPREAD, _SHARE_OF_EFFECT = 0.3, 0.5


@dataclass(frozen=True)
class Stalls:
    """`excess` is the share by which the candidate's mean time exceeds what its usual speed predicts."""

    state: Literal["none", "suspected", "confirmed"]
    excess: float
    erase_gain: bool = False


def find_stalls(control: Times, candidate: Times, log_speedup: float) -> Stalls:
    """Compare the arms' block sums, with the estimated speedup taken out."""
    mild = min(_MILD_SPREAD, _SHARE_OF_EFFECT * abs(log_speedup))
    control_sums = _sums(control, mild)
    surplus = _sums(candidate, mild) * math.exp(log_speedup) - control_sums
    excess = float(surplus.mean() / control_sums.mean())
    blocks = len(surplus)
    if excess <= _NOTABLE_EXCESS or blocks < FEWEST_TRUSTED_BLOCKS:
        return Stalls("none", excess)
    error = float(surplus.std(ddof=1)) / math.sqrt(blocks)
    if surplus.mean() > t_quantile(blocks - 1, _CONFIDENCE) * error:
        return Stalls("confirmed", excess)
    # The t test needs about six stalls. Fewer can still cost more than all the other calls gain.
    lone = _worst_delay(candidate) > _LONE_STALL * _worst_delay(control)
    return Stalls("suspected", excess, lone and log_speedup > 0 and bool(candidate.sum() >= control.sum()))


def _sums(times: Times, mild: float) -> Times:
    """Each block's two calls, less the slower one's delay up to the share `mild`."""
    faster, slower = times.min(axis=1), times.max(axis=1)
    return np.asarray(faster + np.maximum(faster, slower - mild * faster))


def _worst_delay(times: Times) -> float:
    return float(times.max() - np.median(times))
