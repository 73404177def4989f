"""The worker's part of a calibration."""

import mlx.core as mx

from qsabench.runner.worker.session import Session
from qsabench.timing.arms import Arm
from qsabench.timing.clocks import WallClock
from qsabench.timing.inputs import Inputs
from qsabench.timing.plan import warmed_timer
from qsabench.timing.timer import Timer


class FloorSession(Session):
    def floor(self) -> dict[str, float | str]:
        """The clock's step, and the time that it gives the smallest piece of work."""
        wall = WallClock()
        arm = Arm("control", mx.abs, Inputs([mx.zeros(16)]), None, wall)
        with warmed_timer({"control": arm}, self.job.settings, wall) as timer:
            least = min(Timer(timer.clock).sample(arm.call).ms for _ in range(50))
        return {"clock": timer.clock.name, "tick_ms": timer.clock.tick_ms, "floor_ms": least}
