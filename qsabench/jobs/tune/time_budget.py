"""Sharing a total time budget among the shapes."""

import math
import statistics
import time
from collections.abc import Callable

# The rest is kept for measuring again the picks that change once all shapes are known.
_RACING_SHARE = 0.85
_CONFIRMING_SHARE = 0.25
_RECENT = 9


class TimeBudget:
    """`budget` is the most that one race or trial samples for, and `total` is for the whole command."""

    def __init__(self, budget: float, total: float | None, now: Callable[[], float] = time.monotonic) -> None:
        self._budget, self._now = budget, now
        self._ends = math.inf if total is None else now() + total
        self._began = now()
        self._overheads: list[float] = []
        self.racing = self.confirming = budget

    @property
    def is_spent(self) -> bool:
        return self._now() >= self._ends

    def begin(self, shapes_left: int) -> None:
        """Set the allowances of the next shape."""
        self._began = self._now()
        share = _RACING_SHARE * max(self._ends - self._began, 0) / shapes_left
        # A median, because the first shape also pays for compiling.
        overhead = statistics.median_low(self._overheads[-_RECENT:]) if self._overheads else share / 2
        self.racing = min(self._budget, max(share - overhead, 0)) if share < math.inf else self._budget
        self.confirming = min(self._budget, max(_CONFIRMING_SHARE * share, 1e-3))

    def end(self, raced_seconds: float) -> None:
        self._overheads.append(self._now() - self._began - raced_seconds)
