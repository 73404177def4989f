"""A speedup and its interval from counterbalanced blocks. docs/method.md gives the method in one page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Estimator = Literal["totals", "median", "few_blocks"]

# The name under which results record this method.
METHOD = "totals-or-median/1"
# Two intervals are computed, at several points of the sampling. At this confidence each, the one that is
# reported still has 95%.
_CONFIDENCE = 0.99
# The totals overrule the median only on stronger evidence, since that also widens what counts as a change.
_OVERRULING = 0.999
# In standard errors. So many, because interruptions have long tails and the control has shown few of them.
_SUSPECT_ERRORS = 8
# Fewer blocks give no interval for a median at that confidence.
FEWEST_TRUSTED_BLOCKS = 8
# Fewer will do where every sample of one side is this many times as long as any of the other.
FEWEST_PLAIN_BLOCKS, PLAIN_RATIO = 4, 3
# Keeps exp() finite for the wild intervals of two or three blocks.
_LARGEST_LOG = 100.0


@dataclass(frozen=True)
class Estimate:
    """log(control / candidate), in the interval from `low` to `high`, from `count` independent values.

    `hidden` is the part of it that the typical block does not show: negative where the candidate stalls.
    """

    log_speedup: float
    low: float
    high: float
    count: int
    estimator: Estimator | None = None
    hidden: float = 0.0

    @classmethod
    def around(cls, log_speedup: float, half_width: float, count: int) -> "Estimate":
        return cls(log_speedup, log_speedup - half_width, log_speedup + half_width, count)

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    @property
    def is_sharp(self) -> bool:
        """Whether the effect is known to a tenth of its size."""
        return 10 * self.half_width <= abs(self.log_speedup)

    @property
    def speedup(self) -> float:
        return math.exp(self.log_speedup)

    @property
    def interval(self) -> tuple[float, float] | None:
        """None when one value gives no spread."""
        if math.isinf(self.half_width):
            return None
        low, high = (
            max(self.low, self.log_speedup - _LARGEST_LOG),
            min(self.high, self.log_speedup + _LARGEST_LOG),
        )
        return math.exp(low), math.exp(high)

    def at_least(self, reach: float) -> "Estimate":
        """With an interval that reaches at least this far on each side."""
        low, high = min(self.low, self.log_speedup - reach), max(self.high, self.log_speedup + reach)
        return replace(self, low=low, high=high)


@dataclass(frozen=True)
class Totals:
    """The log ratio of the sides' total times, and how it stands to a typical ratio.

    It `differs` if a paired t test rejects the typical ratio. It is `suspect` if the candidate's total is
    longer than the control's own noise can explain, which a single long stall is enough for.
    """

    log_speedup: float
    error: float
    count: int
    differs: bool
    suspect: bool

    @classmethod
    def of(cls, control: Times, candidate: Times, typical: float) -> "Totals":
        a, b, count = control.sum(axis=1), candidate.sum(axis=1), len(control)
        surplus = b * math.exp(typical) - a
        reach = t_quantile(count - 1, (1 + _OVERRULING) / 2) / math.sqrt(count)
        # A block's two samples differ by noise alone, even while the machine drifts. Both sides have as much.
        noise = math.sqrt(2 * np.square(control[:, 0] - control[:, 1]).mean())
        return cls(
            log_speedup=math.log(a.sum() / b.sum()),
            error=float((a / a.mean() - b / b.mean()).std(ddof=1)) / math.sqrt(count),
            count=count,
            differs=bool(abs(surplus.mean()) > reach * surplus.std(ddof=1)),
            suspect=bool(surplus.mean() > _SUSPECT_ERRORS * noise / math.sqrt(count)),
        )

    def half_width(self, confidence: float) -> float:
        return t_quantile(self.count - 1, (1 + confidence) / 2) * self.error


def in_blocks(samples: Sequence[float]) -> Times:
    """One side's samples in run order, as [blocks, 2]."""
    return np.asarray(samples[: len(samples) // 2 * 2], dtype=np.float64).reshape(-1, 2)


def estimate(control: Times, candidate: Times, tick: float = 0.0) -> Estimate:
    """The 95% estimate from [blocks, 2] times. `tick` is the clock's resolution in the same unit."""
    if len(control) < FEWEST_TRUSTED_BLOCKS:
        # A single block still has two pairs of neighbours.
        ratios = (
            control[0] / candidate[0] if len(control) == 1 else control.sum(axis=1) / candidate.sum(axis=1)
        )
        found = mean_estimate(np.log(ratios))
        if found.is_sharp and is_plain(control, candidate):
            # Such an interval ends the sampling, and one that is narrow by luck misses more often.
            found = mean_estimate(np.log(ratios), _CONFIDENCE)
        found = replace(found, count=len(control), estimator="few_blocks")
    else:
        found = _totals_or_median(control, candidate)
    # A coarse clock can give the same wrong ratio in every block, which looks like certainty.
    return found.at_least(tick / min(float(np.median(control)), float(np.median(candidate))))


def is_plain(control: Times, candidate: Times) -> bool:
    """Whether the sides are so far apart, in every sample, that a few blocks show it."""
    gap = max(control.min() / candidate.max(), candidate.min() / control.max())
    return len(control) >= FEWEST_PLAIN_BLOCKS and bool(gap >= PLAIN_RATIO)


def block_ratios(control: Times, candidate: Times) -> Times:
    """Each block's log speedup, from each side's faster sample: interruptions only ever add time."""
    return np.asarray(np.log(control.min(axis=1) / candidate.min(axis=1)))


def mean_estimate(values: Times, confidence: float = 0.95) -> Estimate:
    """Student's t interval for the mean of log speedups."""
    count = len(values)
    if count < 2:
        return Estimate.around(float(values.mean()), math.inf, count)
    error = float(values.std(ddof=1)) / math.sqrt(count)
    return Estimate.around(float(values.mean()), t_quantile(count - 1, (1 + confidence) / 2) * error, count)


@cache
def t_quantile(degrees: int, probability: float) -> float:
    # SciPy takes a third of a second to import, which a process that only collects samples can save.
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))


def _totals_or_median(control: Times, candidate: Times) -> Estimate:
    """A loop pays the totals. The median stands in where it is sharper and they do not speak against it."""
    median = _median_estimate(block_ratios(control, candidate))
    totals = Totals.of(control, candidate, median.log_speedup)
    hidden, half_width = totals.log_speedup - median.log_speedup, totals.half_width(_CONFIDENCE)
    if totals.differs or half_width < median.half_width:
        found = Estimate.around(totals.log_speedup, half_width, totals.count)
        return replace(found, estimator="totals", hidden=hidden if totals.differs else 0.0)
    return (
        replace(median, low=min(median.low, totals.log_speedup), hidden=hidden) if totals.suspect else median
    )


def _median_estimate(values: Times) -> Estimate:
    """The median, with the sign test's interval, which assumes no distribution."""
    from scipy.special import bdtr

    count, ordered = len(values), np.sort(values)
    outside = int((bdtr(np.arange(count // 2), count, 0.5) <= (1 - _CONFIDENCE) / 2).sum()) - 1
    return Estimate(
        float(np.median(values)), float(ordered[outside]), float(ordered[-1 - outside]), count, "median"
    )
