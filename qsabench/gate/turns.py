"""A worker as one side of a gate: it readies a trial, and then takes samples when it is its turn."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qsabench.case.tolerance import Tolerance
from qsabench.result.trial import SIDES, Side, Trial
from qsabench.runner.job import Job
from qsabench.runner.messages import Readied
from qsabench.runner.worker.session import Session
from qsabench.timing import cupti
from qsabench.timing.arms import Arm, Failure, users_code
from qsabench.timing.clocks import Clock, WallClock
from qsabench.timing.exchange import load_leaves, save_leaves
from qsabench.timing.numerics import Numerics, compare
from qsabench.timing.plan import make_timer, warmed_timer
from qsabench.timing.sampling import collector_paused
from qsabench.timing.timer import Timer
from qsabench.timing.trial import check_afterwards, checked_arms

# Both sides are warmed again in every fresh process, so each gets little time for it.
_WARM_UP_BUDGET_S = 0.3


class TurnSession(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._arms: dict[Side, Arm] = {}
        self._tolerance: Tolerance | None = None
        self._timer = Timer(WallClock())
        self._tracing = ExitStack()

    def ready(self, case: int, trial: dict[str, Any], guard: bool) -> Readied:
        """Check and warm a trial. With `guard`, also check it as a run does after its timing."""
        blank, wall = Trial.model_validate(trial), WallClock()
        settings = self.job.settings.model_copy(update={"budget": _WARM_UP_BUDGET_S})
        self._arms, fields = {}, dict[str, Any]()
        self._tracing.close()
        try:
            built, candidate = self.set_up(case, blank.id)
            fields["input_hash"], self._tolerance = built.inputs.hash, built.case.tolerance
            with users_code("control or the candidate"):
                arms = checked_arms(built.case, built.control, candidate, built.inputs, wall, fields)
                with warmed_timer(arms, settings, wall) as timer:
                    best = {
                        side: min(timer.sample(arms[side].call).wall_ms for _ in range(2)) for side in SIDES
                    }
                if guard:
                    check_afterwards(built.case, arms, built.inputs, settings, wall, timer, best, fields)
        except Failure as failure:
            return Readied(trial=failure.ending(blank.model_copy(update=fields)))
        self._arms = arms
        return Readied(
            trial=blank.model_copy(update=fields | {"status": "ok"}),
            clock=timer.clock.name,
            repeats=timer.repeats,
        )

    def save_outputs(self, folder: str) -> None:
        for side, arm in self._arms.items():
            save_leaves(arm.first, Path(folder, side))

    def compare_outputs(self, folder: str) -> dict[Side, Numerics]:
        """The other side's saved outputs against this side's, by this side's tolerance."""
        return {
            side: compare(arm.first, load_leaves(Path(folder, side)), self._tolerance)
            for side, arm in self._arms.items()
        }

    def use_timer(self, clock: str, repeats: int) -> float:
        """Sample as the other side does. Returns the tick."""
        chosen: Clock = WallClock()
        if clock == "device":
            chosen = self._tracing.enter_context(cupti.device_clock(chosen))
        self._timer = make_timer(chosen, repeats, self._arms, self.job.settings)
        return self._timer.tick_ms

    def sample(self, side: Side) -> float | dict[str, str]:
        """One sample in milliseconds, or the trial's status and error."""
        call = self._arms[side].call
        try:
            with collector_paused(), users_code(side):
                # The other process has just had the caches, so a turn's first call is not timed.
                call(1)
                return self._timer.sample(call).ms
        except Failure as failure:
            return {"status": failure.status, "error": failure.message}
