"""The wall clock, and what any clock offers."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple, Protocol

from qsabench.timing.calls import Call


class Reading(NamedTuple):
    """Milliseconds by the clock that took the reading, and by the wall."""

    ms: float
    wall_ms: float


class Clock(Protocol):
    @property
    def name(self) -> Literal["wall", "device"]: ...
    @property
    def tick_ms(self) -> float: ...

    def seconds(self) -> float:
        """Wall time from any origin, for budgets."""

    def time(self, call: Call, repeats: int) -> Reading:
        """The time that `call(repeats)` takes in all."""

    def time_each(self, calls: Sequence[Call], repeats: int) -> list[Reading]:
        """`time` for each of `calls` in turn."""


class WallClock:
    """Tests pass a scripted `now`, in nanoseconds, and its resolution."""

    name: Literal["wall"] = "wall"

    def __init__(self, now: Callable[[], float] = time.perf_counter_ns, tick_ns: float | None = None) -> None:
        self._now = now
        self.tick_ms = (_system_tick_ns() if tick_ns is None else tick_ns) / 1e6

    def seconds(self) -> float:
        return self._now() / 1e9

    def time(self, call: Call, repeats: int) -> Reading:
        now = self._now
        start = now()
        outputs = call(repeats)
        end = now()
        # Held until here, so that freeing them is not timed.
        del outputs
        ms = (end - start) / 1e6
        return Reading(ms, ms)

    def time_each(self, calls: Sequence[Call], repeats: int) -> list[Reading]:
        return [self.time(call, repeats) for call in calls]


@cache
def _system_tick_ns() -> int:
    """The smallest step that the clock is seen to take, which can be far above what it claims."""
    steps = []
    for _ in range(20):
        start = time.perf_counter_ns()
        while (now := time.perf_counter_ns()) == start:
            pass
        steps.append(now - start)
    return min(steps)
