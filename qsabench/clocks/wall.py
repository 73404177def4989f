"""The wall clock, and what any clock offers."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

from qsabench.clocks.calls import Call


class Reading(NamedTuple):
    """Milliseconds by the clock that took the reading, and by the wall."""

    ms: float
    wall_ms: float


class LostReading(RuntimeError):
    """The clock missed part of the work, so the sample has to be taken again."""


class Clock:
    """A clock is built on the wall clock, which tests replace with a scripted one."""

    name: str
    tick_ms: float
    # Whether a reading includes launching the work and waiting for it.
    counts_host = True
    # Whether each call of a sample is waited for before the next one is made.
    waits_for_each = False
    # How much sampling `time_each` should be given at once, if each use of it has a fixed cost.
    batch_seconds = 0.0

    def __init__(self, wall: "Clock") -> None:
        self.wall = wall

    @classmethod
    def unavailable(cls) -> str | None:
        """Why this machine lacks the clock, if it does."""
        return None

    @classmethod
    def running(cls, wall: "Clock") -> AbstractContextManager["Clock"]:
        """The clock, for use inside a `with` block."""
        return nullcontext(cls(wall))

    def seconds(self) -> float:
        """Wall time from any origin, for budgets."""
        return self.wall.seconds()

    def time(self, call: Call, repeats: int) -> Reading:
        """The time that `call(repeats)` takes in all."""
        raise NotImplementedError

    def time_each(self, calls: Sequence[Call], repeats: int) -> list[Reading]:
        return [self.time(call, repeats) for call in calls]

    def kernels(self, call: Call, repeats: int) -> list[tuple[str, float]]:
        """The name and milliseconds of each GPU kernel that `call(repeats)` runs, if the clock sees them."""
        return []


class WallClock(Clock):
    """Tests pass a scripted `now`, in nanoseconds, and its resolution."""

    name = "wall"
    waits_for_each = True

    def __init__(self, now: Callable[[], float] = time.perf_counter_ns, tick_ns: float | None = None) -> None:
        self._now = now
        self.tick_ms = (_system_tick_ns() if tick_ns is None else tick_ns) / 1e6

    @classmethod
    def running(cls, wall: Clock) -> AbstractContextManager[Clock]:
        return nullcontext(wall)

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
