"""What one sample is: its clock, its number of calls, and what happens just before it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from qsabench.clocks.calls import Workload
from qsabench.clocks.wall import Clock, LostReading, Reading

_TRIES = 5


@dataclass(frozen=True)
class Timer:
    """A sample is `repeats` calls, times the side's factor. With `waits`, each is waited for.

    For cold caches, `evict` runs before a sample, whose calls take their inputs from `rotation` in turn.
    With `sustain`, a sample is a slot of that many seconds of calls, whose second half is timed.
    """

    clock: Clock
    repeats: int = 1
    waits: bool = False
    factors: Mapping[Workload, int] = field(default_factory=dict)
    evict: Callable[[], object] | None = None
    rotation: Sequence[tuple[Any, ...]] = ()
    sustain: float | None = None

    @property
    def tick_ms(self) -> float:
        return self.clock.tick_ms / self.repeats

    def calls(self, work: Workload) -> int:
        return self.repeats * self.factors.get(work, 1)

    def sample(self, work: Workload) -> Reading:
        """The time of one call."""
        for _ in range(_TRIES - 1):
            with suppress(LostReading):
                return self._sample(work)
        return self._sample(work)

    def sample_each(self, works: Sequence[Workload]) -> list[Reading]:
        if (
            self.evict
            or self.sustain
            or any(work.make_state or self.factors.get(work, 1) > 1 for work in works)
        ):
            return [self.sample(work) for work in works]
        calls = [work.ready(self.repeats, self.waits) for work in works]
        try:
            return [self._per_call(each, self.repeats) for each in self.clock.time_each(calls, self.repeats)]
        except LostReading:
            return [self.sample(work) for work in works]

    def _sample(self, work: Workload) -> Reading:
        if self.sustain:
            self._slot(work, self.sustain / 2)
            return self._slot(work, self.sustain / 2)
        repeats = self.calls(work)
        call = work.ready(repeats, self.waits, self.rotation)
        try:
            if self.evict:
                self.evict()
            return self._per_call(self.clock.time(call, repeats), repeats)
        finally:
            work.release()

    def _per_call(self, total: Reading, calls: int) -> Reading:
        """At least half a tick, so that it has a logarithm."""
        least = max(self.clock.tick_ms / 2, 1e-7)
        return Reading(max(total.ms, least) / calls, max(total.wall_ms, least) / calls)

    def _slot(self, work: Workload, seconds: float) -> Reading:
        end, calls = self.clock.seconds() + seconds, 0

        def keep_busy(repeats: int) -> None:
            nonlocal calls
            while not calls or self.clock.seconds() < end:
                work.ready(repeats, self.waits)(repeats)
                calls += repeats

        if not work.make_state:
            return self._per_call(self.clock.time(keep_busy, self.repeats), calls)
        # States are built outside the clock, so it is started again for each.
        readings: list[Reading] = []
        while not readings or self.clock.seconds() < end:
            readings.append(Timer(self.clock, self.repeats, self.waits).sample(work))
        return Reading(*(sum(times) / len(times) for times in zip(*readings, strict=True)))
