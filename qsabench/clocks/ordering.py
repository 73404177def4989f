"""What it costs to keep queued calls in order, on a device that does not do so by itself."""

import statistics
from collections.abc import Sequence
from functools import partial

from qsabench.arrays import Array, by_library, finish
from qsabench.arrays.library import Library, OnOutputs
from qsabench.clocks.wall import Clock
from qsabench.result.warnings import OrderingCost

_CALLS, _ROUNDS = 32, 5
# A smaller share of a call moves a speedup by less than a trial resolves.
_LARGE_SHARE = 0.05


def ordering_warnings(example: Sequence[Array], wall: Clock, quickest_ms: float) -> list[OrderingCost]:
    """A warning if the ordering is a large share of a queued call that takes `quickest_ms`.

    The cost is not subtracted, because the host's part and the device's part each show only in some calls.
    """
    cost_ms = _ordering_ms(example, wall)
    if cost_ms < _LARGE_SHARE * quickest_ms:
        return []
    return [OrderingCost(microseconds=1e3 * cost_ms, share=min(cost_ms / quickest_ms, 1.0))]


def _ordering_ms(example: Sequence[Array], wall: Clock) -> float:
    """How much longer a tiny call takes in an ordered queue, where `example` was computed."""
    total = 0.0
    for library, arrays in by_library(example).items():
        ordered, free = library.queue(arrays), library.submitter(arrays)
        if ordered and free and ordered != free:
            sample = partial(_queued_ms, library, arrays[0], wall)
            total += statistics.median(sample(ordered) - sample(free) for _ in range(_ROUNDS))
    return total


def _queued_ms(library: Library, example: Array, wall: Clock, submit: OnOutputs) -> float:
    tiny = library.tiny_call(example)

    def call(repeats: int) -> None:
        outputs = []
        for _ in range(repeats):
            outputs.append(tiny())
            submit(outputs[-1])
        finish(outputs)

    return wall.time(call, _CALLS).ms / _CALLS
