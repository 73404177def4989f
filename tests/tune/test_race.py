"""The race under a scripted clock, through the worker's own code."""

import math
import random

import numpy as np
import pytest

from qsabench import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.wall import WallClock
from qsabench.result.settings import Settings
from qsabench.stats.race import Race
from qsabench.trial.race import CheckedRace
from qsabench.trial.setup import Setup

NOISE = 0.05
SPACES = {
    "steps of 1.1%": lambda coin: [1.011**step for step in range(40)],
    "steps of 0.5%": lambda coin: [1 + 0.005 * step for step in range(60)],
    "spread over 2x": lambda coin: [2 ** coin.random() for _ in range(48)],
}


def raced(times, coin, drift=lambda sample: 1.0, noise=NOISE, tick=0.0):
    race = Race(len(times), 1.0, tick, coin)
    while not race.finished:
        order = race.next_order()
        scales = [drift(race.samples + at) * math.exp(coin.gauss(0, noise)) for at in range(len(order))]
        race.record(order, [times[runner] * scale for runner, scale in zip(order, scales, strict=True)])
    return race


@pytest.mark.parametrize("space", SPACES)
def test_any_tie_is_within_one_percent_for_a_fifth_of_the_samples(space):
    good = samples = equally_well = 0
    runs = 200
    for seed in range(runs):
        coin = random.Random(seed)
        times = SPACES[space](coin)
        coin.shuffle(times)
        race = raced(times, coin)
        # Any tie may become the pick, so the worst of them is judged.
        good += max(times[tie] for tie in race.ties()) <= 1.01 * min(times)
        samples += race.samples
        equally_well += 2 * race.rounds * len(times)
    assert good >= 0.95 * runs
    assert samples <= equally_well / 5


def test_a_round_is_a_shuffle_and_its_mirror():
    race = Race(6, 1.0, 0.0, random.Random(0))
    first, second = race.next_order(), race.next_order()
    assert sorted(first[:6]) == list(range(6))
    assert first == first[::-1] != second


def test_drift_favours_nobody():
    for seed in range(10):
        race = raced([1.03, 1.0, 1.06, 1.5], random.Random(seed), lambda at: 1 + 0.002 * at, noise=0.01)
        assert race.ties() == [1]


def test_equal_runners_tie_and_a_clear_loser_leaves_at_once():
    race = raced([1.0, 1.0, 3.0, 1.0], random.Random(0), noise=0.005)
    assert sorted(race.ties()) == [0, 1, 3]
    assert race.samples == 2 * (3 * race.rounds + 2)


def test_a_gap_within_the_clocks_tick_is_no_loss():
    race = raced([1.0, 1.02], random.Random(0), noise=0, tick=0.1)
    assert race.ties() == [0, 1]


class Script:
    """Time passes only when a config runs."""

    def __init__(self, seed):
        self.ns, self.coin, self.calls = 0.0, random.Random(seed), []

    def candidate(self, number, ms):
        def run(x):
            self.calls.append(number)
            self.ns += 1e6 * ms * math.exp(self.coin.gauss(0, NOISE))
            return x + 1

        return Candidate(run)


def standings_of(times, seconds, seed):
    script, inputs = Script(seed), GuardedInputs([np.ones(4)])
    control, clock = script.candidate(None, 2.0), WallClock(lambda: script.ns, tick_ns=1)
    race = CheckedRace(Setup(Case(control=control), inputs, Settings(), clock), control)
    for number, ms in enumerate(times):
        race.admit(number, script.candidate(number, ms))
    coin = random.Random(seed)
    while not (standings := race.run(seconds, coin, pause_after=0.5)):
        pass
    return standings, script


def test_the_whole_race_finds_the_best_with_every_call_counted():
    good = calls = equally_well = 0
    for seed in range(40):
        times = [1.02**step for step in range(48)]
        random.Random(seed).shuffle(times)
        standings, script = standings_of(times, 60, seed)
        good += all(times[tie] <= 1.01 for tie in standings.ties)
        calls += len(script.calls)
        equally_well += len(times) * script.calls.count(standings.ties[0])
    assert good >= 38
    assert calls <= equally_well / 5


def test_a_race_that_cannot_be_settled_ends_with_its_budget():
    standings, _ = standings_of([1.0, 1.001, 1.002], 0.1, 0)
    assert 0.093 < standings.seconds < 0.103
    assert standings.samples == 6 * standings.rounds
