"""Whether a queue of calls costs what a loop would pay.

MLX copies a buffer, in place of updating it, while an earlier call still reads it. A model's other layers
run in between, so it never pays for that copy, and neither should a sample.
"""

from collections.abc import Sequence

from qsabench.arrays import by_library
from qsabench.checks.side import BoundSide
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.trial.setup import Setup

# How many times as much time or memory a call may take in a queue.
_HURT = 1.25
_LOOKS = 4
# A copy of fewer bytes costs less than a launch.
_SMALL_BYTES = 2**16


def queued_times(
    clock: Clock, depth: int, wait_ms: float, sides: Sequence[BoundSide], setup: Setup
) -> list[float]:
    """Each side's time for a call in a queue of `depth`. None at all if the queue hurts a side.

    A copy shows in the memory, unless the call allocates more besides. It then has to show in the time,
    and in each of several looks, because noise can pass for it.
    """
    if any(_allocates_more_in_a_queue(side, depth) for side in sides):
        return []
    for _ in range(_LOOKS):
        queued, waited = (_best_times(Timer(clock, depth, each), sides, setup) for each in (False, True))
        # A wait's cost varies, and it cannot have been more than the whole of a call that paid it.
        least_wait = min(wait_ms, *waited)
        if all(
            ours - wait_ms / depth <= _HURT * (theirs - least_wait) + least_wait / 2
            for ours, theirs in zip(queued, waited, strict=True)
        ):
            return queued
    return []


def _allocates_more_in_a_queue(side: BoundSide, depth: int) -> bool:
    """Calls in flight should each need no more than one does alone."""
    library, example = next(iter(by_library(side.example).items()))

    def peak(calls: int, waits: bool) -> int:
        call = side.work.ready(calls, waits)

        def run() -> None:
            if not waits:
                library.hold_up(example[0])
            call(calls)

        found = library.peak_memory(run, example)
        side.work.release()
        return found or 0

    alone = min(peak(2, waits=True) for _ in range(2))
    return any(peak(calls, waits=False) > calls * _HURT * alone + _SMALL_BYTES for calls in (2, depth))


def _best_times(timer: Timer, sides: Sequence[BoundSide], setup: Setup) -> list[float]:
    """Each side's best of three samples, or of fewer if they are long."""
    end, rounds = timer.clock.seconds() + setup.settings.budget / 30, list[list[Reading]]()
    while not rounds or (len(rounds) < 3 and timer.clock.seconds() < end):
        rounds.append(timer.sample_each([side.work for side in sides]))
    return [min(readings).ms for readings in zip(*rounds, strict=True)]
