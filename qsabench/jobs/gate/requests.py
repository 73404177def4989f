"""A worker as one side of a gate: it checks and warms a trial, and then takes samples when it is its turn."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qsabench.base.collector import collector_paused
from qsabench.case.witness import Opinion, Witness, witness_of
from qsabench.checks.failure import Failed, own_code, users_code
from qsabench.checks.pair import Pair, Speeds
from qsabench.clocks import clock_type
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.machine.one_core import on_one_core, uses_several_cores
from qsabench.result.trial import Arm, Side, Trial
from qsabench.trial.checking import check, check_again, inputs_kept
from qsabench.trial.plan import SamplePlan, clocks_for, make_timer, plan_of, warmed_timer
from qsabench.trial.record import Recorder
from qsabench.trial.setup import Setup
from qsabench.trial.timing import speeds_of, unseen
from qsabench.worker.session import Session

# Both sides are warmed again in every fresh process, so each gets little time for it.
_WARM_UP_BUDGET_S = 0.3

# A trial's status and, if it is `ok`, the way to sample it by each clock that suits it.
Warmed = tuple[Trial, list[SamplePlan]]


@dataclass
class WarmTrial:
    pair: Pair
    setup: Setup
    timer: Timer
    running: ExitStack = field(default_factory=ExitStack)

    @property
    def witnesses(self) -> dict[Side, Witness]:
        sides = {name: side.given for name, side in self.pair.sides.items()}
        if sides["candidate"] is sides["control"]:
            del sides["candidate"]
        return {name: witness for name, side in sides.items() if (witness := witness_of(side))}


def check_and_warm(session: Session, case: int, blank: Trial, guard: bool) -> Warmed:
    """Check a trial and warm it up. With `guard`, it gets all of a run's checks, and an edge fails it."""
    session.hold(None)
    setup, control, candidate = session.sides(case, blank.id)
    brief = replace(setup, settings=setup.settings.model_copy(update={"budget": _WARM_UP_BUDGET_S}))
    recorder = Recorder(blank, setup, control, candidate)
    try:
        with inputs_kept(setup), own_code():
            pair = check(setup, setup.judge(control, candidate), candidate, varies=guard, is_strict=True)
            timers, speeds = _warmed(pair, brief)
            if guard:
                check_again(pair, setup, speeds)
    except Failed as failed:
        return recorder.failed(failed.failure), []
    warm = session.hold(WarmTrial(pair, brief, timers[0]))
    session.resources.enter_context(warm.running)
    arms = {str(name): Arm(output_hash=side.kept.bits) for name, side in pair.sides.items()}
    return recorder.passed(pair, None, **arms), list(map(plan_of, timers))


def _warmed(pair: Pair, setup: Setup) -> tuple[list[Timer], Speeds]:
    """A timer for each clock that suits the pair, and what two samples by the first one show."""
    sides, timers, speeds = list(pair.sides.values()), [], None
    for clock in clocks_for(sides, setup):
        with users_code("control or the candidate"), warmed_timer(clock, sides, setup) as timer:
            if timer:
                timers.append(timer)
                readings = {name: timer.sample_each([each.work] * 2) for name, each in pair.sides.items()}
                speeds = speeds or speeds_of(pair, timer, readings)
    if not speeds:
        raise unseen(setup.settings.clock)
    return timers, speeds


def save_witnesses(session: Session, folder: str) -> list[Side]:
    """Save what the sides show besides their outputs, for the head. Gives those that have any."""
    witnesses = session.held(WarmTrial).witnesses
    for name, witness in witnesses.items():
        witness.save(Path(folder, "witnesses", name))
    return list(witnesses)


def judge_witnesses(session: Session, folder: str, sides: list[Side]) -> dict[Side, Opinion]:
    """This worker's `sides` against what the base saved of them, by the base's limits."""
    witnesses = session.held(WarmTrial).witnesses
    names = [name for name in sides if name in witnesses]
    return {name: witnesses[name].judge(Path(folder, "witnesses", name)) for name in names}


def needs_several_cores(session: Session) -> bool:
    warm = session.held(WarmTrial)
    on_host = Timer(warm.setup.wall, warm.setup.case.steps, waits=True)
    with users_code("control or the candidate"):
        return any(
            uses_several_cores(partial(on_host.sample, each.work)) for each in warm.pair.sides.values()
        )


def use_timer(session: Session, plan: SamplePlan, core: int | None) -> float:
    """Sample as the other worker does, on this `core` if one is given. Gives the tick, in milliseconds."""
    warm = session.held(WarmTrial)
    warm.running.close()
    if core is not None:
        warm.running.enter_context(on_one_core(core))
    clock = warm.running.enter_context(clock_type(plan.clock).running(warm.setup.wall))
    warm.timer = make_timer(clock, plan, list(warm.pair.sides.values()), warm.setup)
    return warm.timer.tick_ms


def take_sample(session: Session, side: Side, lead_in: int) -> Reading:
    """Take one sample of an arm, after `lead_in` untimed calls: the other process has just had the caches.

    Their number varies, or a stall in every second call could always fall on one of them. They do count
    in the reading's wall time, where a rare stall shows sooner.
    """
    warm = session.held(WarmTrial)
    work = warm.pair.sides[side].work
    with collector_paused(), users_code(side):
        untimed = warm.setup.wall.time(work.ready(lead_in, waits=True), lead_in)
        reading, calls = warm.timer.sample(work), warm.timer.calls(work)
    return Reading(reading.ms, (untimed.ms + calls * reading.wall_ms) / (lead_in + calls))
