"""The least that any sample takes."""

import statistics
from collections.abc import Iterable
from typing import Any

from qsabench.arrays import by_library, finish
from qsabench.clocks.calls import Workload
from qsabench.clocks.wall import Clock


def floor_ms(example: Iterable[Any], wall: Clock) -> float:
    """The time of the smallest real piece of work and the wait for it, where `example` was computed.

    Waiting for arrays that are already finished would not do: on a Mac that takes a tenth as long.
    """
    tiny = [
        library.tiny_call(arrays[0])
        for library, arrays in by_library(example).items()
        if library.waiter(arrays)
    ]
    if not tiny:
        return 0.0
    finish(outputs := [call() for call in tiny])
    call = Workload(lambda: [call() for call in tiny], (), outputs).ready(1)
    return statistics.median(wall.time(call, 1).ms for _ in range(7))
