"""Warming the sides up, and choosing the clock and the number of calls for their samples."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from qsabench.arrays import on_gpu
from qsabench.checks.failure import fail
from qsabench.checks.side import BoundSide
from qsabench.clocks import clock_type
from qsabench.clocks.calls import Call, timed_call
from qsabench.clocks.cold_cache import evictor
from qsabench.clocks.timer import Timer, queue_length, repeats_for
from qsabench.clocks.wall import Clock, Reading
from qsabench.machine.backend import active_backend
from qsabench.machine.one_core import on_one_core
from qsabench.result.settings import Settings

_FIRST_LOOK = 9
_SHORTEST_WARM_UP_S = 0.02
_SETTLED = 0.98
# Past both of these, the host does most of the work, and the GPU's share says little about the call.
_HOST_SHARE = 0.9
_HOST_MS = 5.0


@contextmanager
def warmed_timer(sides: Collection[BoundSide], settings: Settings, wall: Clock) -> Iterator[Timer]:
    """Warm `sides` up, and give the timer for their samples."""
    name = settings.clock
    if name == "auto":
        all_on_gpu = all(on_gpu(side.outputs.values()) for side in sides)
        name = "device" if all_on_gpu and not clock_type("device").unavailable() else "wall"
    pinned = settings.one_core and active_backend() == "cpu"
    with on_one_core() if pinned else nullcontext(), ExitStack() as running:
        clock = running.enter_context(clock_type(name).running(wall))
        calls = [side.call for side in sides]
        single = warm_up(clock, calls, settings) or clock.time_each(calls, 1)

        if settings.clock == "device" and not all(reading.ms for reading in single):
            raise fail("invalid", "One side does no work on the GPU, so --clock device cannot time it.")
        if settings.clock == "auto" and clock is not wall and not all(map(is_gpu_work, single)):
            running.close()
            clock, single = wall, wall.time_each(calls, 1)
        yield make_timer(clock, _repeats(clock, sides, single, settings), sides, settings)


def warm_up(clock: Clock, calls: Sequence[Call], settings: Settings) -> list[Reading]:
    """Make the calls in turn until none is getting faster. Returns each one's quickest time by `clock`, with
    its mean wall time, which is what sampling it will cost."""
    rounds: list[list[Reading]] = []
    start, look = clock.seconds(), _FIRST_LOOK
    while len(rounds) != settings.warmup:
        rounds.append(clock.time_each(calls, 1))
        if settings.warmup is None:
            elapsed = clock.seconds() - start
            if elapsed > settings.budget / 3:
                break
            if len(rounds) >= look:
                if elapsed >= _SHORTEST_WARM_UP_S and all(map(_is_settled, zip(*rounds, strict=True))):
                    break
                look = len(rounds) * 3 // 2
    return [
        Reading(min(each.ms for each in readings), statistics.fmean(each.wall_ms for each in readings))
        for readings in zip(*rounds, strict=True)
    ]


def make_timer(clock: Clock, repeats: int, sides: Collection[BoundSide], settings: Settings) -> Timer:
    outputs = [leaf for side in sides for leaf in side.at_work]
    return Timer(clock, repeats, evictor(outputs) if settings.cache == "cold" else None, settings.sustain)


def empty_call_ms(side: BoundSide, clock: Clock, repeats: int) -> float:
    """The wall time of a call that only returns the outputs that `side` has already computed."""
    call = timed_call(lambda: side.example, (), side.example)
    return statistics.median(clock.time(call, repeats).wall_ms for _ in range(5)) / repeats


def is_gpu_work(reading: Reading) -> bool:
    host_ms = reading.wall_ms - reading.ms
    return reading.ms > 0 and not (host_ms > _HOST_MS and host_ms > _HOST_SHARE * reading.wall_ms)


def _repeats(clock: Clock, sides: Collection[BoundSide], single: list[Reading], settings: Settings) -> int:
    if settings.repeats:
        return settings.repeats
    if settings.sustain:
        return queue_length(single, settings.sustain)
    if settings.cache == "cold":
        return 1
    return repeats_for(clock, single, max(empty_call_ms(side, clock, 1) for side in sides), settings.budget)


def _is_settled(readings: Sequence[Reading]) -> bool:
    third = len(readings) // 3
    middle, last = ([reading.ms for reading in part] for part in (readings[third:-third], readings[-third:]))
    return statistics.median(last) >= _SETTLED * statistics.median(middle)
