"""A worker as one side of a gate: it checks and warms a trial, and then takes samples when it is its turn."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qsabench.arrays.exchange import load_leaves, save_leaves
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.numerics import Numerics
from qsabench.checks.pair import Pair
from qsabench.clocks import clock_type
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.machine.one_core import on_one_core, uses_several_cores
from qsabench.result.trial import Side, Trial
from qsabench.trial.pipeline import check, check_again, first_calls
from qsabench.trial.sampling import collector_paused
from qsabench.trial.warm_up import make_timer, warmed_timer
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session

# Both sides are warmed again in every fresh process, so each gets little time for it.
_WARM_UP_BUDGET_S = 0.3


@dataclass
class _WarmTrial:
    pair: Pair
    timer: Timer


@dataclass(frozen=True)
class WarmUp(Request[Trial]):
    """Gives the trial's status, and the clock and repeats that suit it here.

    With `guard`, it is also checked as a run checks it after the timing.
    """

    case: int
    blank: Trial
    guard: bool

    def serve(self, session: Session) -> Trial:
        session.hold(None)
        setup, control, candidate = session.sides(self.case, self.blank.id)
        setup = replace(setup, settings=setup.settings.model_copy(update={"budget": _WARM_UP_BUDGET_S}))
        trial = self.blank.model_copy(
            update={"input_hash": setup.inputs.hash, "input_parts": setup.inputs.parts}
        )
        try:
            with users_code("control or the candidate"):
                pair = first_calls(setup, setup.judge(control), candidate)
                trial = pair.numerics.added_to(trial).warned(check(pair))
                with warmed_timer(pair.sides.values(), setup.settings, setup.wall) as timer:
                    readings = {name: timer.sample_each([side.call] * 2) for name, side in pair.sides.items()}
                if self.guard:
                    trial = trial.warned(check_again(pair, timer, readings, session.job.settings))
        except Failed as failed:
            return failed.failure.ending(trial)
        session.hold(_WarmTrial(pair, timer))
        return trial.model_copy(update={"status": "ok", "clock": timer.clock.name, "repeats": timer.repeats})


@dataclass(frozen=True)
class SaveOutputs(Request[None]):
    folder: str

    def serve(self, session: Session) -> None:
        for name, side in session.held(_WarmTrial).pair.sides.items():
            save_leaves(side.first, Path(self.folder, name))


@dataclass(frozen=True)
class CompareOutputs(Request[dict[Side, Numerics]]):
    """The other worker's saved outputs against this one's, by this one's tolerance and reference."""

    folder: str

    def serve(self, session: Session) -> dict[Side, Numerics]:
        pair = session.held(_WarmTrial).pair
        return {
            name: pair.judge.compare(side.first, load_leaves(Path(self.folder, name)))
            for name, side in pair.sides.items()
        }


@dataclass(frozen=True)
class UsesSeveralCores(Request[bool]):
    def serve(self, session: Session) -> bool:
        warm = session.held(_WarmTrial)
        with users_code("control or the candidate"):
            return any(uses_several_cores(partial(side.call, 1)) for side in warm.pair.sides.values())


@dataclass(frozen=True)
class UseTimer(Request[float]):
    """Sample as the other worker does, on this `core` if one is given. Gives the tick, in milliseconds."""

    clock: str
    repeats: int
    core: int | None = None

    def serve(self, session: Session) -> float:
        warm = session.held(_WarmTrial)
        if self.core is not None:
            session.resources.enter_context(on_one_core(self.core))
        clock = session.resources.enter_context(clock_type(self.clock).running(warm.pair.wall))
        warm.timer = make_timer(clock, self.repeats, warm.pair.sides.values(), session.job.settings)
        return warm.timer.tick_ms


@dataclass(frozen=True)
class TakeSample(Request[Reading]):
    """The other process has just had the caches, so `lead_in` untimed calls come first.

    Their number varies, or a stall in every second call could always fall on one of them.
    """

    side: Side
    lead_in: int

    def serve(self, session: Session) -> Reading:
        warm = session.held(_WarmTrial)
        call = warm.pair.sides[self.side].call
        with collector_paused(), users_code(self.side):
            call(self.lead_in)
            return warm.timer.sample(call)
