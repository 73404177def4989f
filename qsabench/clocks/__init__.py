"""The clocks, and what one sample by a clock consists of."""

import pkgutil

from qsabench.clocks.wall import Clock

# The names that --clock takes besides `auto`, and each one's class.
CLOCKS = {
    "wall": "qsabench.clocks.wall:WallClock",
    "queued": "qsabench.clocks.queued:QueuedClock",
    "device": "qsabench.clocks.device:DeviceClock",
}


def clock_type(name: str) -> type[Clock]:
    found: type[Clock] = pkgutil.resolve_name(CLOCKS[name])
    return found
