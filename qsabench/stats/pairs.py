"""Deciding across pairs of processes, which differ from each other even when they run the same code."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from qsabench.stats.estimate import (
    FEWEST_TRUSTED_BLOCKS,
    Estimate,
    Times,
    Totals,
    block_ratios,
    mean_estimate,
)
from qsabench.stats.verdict import Verdict, is_far_past, judge, log_threshold

MOST_PAIRS = 16
_FEWEST_PAIRS = 4
# The chance that a whole gate fails on unchanged code, which all of its tests share equally.
_FALSE_FAILURES = 0.01


@dataclass
class Evidence:
    """One arm of the head against the base's. `values` has each pair's typical log(base / head).

    `rivals` is the number of arms that the gate tests. A `strict` gate needs a verdict, not only no slowdown.
    """

    threshold: float
    strict: bool = False
    most_pairs: int = MOST_PAIRS
    rivals: int = 1
    floor: float = 0.0
    values: list[float] = field(default_factory=list)
    _levelled: list[Times] = field(default_factory=list)

    def add(self, base: Times, head: Times) -> None:
        """One pair's [blocks, 2] times."""
        typical = float(np.median(block_ratios(base, head)))
        self.values.append(typical)
        # One pair has too few blocks to show a rare stall, so they are pooled, less each process's own speed.
        self._levelled.append(np.stack([base, head * math.exp(typical)]) / np.median(base))

    @property
    def estimate(self) -> Estimate:
        return self._estimate(0.95)

    @property
    def verdict(self) -> Verdict:
        """`slower` is tested again after every pair, so it gets Bonferroni's correction."""
        tests = self.rivals * (self.most_pairs - _FEWEST_PAIRS + 1)
        corrected = self._estimate(1 - 2 * _FALSE_FAILURES / tests)
        if len(self.values) >= _FEWEST_PAIRS and judge(corrected, self.threshold) == "slower":
            return "slower"
        verdict = judge(self.estimate, self.threshold)
        return "inconclusive" if verdict == "slower" else verdict

    @property
    def may_be_slower(self) -> bool:
        """Whether the estimate itself is past the threshold, or would be if stalls were the head's own."""
        found = self.estimate
        unproven = found.hidden if found.estimator == "median" else 0.0
        return found.log_speedup + unproven < -log_threshold(self.threshold)

    @property
    def is_far_slower(self) -> bool:
        """Whether the estimate, proven or not, is too large to pass."""
        return is_far_past(100 * math.expm1(-self.estimate.log_speedup), self.threshold)

    @property
    def is_settled(self) -> bool:
        count = len(self.values)
        if count < _FEWEST_PAIRS:
            return False
        if count >= self.most_pairs or self.verdict != "inconclusive":
            return True
        cleared = self.estimate.low > -log_threshold(self.threshold)
        return not self.strict and (cleared or (count >= self.most_pairs // 2 and not self.may_be_slower))

    def _estimate(self, confidence: float) -> Estimate:
        found = replace(
            mean_estimate(np.array(self.values), confidence).at_least(self.floor), estimator="median"
        )
        base, head = np.concatenate(self._levelled, axis=1)
        if len(base) < FEWEST_TRUSTED_BLOCKS:
            return found
        totals = Totals.of(base, head, 0.0)
        hidden = totals.log_speedup
        if totals.differs:
            half_width = math.hypot(found.half_width, totals.half_width(confidence))
            paid = Estimate.around(found.log_speedup + hidden, half_width, found.count)
            return replace(paid, estimator="totals", hidden=hidden)
        if totals.suspect:
            return replace(found, low=min(found.low, found.log_speedup + hidden), hidden=hidden)
        return found
