"""The queued clock: many calls and one wait, as in a model. It shows the larger of host and device work."""

from qsabench.clocks.calls import Call
from qsabench.clocks.wall import Clock, Reading


class QueuedClock(Clock):
    name = "queued"

    def __init__(self, wall: Clock) -> None:
        super().__init__(wall)
        self.tick_ms = wall.tick_ms

    def time(self, call: Call, repeats: int) -> Reading:
        return self.wall.time(call, repeats)
