"""Racing many functions that compute the same, for `tune` and for a `Fastest` control."""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from qsabench.case.case import Candidate, Fastest, resolve
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.side import BoundSide, changed_inputs
from qsabench.clocks.calls import Call
from qsabench.clocks.timer import Timer
from qsabench.result.settings import Settings
from qsabench.stats.race import Race
from qsabench.trial.pipeline import check, first_calls
from qsabench.trial.sampling import Sampler
from qsabench.trial.setup import Setup
from qsabench.trial.warm_up import is_gpu_work, warmed_timer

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
    """A finished race. `repeats` is set where the winner's trial should use as few as the race did."""

    ties: list[int]
    behind_pct: dict[int, float]
    rounds: int
    samples: int
    seconds: float
    repeats: int | None


class CheckedRace:
    """Only functions that agree with `control` are admitted.

    `note` is told the number of each one before it runs, and None when no single one is at fault.
    """

    def __init__(
        self, setup: Setup, control: Candidate, note: Callable[[int | None], None] = lambda number: None
    ) -> None:
        self._setup, self._note = setup, note
        self._judge = setup.judge(control)
        self._calls: dict[int, Call] = {}
        # Only one side is kept whole: each holds its outputs.
        self._quickest: tuple[float, BoundSide] | None = None
        self._running = ExitStack()
        self._started: tuple[Race, Timer, Sampler[int]] | None = None

    def close(self) -> None:
        self._running.close()

    def check(self, candidate: Candidate) -> BoundSide:
        """Raises `Failed` unless the candidate's outputs are right, by the checks that start a trial."""
        pair = first_calls(self._setup, self._judge, candidate)
        check(pair)
        if self._setup.inputs.are_changed():
            raise changed_inputs("candidate")
        return pair.candidate

    def admit(self, number: int, candidate: Candidate) -> None:
        side, note = self.check(candidate), self._note
        call = side.call

        def noted(repeats: int) -> Any:
            note(number)
            return call(repeats)

        with users_code("candidate"):
            ms = self._setup.wall.time(noted, 1).ms
        side.call = self._calls[number] = noted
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
        numbers = list(self._calls)
        return Standings(
            ties=[numbers[runner] for runner in race.ties()],
            behind_pct={numbers[at]: round(100 * math.expm1(gap.behind), 2) for at, gap in race.gaps.items()},
            rounds=race.rounds,
            samples=race.samples,
            seconds=sampler.seconds,
            repeats=None if timer.clock.counts_host else timer.repeats,
        )

    def _start(self, budget: float, coin: random.Random) -> tuple[Race, Timer, Sampler[int]]:
        calls, timer = list(self._calls.values()), self._warmed_timer(self._setup.settings)
        race = Race(len(calls), self._setup.settings.threshold, timer.tick_ms, coin)
        sampler = Sampler(
            race,
            lambda order: timer.sample_each([calls[at] for at in order]),
            timer.clock,
            budget,
            _FEWEST_ROUNDS,
        )
        return race, timer, sampler

    def _check_inputs(self) -> None:
        """If the race changed them, find the function that does so, which leaves its number noted."""
        inputs = self._setup.inputs
        if not inputs.are_changed():
            return
        inputs.restore()
        with users_code("candidate"):
            for call in self._calls.values() if not inputs.spoiled else ():
                call(1)
                if inputs.are_changed():
                    raise changed_inputs("candidate")
        self._note(None)
        raise changed_inputs("control or a config")

    def _warmed_timer(self, settings: Settings) -> Timer:
        assert self._quickest
        timer = self._running.enter_context(warmed_timer([self._quickest[1]], settings, self._setup.wall))
        if not (timer.clock.counts_host or settings.repeats or settings.sustain):
            timer = replace(timer, repeats=min(timer.repeats, _MOST_DEVICE_REPEATS))
        readings = timer.sample_each(list(self._calls.values()))
        # By the device clock, a function that does its work elsewhere would win.
        if not timer.clock.counts_host and settings.clock == "auto" and not all(map(is_gpu_work, readings)):
            self.close()
            return self._warmed_timer(settings.model_copy(update={"clock": "wall"}))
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
                    option = resolve(control.options[name], setup.inputs.values)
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
