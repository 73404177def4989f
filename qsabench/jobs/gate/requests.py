"""A worker as one side of a gate: it checks and warms a trial, and then takes samples when it is its turn."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qsabench.arrays.exchange import load_leaves, save_leaves
from qsabench.arrays.fingerprint import fingerprint
from qsabench.case.witness import Opinion, Witness, witness_of
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.numerics import Numerics, other_structure
from qsabench.checks.pair import Pair
from qsabench.checks.side import state_part
from qsabench.clocks import clock_type
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.machine.one_core import on_one_core, uses_several_cores
from qsabench.result.trial import Arm, Side, Trial
from qsabench.trial.pipeline import check, check_again, described, paired
from qsabench.trial.plan import SamplePlan, clocks_for, make_timer, plan_of, warmed_timer
from qsabench.trial.sampling import collector_paused
from qsabench.trial.setup import Setup
from qsabench.trial.timing import unseen
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session

# Both sides are warmed again in every fresh process, so each gets little time for it.
_WARM_UP_BUDGET_S = 0.3

# A trial's status and, if it is `ok`, the way to sample it by each clock that suits it.
Warmed = tuple[Trial, list[SamplePlan]]


@dataclass
class _WarmTrial:
    pair: Pair
    setup: Setup
    timer: Timer
    witnesses: dict[Side, Witness]
    running: ExitStack = field(default_factory=ExitStack)


@dataclass(frozen=True)
class WarmUp(Request[Warmed]):
    """Check a trial and warm it up. With `guard`, the checks that follow a run's timing are made too."""

    case: int
    blank: Trial
    guard: bool

    def serve(self, session: Session) -> Warmed:
        session.hold(None)
        setup, control, candidate = session.sides(self.case, self.blank.id)
        setup = replace(setup, settings=setup.settings.model_copy(update={"budget": _WARM_UP_BUDGET_S}))
        trial, timed = described(self.blank, setup, control, candidate), []
        try:
            with (
                users_code("control or the candidate"),
                paired(setup, setup.judge(control, candidate), candidate) as pair,
            ):
                trial, sides = pair.numerics.added_to(trial).warned(check(pair)), list(pair.sides.values())
                for clock in clocks_for(sides, setup):
                    with warmed_timer(clock, sides, setup) as timer:
                        if timer:
                            readings = {
                                name: timer.sample_each([each.work] * 2) for name, each in pair.sides.items()
                            }
                            timed.append((timer, readings))
                if not timed:
                    raise unseen(setup.settings.clock)
                if self.guard:
                    trial = trial.warned(check_again(pair, *timed[0], session.job.settings))
        except Failed as failed:
            return failed.failure.ending(trial), []
        witnesses: dict[Side, Witness] = {}
        if witness := witness_of(control):
            witnesses["control"] = witness
        if candidate is not control and (witness := witness_of(candidate)):
            witnesses["candidate"] = witness
        warm = session.hold(_WarmTrial(pair, setup, timed[0][0], witnesses))
        session.resources.enter_context(warm.running)
        arms = {str(name): Arm(output_hash=fingerprint(side.first)) for name, side in pair.sides.items()}
        return trial.model_copy(update={"status": "ok", **arms}), [plan_of(timer) for timer, _ in timed]


@dataclass(frozen=True)
class SaveOutputs(Request[None]):
    """Save the outputs for the other worker. Without `states`, one more step's outputs take their place."""

    folder: str
    states: bool

    def serve(self, session: Session) -> None:
        for name, side in session.held(_WarmTrial).pair.sides.items():
            save_leaves((side if self.states else side.without_state()).first, Path(self.folder, name))


@dataclass(frozen=True)
class CompareOutputs(Request[dict[Side, Numerics] | None]):
    """The other worker's saved outputs against this one's, by this one's tolerance and reference.

    Gives None if `states` were to be compared, and differ in structure with no fault to be seen.
    """

    folder: str
    states: bool

    def serve(self, session: Session) -> dict[Side, Numerics] | None:
        pair, found, are_unlike = session.held(_WarmTrial).pair, {}, False
        for name, side in pair.sides.items():
            theirs = load_leaves(Path(self.folder, name))
            if not self.states:
                found[name] = pair.judge.without_state.compare(side.without_state().first, theirs)
            elif other_structure(state_part(side.first), state_part(theirs)):
                found[name], are_unlike = pair.judge.compare_unlike_states(side, theirs), True
            else:
                found[name] = pair.judge.compare(side.first, theirs)
        return None if are_unlike and not any(each.problem for each in found.values()) else found


@dataclass(frozen=True)
class SaveWitnesses(Request[list[Side]]):
    """Save what the sides show besides their outputs, for the head. Gives those that have any."""

    folder: str

    def serve(self, session: Session) -> list[Side]:
        witnesses = session.held(_WarmTrial).witnesses
        for name, witness in witnesses.items():
            witness.save(Path(self.folder, "witnesses", name))
        return list(witnesses)


@dataclass(frozen=True)
class JudgeWitnesses(Request[dict[Side, Opinion]]):
    """This worker's `sides` against what the base saved of them, by the base's limits."""

    folder: str
    sides: list[Side]

    def serve(self, session: Session) -> dict[Side, Opinion]:
        witnesses = session.held(_WarmTrial).witnesses
        names = [name for name in self.sides if name in witnesses]
        return {name: witnesses[name].judge(Path(self.folder, "witnesses", name)) for name in names}


@dataclass(frozen=True)
class UsesSeveralCores(Request[bool]):
    def serve(self, session: Session) -> bool:
        warm = session.held(_WarmTrial)
        on_host = Timer(warm.setup.wall, warm.setup.case.steps, waits=True)
        with users_code("control or the candidate"):
            return any(
                uses_several_cores(partial(on_host.sample, each.work)) for each in warm.pair.sides.values()
            )


@dataclass(frozen=True)
class UseTimer(Request[float]):
    """Sample as the other worker does, on this `core` if one is given. Gives the tick, in milliseconds."""

    plan: SamplePlan
    core: int | None

    def serve(self, session: Session) -> float:
        warm = session.held(_WarmTrial)
        warm.running.close()
        if self.core is not None:
            warm.running.enter_context(on_one_core(self.core))
        clock = warm.running.enter_context(clock_type(self.plan.clock).running(warm.setup.wall))
        warm.timer = make_timer(clock, self.plan, list(warm.pair.sides.values()), warm.setup)
        return warm.timer.tick_ms


@dataclass(frozen=True)
class TakeSample(Request[Reading]):
    """Take one sample of an arm, after `lead_in` untimed calls: the other process has just had the caches.

    Their number varies, or a stall in every second call could always fall on one of them. They do count
    in the reading's wall time, where a rare stall shows sooner.
    """

    side: Side
    lead_in: int

    def serve(self, session: Session) -> Reading:
        warm = session.held(_WarmTrial)
        work = warm.pair.sides[self.side].work
        with collector_paused(), users_code(self.side):
            lead_in = warm.setup.wall.time(work.ready(self.lead_in, waits=True), self.lead_in)
            reading, calls = warm.timer.sample(work), warm.timer.calls(work)
        return Reading(reading.ms, (lead_in.ms + calls * reading.wall_ms) / (self.lead_in + calls))
