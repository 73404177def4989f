"""A plain gap ends the sampling early, under a scripted clock."""

import itertools
import random

import numpy as np
import pytest

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.result.derive import judged
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.stats.estimate import estimate
from qsabench.stats.stopping import is_plain_enough
from qsabench.trial.pipeline import run_trial
from qsabench.trial.sampling import sample_blocks
from qsabench.trial.setup import Setup
from qsabench.trial.warm_up import warm_up
from tests.trial.test_sampling import Machine


def sides(control_ms, candidate_ms):
    machine, calls = Machine(jitter=0.005), itertools.count(1)
    works = {
        "control": Workload(lambda: machine.work(control_ms), (), []),
        "candidate": Workload(lambda: machine.work(candidate_ms(next(calls))), (), []),
    }
    return Timer(machine.clock), works, calls


def sampled(control_ms, candidate_ms, **options):
    timer, works, calls = sides(control_ms, candidate_ms)
    taken = sample_blocks(timer, works, Settings(**options), random.Random(0))
    assert taken.order.count("control") == taken.order.count("candidate") == len(taken.ms("candidate"))
    return taken, judged(taken.ms("control"), taken.ms("candidate"), 0, None, 1), next(calls) - 1


def test_the_slow_side_is_spared_and_the_quick_one_is_not():
    taken, found, calls = sampled(100, lambda call: 10)
    assert (len(taken.ms("control")), calls, found.verdict, found.warnings) == (8, 26, "faster", [])
    assert found.estimate.interval[0] < 10 < found.estimate.interval[1] and taken.seconds < 1.1


def test_an_interval_that_ends_the_sampling_keeps_its_confidence():
    dice, missed, ended = np.random.default_rng(0), 0, 0
    for _ in range(2000):
        control, candidate = dice.lognormal(0, 0.1, (2, 4, 2)) * [[[10]], [[1]]]
        if is_plain_enough(control, candidate, 0):
            low, high = estimate(control, candidate).interval
            ended, missed = ended + 1, missed + (not low < 10 < high)
    assert ended > 200 and missed < 0.05 * ended


@pytest.mark.parametrize("stalling_call", [3, 9, 26])
def test_a_stall_counts_wherever_it_falls(stalling_call):
    taken, found, _ = sampled(100, lambda call: 5000 if call == stalling_call else 10)
    assert found.verdict == "inconclusive" and max(taken.ms("candidate")) > 4000


@pytest.mark.parametrize(
    ("control_ms", "candidate_ms", "options", "blocks"),
    [(100, 50, {}, 9), (100, 10, {"blocks": 20}, 20), (0.5, 0.05, {}, 32), (10, 100, {}, 4)],
)
def test_only_a_plain_gap_that_costs_time_ends_early(control_ms, candidate_ms, options, blocks):
    taken, _, _ = sampled(control_ms, lambda call: candidate_ms, **options)
    assert blocks <= len(taken.order) // 4 <= blocks + (candidate_ms == 50)


@pytest.mark.parametrize(("candidate_ms", "rounds"), [(10, 3), (60, 7)])
def test_it_also_shortens_the_warm_up(candidate_ms, rounds):
    timer, works, calls = sides(100, lambda call: candidate_ms)
    warm_up(timer, list(works.values()), Settings())
    assert next(calls) - 1 == rounds


def test_a_whole_trial_of_a_tenfold_win_makes_few_slow_calls():
    machine = Machine(jitter=0.005)

    def side(ms):
        return Candidate(lambda x: machine.work(ms) or 2 * x)

    inputs = GuardedInputs([np.random.default_rng(0).random((8, 8))])
    setup = Setup(Case(control=np.abs), inputs, Settings(), machine.clock)
    trial = run_trial(Trial(id="a/b", group="a", variant="b", status="skipped"), setup, side(100), side(10))
    assert (trial.verdict, trial.warnings) == ("faster", []) and machine.clock.seconds() < 2.6
