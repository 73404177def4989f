"""The whole method under a scripted clock: calls only move the time on, so the truth is known."""

import gc
import itertools
import math
import random

import numpy as np
import pytest

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import WallClock
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Trial
from qsabench.stats.estimate import estimate, in_blocks
from qsabench.stats.verdict import judge
from qsabench.trial.pipeline import run_trial
from qsabench.trial.sampling import sample_blocks
from qsabench.trial.setup import Setup
from qsabench.trial.sizing import repeats_for
from qsabench.trial.warm_up import SHORTEST_ON_METAL_S, warm_up

MS = 1e6
RUNS = 500


class Machine:
    """`slowness(machine)` is the factor on the time of the call that starts now."""

    def __init__(self, slowness=lambda machine: 1, seed=0, jitter=0.02, tick_ns=1):
        self.random = random.Random(seed)
        self.phase = self.random.random()
        self.ns, self.calls = 0.0, 0
        self.slowness, self.jitter = slowness, jitter
        self.clock = WallClock(now=lambda: self.ns // tick_ns * tick_ns, tick_ns=tick_ns)

    def work(self, ms):
        self.ns += ms * MS * self.slowness(self) * math.exp(self.random.gauss(0, self.jitter))
        self.calls += 1

    def arms(self, speedup=1.0):
        def arm(ms):
            return Workload(lambda: self.work(ms), (), [])

        return {"control": arm(1.0), "candidate": arm(1 / speedup)}

    def sample(self, speedup=1.0, repeat=True, **options):
        calls, settings = self.arms(speedup), Settings(**options)
        single = warm_up(Timer(self.clock), list(calls.values()), settings)
        timer = Timer(
            self.clock, repeats_for(self.clock, min(single).ms, max(single).wall_ms, 0, 3) if repeat else 1
        )
        return sample_blocks(timer, calls, settings, random.Random(self.random.random())), timer

    def estimate(self, speedup, **options):
        samples, timer = self.sample(speedup, **options)
        return estimate(*(in_blocks(samples.ms(side)) for side in SIDES), timer.tick_ms)

    def trial(self, control_ms, candidate_ms, **options):
        def arm(ms):
            def double(x):
                self.work(ms())
                return x * 2

            return Candidate(double)

        blank = Trial(id="scripted/b", group="scripted", variant="b", status="skipped")
        sides = arm(control_ms), arm(candidate_ms)
        inputs = GuardedInputs([np.arange(4.0)])
        return run_trial(
            blank, Setup(Case(control=sides[0]), inputs, Settings(**options), self.clock), *sides
        )


NOISES = {
    "drift": {"slowness": lambda m: 1 + m.ns / (300 * MS)},
    "step": {"slowness": lambda m: 1.4 if m.ns > (30 + 120 * m.phase) * MS else 1},
    "periodic in time": {"slowness": lambda m: 1 + 0.1 * math.sin(math.tau * (m.ns / (4.3 * MS) + m.phase))},
    "periodic with the blocks": {"slowness": lambda m: 1.05 if (m.calls + int(4 * m.phase)) % 4 < 2 else 1},
    "heavy tails": {"slowness": lambda m: m.random.paretovariate(1.5) if m.random.random() < 0.2 else 1},
    "coarse clock": {"tick_ns": 0.1 * MS},
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("speedup", [1.0, 1.05])
@pytest.mark.sweep
def test_false_alarms_and_coverage(noise, speedup):
    found = [Machine(seed=seed, **NOISES[noise]).estimate(speedup, budget=1.0) for seed in range(RUNS)]
    verdicts = [judge(each, 1) for each in found]
    assert sum(each.interval[0] <= speedup <= each.interval[1] for each in found) >= 0.93 * RUNS
    if speedup == 1:
        assert verdicts.count("faster") + verdicts.count("slower") <= 0.05 * RUNS
    else:
        assert verdicts.count("faster") >= 0.95 * RUNS
        assert "slower" not in verdicts


def test_a_clock_that_rounds_both_arms_alike_is_not_certain():
    found = Machine(jitter=0, tick_ns=0.5 * MS).estimate(1.05, repeat=False, blocks=40)
    assert found.interval[0] < 1.05 < found.interval[1]
    assert judge(found, 1) == "inconclusive"


def test_a_quiet_machine_stops_at_the_first_look_and_a_noisy_one_goes_on():
    assert Machine(jitter=0.001).estimate(1.0).count == 32
    assert Machine(jitter=0.05).estimate(1.0).count > 100
    assert Machine(jitter=0.05).estimate(2.0).count == 32


def test_the_budget_is_kept():
    samples, _ = Machine(jitter=0.3).sample(budget=0.5)
    assert 0.48 < samples.seconds <= 0.51


def test_calls_longer_than_the_budget_get_one_block_which_can_decide():
    found = Machine().estimate(20.0, budget=0.001)
    assert (found.count, judge(found, 1)) == (1, "faster")


def test_stalls_do_not_stretch_the_budget():
    """By its usual call, a sample of this candidate would need a hundred repeats."""
    calls = itertools.count()
    trial = Machine().trial(lambda: 0.001, lambda: 0.001 if next(calls) % 5 else 100)
    assert trial.sampling_seconds < 3.2 and trial.blocks >= 8 and trial.verdict == "slower"


def test_a_fixed_count_ignores_the_budget_and_the_width():
    assert Machine(jitter=0).estimate(1.0, blocks=70, budget=0.001).count == 70


def test_the_reference_schedule():
    samples, _ = Machine().sample(order="abba", blocks=3)
    assert samples.order == ["control", "candidate", "candidate", "control"] * 3


def test_warm_up_outlasts_a_slow_start():
    machine = Machine(lambda m: 1 + 2 * math.exp(-m.calls / 40), jitter=0)
    assert warm_up(Timer(machine.clock), list(machine.arms().values()), Settings())[0].ms < 1.03


def test_a_small_budget_does_not_cut_a_mac_s_warm_up():
    machine = Machine()
    warm_up(Timer(machine.clock), list(machine.arms().values()), Settings(budget=0.3), SHORTEST_ON_METAL_S)
    assert 250 * MS <= machine.ns < 260 * MS


@pytest.mark.parametrize("calls", [0, 7])
def test_a_given_warm_up_is_exact(calls):
    machine = Machine()
    warm_up(Timer(machine.clock), list(machine.arms().values()), Settings(warmup=calls))
    assert machine.calls == 2 * calls


def test_the_collector_is_off_inside_the_blocks_alone():
    seen = set()
    Machine(lambda m: seen.add(gc.isenabled()) or 1).sample(warmup=0, blocks=2, repeat=False)
    assert seen == {False}
    assert gc.isenabled()


def test_a_trial_reports_the_scripted_times():
    trial = Machine(jitter=0.002).trial(lambda: 2.0, lambda: 1.6)
    assert (trial.status, trial.verdict, trial.warnings) == ("ok", "faster", [])
    assert trial.control.median_ms == pytest.approx(2.0, rel=0.002)
    assert trial.reduction_pct == pytest.approx(20, abs=0.2)
    assert trial.speedup_ci[0] < 1.25 < trial.speedup_ci[1]
    assert len(trial.order) == 2 * len(trial.candidate.samples_ms) == 4 * 32


def test_short_calls_are_repeated_and_reported_singly():
    trial = Machine(jitter=0.002).trial(lambda: 0.002, lambda: 0.002)
    assert (trial.verdict, trial.repeats > 40) == ("same", True)
    assert trial.candidate.median_ms == pytest.approx(0.002, rel=0.002)


def test_an_inconclusive_trial_says_how_long_a_decision_takes():
    trial = Machine(jitter=0.2).trial(lambda: 1.0, lambda: 1.0, budget=0.2)
    assert trial.verdict == "inconclusive"
    assert trial.seconds_to_decide > trial.sampling_seconds


def test_the_seed_fixes_the_order():
    orders = [Machine().trial(lambda: 1.0, lambda: 1.0, blocks=20, seed=seed).order for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
