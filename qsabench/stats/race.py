"""Finding the quickest of many runners with few samples: time them in rounds, and drop clear losers."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Times, t_quantile
from qsabench.stats.verdict import log_threshold

_TRIM = 0.2
# A runner that is dropped never comes back, and every look is another chance to drop the best.
_DROP_CONFIDENCE = 0.999
# In standard errors: one-sided 99%.
_TIE_MARGIN = 2.33
# A runner that lies right at the threshold is never settled, so the race ends at this share of it.
_FINEST_ERROR = 0.2
_LOOK_GROWTH = 1.15
_MOST_ROUNDS = 5000


@dataclass(frozen=True)
class Gap:
    """log(a runner's time / the leader's), and its standard error."""

    behind: float
    error: float


class Race:
    """Runners are numbered from 0. `threshold` is in percent, and `tick` in the unit of the times."""

    def __init__(self, runners: int, threshold: float, tick: float, coin: random.Random) -> None:
        self.alive = list(range(runners))
        self.rounds = self.samples = 0
        self.finished = runners == 1
        self.gaps = dict.fromkeys(self.alive, Gap(0.0, 0.0))
        self._margin, self._tick, self._coin = log_threshold(threshold), tick, coin
        self._logs: dict[int, list[float]] = {runner: [] for runner in self.alive}
        self.next_look = 2

    def next_order(self) -> list[int]:
        """A fresh shuffle and then its mirror: ABBA for any number of runners."""
        order = self._coin.sample(self.alive, len(self.alive))
        return order + order[::-1]

    def record(self, order: Sequence[int], times: Sequence[float]) -> None:
        """One round. As in a trial, each runner's faster call counts."""
        half = len(order) // 2
        for runner, first, second in zip(order[:half], times[:half], times[::-1], strict=False):
            self._logs[runner].append(math.log(min(first, second)))
        self.rounds += 1
        self.samples += len(order)
        if self.rounds >= self.next_look:
            self.next_look = math.ceil(self.rounds * _LOOK_GROWTH)
            self._judge()

    def ties(self) -> list[int]:
        """The runners that are as good as the best, the best first.

        They are shown to be within the threshold or, where time ran out first, lie within the noise.
        """
        self._estimate()
        tied = [
            runner
            for runner in self.alive
            if self._is_close(self.gaps[runner]) or self.gaps[runner].behind <= self.gaps[runner].error
        ]
        return sorted(tied, key=lambda runner: self.gaps[runner].behind)

    def _judge(self) -> None:
        self._estimate()
        kept = self.rounds - 2 * int(_TRIM * self.rounds)
        # All the gaps share the leader's noise, so many runners say little more about it than a few.
        reach = t_quantile((kept - 1) * min(len(self.alive) - 1, 3), _DROP_CONFIDENCE)
        self.alive = [
            runner
            for runner in self.alive
            if self.gaps[runner].behind <= max(self._margin, reach * self.gaps[runner].error)
        ]
        settled = self.rounds >= FEWEST_TRUSTED_BLOCKS and all(map(self._is_settled, self.alive))
        self.finished = settled or len(self.alive) == 1 or self.rounds >= _MOST_ROUNDS

    def _is_close(self, gap: Gap) -> bool:
        return gap.behind + _TIE_MARGIN * gap.error <= self._margin

    def _is_settled(self, runner: int) -> bool:
        gap = self.gaps[runner]
        return self._is_close(gap) or gap.error <= max(_FINEST_ERROR * self._margin, self._floor(runner))

    def _floor(self, runner: int) -> float:
        """A coarse clock can give the same wrong gap in every round, which looks like certainty."""
        return self._tick / math.exp(min(self._logs[runner])) / 4

    def _estimate(self) -> None:
        """Each runner against the leader, round by round, so that what slows a whole round cancels."""
        if self.rounds < 2 or len(self.alive) < 2:
            return
        logs = np.array([self._logs[runner] for runner in self.alive]).T
        leader = int(_trimmed_with_error(logs - logs.mean(axis=1, keepdims=True))[0].argmin())
        behind, errors = _trimmed_with_error(logs - logs[:, [leader]])
        # A few rounds can look steady by luck, so no runner is taken to be steadier than most.
        errors = np.maximum(errors, np.median(np.delete(errors, leader)))
        for runner, gap, error in zip(self.alive, behind - behind.min(), errors, strict=True):
            self.gaps[runner] = Gap(float(gap), max(float(error), self._floor(runner)))


def _trimmed_with_error(values: Times) -> tuple[Times, Times]:
    """Along the first axis: the trimmed mean, and its standard error by Yuen's method."""
    count = len(values)
    cut = int(_TRIM * count)
    kept = count - 2 * cut
    ordered = np.sort(values, axis=0)
    winsorised = ordered.clip(ordered[cut], ordered[count - cut - 1])
    return ordered[cut : count - cut].mean(axis=0), np.sqrt(
        winsorised.var(axis=0) * count / (kept * (kept - 1))
    )
