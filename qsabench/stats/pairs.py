"""Deciding across pairs of processes, which differ from each other even when they run the same code.

Pairs first screen for a slowdown. One that they suggest must then be confirmed by later pairs alone,
so that the luck which raised the suspicion cannot also prove it.
"""

from dataclasses import dataclass, field

import numpy as np

from qsabench.stats.estimate import Estimate, mean_estimate
from qsabench.stats.verdict import Verdict, judge, log_threshold

MOST_PAIRS = 16
_FEWEST_PAIRS = 4
_FEWEST_CONFIRMING = 3
_CONFIDENCE = 0.99


@dataclass
class Evidence:
    """Each pair's log(base / head) for one arm. A `strict` gate needs a verdict, not only no slowdown."""

    threshold: float
    strict: bool = False
    most_pairs: int = MOST_PAIRS
    floor: float = 0.0
    values: list[float] = field(default_factory=list)
    suspected_after: int | None = None

    def add(self, log_speedup: float) -> None:
        self.values.append(log_speedup)
        count = len(self.values)
        if self.suspected_after is None and count >= _FEWEST_PAIRS - 1:
            found = self.estimate
            # Waiting any longer for a narrow interval would leave too few pairs to confirm with.
            looks_slower = count >= self.most_pairs // 2 and self._is_past(found)
            if looks_slower or judge(found, self.threshold) == "slower":
                self.suspected_after = count

    @property
    def estimate(self) -> Estimate:
        return self._estimate(self.values, 0.95)

    @property
    def confirming(self) -> list[float]:
        return [] if self.suspected_after is None else self.values[self.suspected_after :]

    @property
    def verdict(self) -> Verdict:
        enough = len(self.confirming) >= _FEWEST_CONFIRMING
        if enough and judge(self._estimate(self.confirming, _CONFIDENCE), self.threshold) == "slower":
            return "slower"
        verdict = judge(self.estimate, self.threshold)
        return "inconclusive" if verdict == "slower" else verdict

    @property
    def is_settled(self) -> bool:
        count = len(self.values)
        if count < _FEWEST_PAIRS:
            return False
        if count >= self.most_pairs or self.verdict != "inconclusive":
            return True
        if self.strict:
            return False
        found = self.estimate
        cleared = found.log_speedup - found.half_width > -log_threshold(self.threshold)
        return cleared or (count >= self.most_pairs // 2 and not self._is_past(found))

    def _is_past(self, found: Estimate) -> bool:
        return found.log_speedup < -log_threshold(self.threshold)

    def _estimate(self, values: list[float], confidence: float) -> Estimate:
        found = mean_estimate(np.array(values), confidence)
        return Estimate(found.log_speedup, max(found.half_width, self.floor), found.count)
