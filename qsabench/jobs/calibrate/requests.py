"""The worker's part of a calibration."""

from dataclasses import dataclass

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.timer import Timer
from qsabench.trial.plan import clocks_for, warmed_timer
from qsabench.trial.setup import Setup
from qsabench.worker.session import Session


@dataclass(frozen=True)
class ClockFloor:
    """The clock's step, and the time that it gives the smallest piece of work."""

    clock: str
    tick_ms: float
    floor_ms: float


def measure_floor(session: Session, clock: str | None = None) -> ClockFloor:
    """By the clock of this name, or else by the job's."""
    import mlx.core as mx

    settings = session.job.settings.model_copy(update={"clock": clock} if clock else {})
    setup = Setup(Case(control=mx.abs), GuardedInputs([mx.zeros(16)]), settings)
    side = setup.bind("control", Candidate(mx.abs))
    with warmed_timer(clocks_for([side], setup)[-1], [side], setup) as timer:
        assert timer
        # A queue of one call would only be the wall clock.
        sampler = timer if timer.clock.name == "queued" else Timer(timer.clock)
        least = min(sampler.sample(side.work).ms for _ in range(50))
    return ClockFloor(timer.clock.name, timer.clock.tick_ms, least)
