"""Trials on a scripted clock, where a call takes as long as it says."""

from qsabench import Candidate, Case, Trial
from qsabench.arrays import at_work
from qsabench.arrays.walk import Role, Routes, leaves, output_leaves
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.calls import Workload
from qsabench.clocks.wall import WallClock
from qsabench.result.settings import Settings
from qsabench.trial.pipeline import run_trial
from qsabench.trial.setup import Setup


class Machine:
    """`pace` gives the factor on the next piece of work, for drift and noise."""

    def __init__(self, pace=lambda machine: 1.0):
        self.ms, self._pace = 0.0, pace
        self.clock = WallClock(self._now, tick_ns=1)

    def _now(self):
        self.ms += 1e-4
        return self.ms * 1e6

    def spend(self, ms):
        self.ms += ms * self._pace(self)

    def taking(self, ms, function):
        """`function`, which now takes `ms`: a number, or a function of how many calls came before."""

        def timed(*inputs):
            self.spend(ms(timed.calls) if callable(ms) else ms)
            timed.calls += 1
            return function(*inputs)

        timed.calls = 0
        return timed

    def trial(self, control, candidate, *inputs, view=None, tolerance=None, reference=None, **settings):
        blank = Trial(id="b/c", group="b", variant="c", status="skipped")
        case = Case(control=control, view=view, tolerance=tolerance, reference=reference)
        sides = Candidate(control), Candidate(candidate)
        settings = Settings(**{"clock": "wall", **settings})
        return run_trial(blank, Setup(case, GuardedInputs(inputs), settings, self.clock), *sides)


def codes(trial):
    return [warning.code for warning in trial.warnings]


def work_of(fn, *inputs, **case):
    """What a clock would time of `fn(*inputs)`."""
    setup = Setup(Case(control=fn, **case), GuardedInputs(inputs), Settings())
    return setup.bind("control", Candidate(fn)).work


def timed_call(fn, inputs, example):
    """What a clock would time of `fn(*inputs)`, whose outputs are like `example`."""
    given, outputs = [leaf for _, leaf in leaves(inputs)], output_leaves(example)
    routes = {Role.OUTPUT: Routes(Role.OUTPUT, outputs.items())}
    return Workload(fn, inputs, at_work(outputs.values(), given), routes=routes).ready(1)
