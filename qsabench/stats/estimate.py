"""A speedup and its interval from counterbalanced blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

TRIM = 0.2
FIRST_LOOK = 32
# Sampling is likelier to stop when the spread looks small by luck, which costs about a point of coverage.
_SEQUENTIAL_CONFIDENCE = 0.96
# On a busy machine most blocks can hold an interruption, and only the middle fifth is clean. That estimate is
# taken when it is clearly narrower, which luck can make it, so its interval is held to a higher confidence.
_HARD_TRIM, _HARD_CONFIDENCE, _FEWEST_HARD_BLOCKS = 0.4, 0.99, 72
_CLEARLY_NARROWER = 0.85
# With fewer blocks there is too little left after trimming, and the estimate is only advice.
FEWEST_TRUSTED_BLOCKS = 8
# Keeps exp() finite for the wild intervals of two or three blocks.
_LARGEST_LOG = 100.0


@dataclass(frozen=True)
class Estimate:
    """log(control / candidate), give or take `half_width`, from `count` independent values."""

    log_speedup: float
    half_width: float
    count: int

    @property
    def speedup(self) -> float:
        return math.exp(self.log_speedup)

    @property
    def interval(self) -> tuple[float, float] | None:
        """None when one value gives no spread."""
        if math.isinf(self.half_width):
            return None
        reach = min(self.half_width, _LARGEST_LOG)
        return math.exp(self.log_speedup - reach), math.exp(self.log_speedup + reach)


def in_blocks(samples: Sequence[float]) -> Times:
    """One arm's samples in run order, as [blocks, 2]."""
    return np.asarray(samples[: len(samples) // 2 * 2], dtype=np.float64).reshape(-1, 2)


def estimate(control: Times, candidate: Times, tick: float = 0.0) -> Estimate:
    """The 95% estimate from [blocks, 2] times. `tick` is the clock's resolution in the same unit."""
    if len(control) < FEWEST_TRUSTED_BLOCKS:
        found = mean_estimate(np.log(control.mean(axis=1) / candidate.mean(axis=1)))
    else:
        ratios = block_ratios(control, candidate)
        found = _trimmed_estimate(ratios, TRIM, _SEQUENTIAL_CONFIDENCE if len(ratios) >= FIRST_LOOK else 0.95)
        if len(ratios) >= _FEWEST_HARD_BLOCKS:
            hard = _trimmed_estimate(ratios, _HARD_TRIM, _HARD_CONFIDENCE)
            found = hard if hard.half_width < _CLEARLY_NARROWER * found.half_width else found
    # A coarse clock can give the same wrong ratio in every block, which looks like certainty.
    floor = tick / min(float(np.median(control)), float(np.median(candidate)))
    return Estimate(found.log_speedup, max(found.half_width, floor), found.count)


def block_ratios(control: Times, candidate: Times) -> Times:
    """Each block's log speedup, from each arm's faster call: interruptions only ever add time."""
    return np.asarray(np.log(control.min(axis=1) / candidate.min(axis=1)))


def trimmed_mean(values: Times) -> float:
    cut = int(TRIM * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def mean_estimate(values: Times, confidence: float = 0.95) -> Estimate:
    """Student's t interval for the mean of log speedups."""
    count = len(values)
    if count < 2:
        return Estimate(float(values.mean()), math.inf, count)
    error = float(values.std(ddof=1)) / math.sqrt(count)
    return Estimate(float(values.mean()), t_quantile(count - 1, (1 + confidence) / 2) * error, count)


def t_quantile(degrees: int, probability: float) -> float:
    # SciPy takes a third of a second to import, which a process that only collects samples can save.
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))


def trimmed_with_error(values: Times, trim: float = TRIM) -> tuple[Times, Times, int]:
    """Along the first axis: the trimmed mean, its standard error by Yuen's method, and the count kept."""
    count = len(values)
    cut = int(trim * count)
    kept = count - 2 * cut
    ordered = np.sort(values, axis=0)
    winsorised = ordered.clip(ordered[cut], ordered[count - cut - 1])
    error = np.sqrt(winsorised.var(axis=0) * count / (kept * (kept - 1)))
    return ordered[cut : count - cut].mean(axis=0), error, kept


def _trimmed_estimate(values: Times, trim: float, confidence: float) -> Estimate:
    """Yuen's interval for the trimmed mean."""
    mean, error, kept = trimmed_with_error(values, trim)
    return Estimate(float(mean), t_quantile(kept - 1, (1 + confidence) / 2) * float(error), len(values))
