"""A clock that counts declared work: all that it takes to add one, besides a line in `CLOCKS`."""

from qsabench.clocks.wall import Clock, Reading


class WorkClock(Clock):
    name, tick_ms, counts_host = "work", 1e-6, False
    done_ms = 0.0

    def time(self, call, repeats):
        before = WorkClock.done_ms
        wall = self.wall.time(call, repeats)
        return Reading(WorkClock.done_ms - before, wall.wall_ms)


def costing(ms, function):
    def work(*inputs):
        WorkClock.done_ms += ms
        return function(*inputs)

    return work
