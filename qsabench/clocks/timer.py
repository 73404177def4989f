"""What one sample is: its clock, its number of calls, and what happens just before it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qsabench.clocks.calls import Call
from qsabench.clocks.wall import Clock, Reading

# A sample should span this many ticks, and this many times the cost of waiting for an empty call.
_TICKS = 1000
_WAITS = 10
_SHORTEST_WALL_MS = 0.1
# Repeats stop short of making the slower side's sample longer than this, unless the ticks need it.
_LONGEST_MS = 20.0
# Nor may they leave room for fewer than eight blocks.
_SAMPLES_A_BUDGET = 32
_MOST_REPEATS = 10_000
# Queued calls hold their outputs, so a long slot waits after this many.
_MOST_QUEUED = 32


@dataclass(frozen=True)
class Timer:
    """With `sustain`, a sample is a slot of that many seconds of calls, whose second half is timed."""

    clock: Clock
    repeats: int = 1
    evict: Callable[[], object] | None = None
    sustain: float | None = None

    @property
    def tick_ms(self) -> float:
        return self.clock.tick_ms / self.repeats

    def sample(self, call: Call) -> Reading:
        """The time of one call."""
        if self.evict:
            self.evict()
        if self.sustain:
            return self._per_call(*self._slot(call, self.sustain / 2))
        return self._per_call(self.clock.time(call, self.repeats), self.repeats)

    def sample_each(self, calls: Sequence[Call]) -> list[Reading]:
        if self.evict or self.sustain:
            return [self.sample(call) for call in calls]
        return [self._per_call(each, self.repeats) for each in self.clock.time_each(calls, self.repeats)]

    def _per_call(self, total: Reading, calls: int) -> Reading:
        """At least half a tick, so that it has a logarithm."""
        least = max(self.clock.tick_ms / 2, 1e-7)
        return Reading(max(total.ms, least) / calls, max(total.wall_ms, least) / calls)

    def _slot(self, call: Call, seconds: float) -> tuple[Reading, int]:
        calls = 0

        def keep_busy(repeats: int) -> None:
            nonlocal calls
            calls, end = 0, self.clock.seconds() + seconds
            while not calls or self.clock.seconds() < end:
                call(repeats)
                calls += repeats

        keep_busy(self.repeats)
        return self.clock.time(keep_busy, self.repeats), calls


def repeats_for(clock: Clock, single: Sequence[Reading], wait_ms: float, budget: float = math.inf) -> int:
    """How many calls make a sample, from one call of each side. Both sides get the same number."""
    quickest = max(min(reading.ms for reading in single), clock.tick_ms / 10, 1e-5)
    slowest = max(max(reading.wall_ms for reading in single), quickest)
    wanted = _TICKS * clock.tick_ms
    if clock.counts_host:
        wanted = max(wanted, _WAITS * wait_ms, _SHORTEST_WALL_MS)
    longest = min(max(_LONGEST_MS, 100 * clock.tick_ms), budget * 1e3 / _SAMPLES_A_BUDGET)
    return max(1, min(math.ceil(wanted / quickest), int(longest / slowest), _MOST_REPEATS))


def queue_length(single: Sequence[Reading], sustain: float) -> int:
    """How many calls a sustained slot submits before it waits."""
    slowest = max(max(reading.wall_ms for reading in single), 1e-3)
    return max(1, min(int(min(_LONGEST_MS, sustain * 1e3 / 10) / slowest), _MOST_QUEUED))
