"""Racing many functions that compute the same, for `tune` and for a `Fastest` control."""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from qsabench.case.case import Candidate, Fastest, resolve
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.side import BoundSide, changed_inputs
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.result.deciding import is_host_bound
from qsabench.stats.race import Race
from qsabench.trial.checking import check
from qsabench.trial.plan import SamplePlan, clocks_for, plan_of, warmed_timer
from qsabench.trial.sampling import Sampler
from qsabench.trial.setup import Setup
from qsabench.trial.timing import unseen

# A launch costs the host many times what a short kernel costs the device, and rounds average ticks too.
_MOST_DEVICE_REPEATS = 8
# Fewer say nothing about the noise.
_FEWEST_ROUNDS = 3
# The race for a control takes at most this share of a trial's budget.
_CONTROL_SHARE = 1 / 6
# Of the options within this many percent of the quickest, the first is taken. So equals keep their order.
_EQUAL_PCT = 0.5


@dataclass(frozen=True)
class Standings:
    """A finished race. `plan` says how it was sampled."""

    ties: list[int]
    behind_pct: dict[int, float]
    rounds: int
    samples: int
    seconds: float
    plan: SamplePlan


class CheckedRace:
    """Only functions that agree with `control` are admitted.

    `note` is told the number of each one before it runs, and None when no single one is at fault.
    """

    def __init__(
        self, setup: Setup, control: Candidate, note: Callable[[int | None], None] = lambda number: None
    ) -> None:
        self._setup, self._note = setup, note
        self._judge = setup.judge(control)
        self._works: dict[int, Workload] = {}
        # Only one side is kept whole: each holds its outputs.
        self._quickest: tuple[float, BoundSide] | None = None
        self._running = ExitStack()
        self._started: tuple[Race, Timer, Sampler[int]] | None = None

    def close(self) -> None:
        self._running.close()

    def admit(self, number: int | None, candidate: Candidate) -> None:
        """Raises `Failed` unless it passes the checks that start a trial. With a `number` it will race."""
        pair = check(self._setup, self._judge, candidate)
        pair.survey.require_response()
        self._refuse_changed_inputs()
        if number is None:
            return
        side = pair.candidate
        side.work.on_start = partial(self._note, number)
        with users_code("candidate"):
            ms = Timer(self._setup.wall, side.work.steps, waits=True).sample(side.work).ms
        self._refuse_changed_inputs()
        self._works[number] = side.work
        if self._quickest is None or ms < self._quickest[0]:
            self._quickest = ms, side

    def run(self, budget: float, coin: random.Random, pause_after: float = math.inf) -> Standings | None:
        """The standings, once they are settled or `budget` is spent. None at a pause: call it again."""
        with users_code("candidate"):
            race, timer, sampler = self._started = self._started or self._start(budget, coin)
            sampler.run(pause_after)
        if not sampler.is_done:
            return None
        self.close()
        self._check_inputs()
        numbers = list(self._works)
        return Standings(
            ties=[numbers[runner] for runner in race.ties()],
            behind_pct={numbers[at]: round(100 * math.expm1(gap.behind), 2) for at, gap in race.gaps.items()},
            rounds=race.rounds,
            samples=race.samples,
            seconds=sampler.seconds,
            plan=plan_of(timer),
        )

    def _start(self, budget: float, coin: random.Random) -> tuple[Race, Timer, Sampler[int]]:
        works, timer = list(self._works.values()), self._warmed_timer()
        race = Race(len(works), self._setup.settings.threshold, timer.tick_ms, coin)
        sampler = Sampler(
            race,
            lambda order: timer.sample_each([works[at] for at in order]),
            timer.clock,
            budget,
            _FEWEST_ROUNDS,
        )
        return race, timer, sampler

    def _refuse_changed_inputs(self) -> None:
        """Called after each function's turn, so that the next one is not blamed."""
        if self._setup.inputs.are_changed():
            raise changed_inputs("candidate")

    def _check_inputs(self) -> None:
        """If the race changed them, find the function that does so, which leaves its number noted."""
        inputs = self._setup.inputs
        if not inputs.are_changed():
            return
        inputs.restore()
        with users_code("candidate"):
            for work in self._works.values() if not inputs.spoiled else ():
                Timer(self._setup.wall, work.steps).sample(work)
                self._refuse_changed_inputs()
        self._note(None)
        raise changed_inputs("control or a config")

    def _warmed_timer(self) -> Timer:
        """By the device clock where there is one, unless the host holds some functions back."""
        assert self._quickest
        works, on_host = list(self._works.values()), None
        for name in clocks_for([self._quickest[1]], self._setup):
            self.close()
            if timer := self._timer(name):
                times = [
                    min(each).ms for each in zip(*(timer.sample_each(works) for _ in range(2)), strict=True)
                ]
                if on_host and any(
                    is_host_bound(host, max(min(on_host), ms))
                    for host, ms in zip(on_host, times, strict=True)
                ):
                    timer = None
                on_host = times
        if not timer and self._setup.settings.clock == "auto":
            self.close()
            timer = self._timer("queued")
        if not timer:
            raise unseen(self._setup.settings.clock)
        return timer

    def _timer(self, name: str) -> Timer | None:
        assert self._quickest
        setup = self._setup
        timer = self._running.enter_context(warmed_timer(name, [self._quickest[1]], setup))
        if timer and not (timer.clock.counts_host or setup.settings.repeats or setup.settings.sustain):
            runs = math.ceil(_MOST_DEVICE_REPEATS / setup.case.steps)
            return replace(timer, repeats=min(timer.repeats, runs * setup.case.steps))
        return timer


def rank_options(setup: Setup, control: Fastest) -> list[str]:
    """The names of the options that can run here, the quickest first. Among equals, the first one given."""
    names = list(control.options)
    budget = _CONTROL_SHARE * setup.settings.budget
    brief = {"budget": budget, "threshold": 2 * _EQUAL_PCT, "sustain": None}
    setup = replace(setup, settings=setup.settings.model_copy(update=brief))
    with users_code("set-up"):
        first = resolve(Fastest(control.options), setup.inputs.values)
    with closing(CheckedRace(setup, first)) as race:
        for number, name in enumerate(names):
            try:
                with users_code("set-up"):
                    option = setup.built(control.options[name])
                race.admit(number, option)
            except Failed as failed:
                # Leaving a broken option out in silence would flatter every candidate.
                if failed.failure.status != "skipped":
                    message = f"The control's option {name!r}: {failed.failure.message}"
                    raise Failed(replace(failed.failure, message=message)) from None
        standings = race.run(budget, random.Random(setup.settings.seed))
    assert standings
    behind = standings.behind_pct
    best = min(number for number, percent in behind.items() if percent <= _EQUAL_PCT)
    return [names[number] for number in sorted(behind, key=lambda each: (each != best, behind[each]))]
