"""The time of one function that is compared with nothing."""

import math
from collections.abc import Sequence

import numpy as np

from qsabench.stats.estimate import mean_estimate

_BATCHES = 8


def median_interval(samples: Sequence[float], tick: float = 0.0) -> tuple[float, tuple[float, float] | None]:
    """The median of samples in run order, and its 95% interval. One sample has none.

    Neighbouring samples share the machine's state, so the spread is that of the medians of a few stretches.
    """
    median = float(np.median(samples))
    if len(samples) < 2:
        return median, None
    stretches = np.array_split(np.asarray(samples), min(_BATCHES, len(samples)))
    spread = mean_estimate(np.log([np.median(each) for each in stretches])).half_width
    reach = math.exp(min(max(spread, tick / median), 100))
    return median, (median / reach, median * reach)
