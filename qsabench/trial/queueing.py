"""Whether a queue of calls costs what a loop would pay.

MLX copies a buffer, in place of updating it, while an earlier call still reads it. A model's other layers
run in between, so it never pays for that copy, and neither should a sample.
"""

from collections.abc import Sequence
from dataclasses import replace

from qsabench.arrays import by_library
from qsabench.checks.side import BoundSide
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer

# How many times as much time or memory a call may take in a queue.
_HURT = 1.25
_LOOKS = 4
# A call that is this many waits long stays in the queue, copy or not, if it takes at most this share there.
_LONG, _GAIN = 10, 0.98
# A copy of fewer bytes costs less than a launch.
_SMALL_BYTES = 2**16


def queued_ms(side: BoundSide, queue: Timer, wait_ms: float, budget: float) -> float | None:
    """The side's best time for a call in `queue`, or None if the queue hurts it.

    A copy shows in the memory, unless the call allocates more besides. It then has to show in the time,
    and in each of several looks, because noise can pass for it.
    """
    copies = _allocates_more_in_a_queue(side, queue.repeats)
    for _ in range(_LOOKS):
        (queued,), (waited,) = (
            min(few_rounds(replace(queue, waits=each), [side.work], budget / 2)) for each in (False, True)
        )
        if copies:
            # A whole model's step gains more by keeping the device busy than it loses by the copy.
            return queued if waited > _LONG * wait_ms and queued < _GAIN * (waited - wait_ms) else None
        # A wait's cost varies, and it cannot have been more than the whole of a call that paid it.
        least_wait = min(wait_ms, waited)
        if queued - wait_ms / queue.repeats <= _HURT * (waited - least_wait) + least_wait / 2:
            return queued
    return None


def few_rounds(timer: Timer, works: Sequence[Workload], budget: float) -> list[list[float]]:
    """Three rounds of samples to plan by, or fewer if they are long."""
    end, rounds = timer.clock.seconds() + budget / 30, list[list[float]]()
    while not rounds or (len(rounds) < 3 and timer.clock.seconds() < end):
        rounds.append([reading.ms for reading in timer.sample_each(works)])
    return rounds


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
