"""How many calls make a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qsabench.clocks.wall import Clock

# A sample should span this many ticks and, where it ends with one wait, this many floors.
_TICKS, _FLOORS = 1000, 25
_SHORTEST_HOST_MS = 0.1
# Repeats stop short of making the slower side's sample longer than this, unless the ticks need it.
LONGEST_MS = 20.0
# Nor may they leave room for fewer than eight blocks.
_SAMPLES_A_BUDGET = 32
_MOST_REPEATS = 10_000
# A GPU works on one call while the host launches the next, which a queue of this many shows.
QUEUE = 8
# A sample's states are all built before it.
_MOST_STATE_BYTES = 2**28
# A side's first calls after the other's find cold caches and sleeping threads. That cancels between samples
# of one length, so sides that are far apart each get as many calls as make one. It lasts at least this long.
APART_MS = 5.0


class Cost(NamedTuple):
    """A side's milliseconds for one more call: by the clock at best, and by the wall on average."""

    best: float
    mean: float


@dataclass(frozen=True)
class Sizing:
    """A sample is whole runs of `steps` calls. `floor_ms` is the wait that it has to bury, if any."""

    clock: Clock
    budget: float
    steps: int
    state_bytes: int
    floor_ms: float = 0.0
    fills_gpu_queue: bool = False

    def whole(self, calls: float) -> int:
        return self.steps * math.ceil(calls / self.steps)

    def burying(self, alone: Sequence[Cost], queued: Sequence[Cost]) -> "Sizing":
        """On a GPU, a long wait costs several floors, since threads fall asleep in it.

        What a call takes alone, beyond its time in a queue, is what each sample pays once.
        """
        if not self.fills_gpu_queue:
            return self
        waits = (one.best - each.best for one, each in zip(alone, queued, strict=True))
        return replace(self, floor_ms=max(self.floor_ms, *waits))

    def calls(self, costs: Sequence[Cost], shortest_ms: float = 0.0) -> int:
        """One count that suits all of these sides."""
        quickest, slowest = min(cost.best for cost in costs), max(cost.mean for cost in costs)
        wait_ms = max(self.floor_ms, max(shortest_ms, QUEUE * quickest * self.fills_gpu_queue) / _FLOORS)
        return self._fitting(repeats_for(self.clock, quickest, slowest, wait_ms, self.budget))

    def calls_apart(self, costs: Sequence[Cost]) -> list[int]:
        """A count for each side."""
        counts = [self.calls([cost], APART_MS) for cost in costs]
        length = min(LONGEST_MS, max(count * cost.best for count, cost in zip(counts, costs, strict=True)))
        return [
            max(count, self._fitting(min(round(length / cost.mean), _MOST_REPEATS)))
            for count, cost in zip(counts, costs, strict=True)
        ]

    def _fitting(self, calls: int) -> int:
        return min(self.whole(calls), self.steps * max(1, _MOST_STATE_BYTES // max(1, self.state_bytes)))


def repeats_for(clock: Clock, quickest_ms: float, slowest_ms: float, wait_ms: float, budget: float) -> int:
    """How many calls make a sample, from the time of each side's call."""
    quickest = max(quickest_ms, clock.tick_ms / 10, 1e-5)
    wanted = max(_TICKS * clock.tick_ms, _FLOORS * wait_ms, _SHORTEST_HOST_MS * clock.counts_host)
    longest = min(max(LONGEST_MS, 100 * clock.tick_ms), budget * 1e3 / _SAMPLES_A_BUDGET)
    return max(1, min(math.ceil(wanted / quickest), int(longest / max(slowest_ms, quickest)), _MOST_REPEATS))
