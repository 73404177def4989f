"""The gate's statistics and rules, on workers whose times are scripted."""

import inspect
import math
import random
from itertools import count
from pathlib import Path

import pytest

from qsabench.base.errors import InputError
from qsabench.checks.failure import fail
from qsabench.checks.numerics import Numerics
from qsabench.clocks.wall import Reading, WallClock
from qsabench.jobs.gate.gate import GateRules, run_gate
from qsabench.jobs.gate.outputs import compare_outputs, save_outputs
from qsabench.jobs.gate.requests import (
    check_and_warm,
    needs_several_cores,
    save_witnesses,
    take_sample,
    use_timer,
)
from qsabench.jobs.gate.series import Series
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.jobs.progress import Progress
from qsabench.machine.one_core import shared_core
from qsabench.result.schema import Environment
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Arm, Trial
from qsabench.trial.plan import SamplePlan
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch
from qsabench.worker.requests import Opened
from tests.jobs.scripted import codes

EQUAL = Numerics(None, max_abs=0.0, relative_rmse=0.0, equal_fraction=1.0)


class Scripted(WorkerClient):
    """`time(side, process)` gives each sample. Each process has a bias of its own, as real ones do."""

    def __init__(
        self, time=lambda side, process: 1.0, bias=0.0, seed=0, variants=("fused",), dies_in=None, blocks=8
    ):
        super().__init__(
            Job(target="b.py", suite="b.py", settings=Settings(threshold=3.0, blocks=blocks)), Launch()
        )
        self.time, self.bias, self.variants, self.dies_in = time, bias, variants, dies_in
        self.random, self.processes, self.inputs = random.Random(seed), 0, "the same"
        self.deaths, self.threaded, self.asked = math.inf, False, []
        self.outputs = lambda process: "usual"

    def spawn(self):
        self.processes += 1
        self.factor = self.random.lognormvariate(0, self.bias)

    def start(self):
        empty = {name: [] for name in ("cases", "known_keys", "unused_keys", "warnings")}
        self._opened = Opened(environment=Environment(), gpu=None, **empty)
        return self._opened

    def all_trials(self):
        return [
            Planned(0, Trial(id=f"op/{v}", group="op", variant=v, status="skipped")) for v in self.variants
        ]

    def settle_control(self, case):
        pass

    def ask(self, request, *args, **kwargs):
        given = inspect.signature(request).bind(None, *args, **kwargs).arguments
        self.asked.append((request, given))
        if request is self.dies_in and (deaths := self.deaths):
            self.deaths = deaths - 1
            raise fail("error", "The worker aborted.")
        if request is check_and_warm:
            self.trial = given["blank"].id
            arm = Arm(output_hash=self.outputs(self.processes))
            checked = {"status": "ok", "input_hash": self.inputs, "control": arm}
            return given["blank"].model_copy(update=checked), [SamplePlan("wall")]
        if request is take_sample:
            ms = self.time(given["side"], self.processes) * self.factor * self.random.lognormvariate(0, 0.002)
            return Reading(ms, ms)
        return {
            compare_outputs: dict.fromkeys(SIDES, EQUAL),
            use_timer: 1e-6,
            save_outputs: None,
            save_witnesses: [],
            needs_several_cores: self.threaded,
        }[request]


@pytest.fixture
def gate(tmp_path):
    def run(base, head, **rules):
        return run_gate(WorkerPair(base, head), GateRules(**rules), Path(tmp_path), Progress())

    return run


def only(side, factor):
    return lambda arm, process: factor if arm == side else 1.0


@pytest.mark.parametrize("bias", [0.005, 0.03, 0.1])
def test_unchanged_code_passes_however_much_processes_differ(gate, bias):
    gates = [gate(Scripted(bias=bias, seed=n), Scripted(bias=bias, seed=1000 + n)) for n in range(60)]
    assert sum(not each.passed for each in gates) <= 1


def test_eight_percent_is_caught(gate):
    slow = only("candidate", 1.08)
    gates = [gate(Scripted(bias=0.015, seed=n), Scripted(slow, bias=0.015, seed=1000 + n)) for n in range(40)]
    assert sum(each.rows[0].verdict == "slower" and not each.passed for each in gates) >= 38


def test_unchanged_code_passes_under_steady_drift(gate):
    calls = count()

    def drifting(side, process):
        return 1.002 ** next(calls)

    (row,) = gate(Scripted(drifting), Scripted(drifting, seed=1)).rows
    assert row.verdict == "same" and abs(row.change_pct) < 0.5


@pytest.mark.parametrize("side", SIDES)
def test_either_arm_can_fail_the_gate(gate, side):
    (row,) = gate(Scripted(), Scripted(only(side, 1.2), seed=1)).rows
    assert (row.verdict, row.fails, row.arm) == ("slower", True, side)
    assert row.change_ci[0] < row.change_pct == pytest.approx(20, abs=0.5)


def test_a_slowdown_under_the_threshold_passes(gate):
    found = gate(Scripted(), Scripted(only("candidate", 1.02), seed=1))
    assert found.passed and found.rows[0].verdict == "same"


def test_a_slowdown_of_the_first_processes_alone_passes(gate):
    assert gate(Scripted(), Scripted(lambda side, process: 1.5 if process <= 3 else 1.0, seed=1)).passed


@pytest.mark.parametrize("side", SIDES)
def test_a_head_that_is_far_slower_in_some_processes_fails(gate, side):
    head = Scripted(lambda arm, process: 10.0 if arm == side and process % 5 == 2 else 1.0, seed=1)
    (row,) = gate(Scripted(), head).rows
    assert (row.verdict, row.fails, row.arm) == ("inconclusive", True, side) and "far past" in row.reason


def test_the_device_clock_does_not_excuse_a_host_that_is_far_slower_in_some_processes():
    series = Series(3.0, strict=False, most_pairs=16)
    for pair in range(16):
        for clock, ms in (("device", 1.0), ("queued", 10.0 if pair % 8 == 2 else 1.0)):
            series.add(clock, 2, pair, {"base": [1.0] * 16, "head": [ms] * 16}, 1e-6)
    assert (series.change().clock, round(series.change().change_pct)) == ("queued", 33)


def test_outputs_are_compared_again_where_a_later_process_gives_other_bits(gate):
    base, head = Scripted(), Scripted()
    head.outputs = lambda process: "other" if process == 3 else "usual"
    gate(base, head)
    assert sum(request is compare_outputs for request, _ in base.asked) == 2


def test_a_gain_shows_beside_an_inconclusive_control(gate):
    def time(side, process):
        return 0.5 if side == "candidate" else 1 + 0.1 * (-1) ** process

    (row,) = gate(Scripted(), Scripted(time, seed=1)).rows
    assert row.arms["control"].verdict == "inconclusive"
    assert (row.verdict, row.arm, row.fails) == ("faster", "candidate", False)
    assert not gate(Scripted(), Scripted(time, seed=1), strict=True).passed


@pytest.mark.parametrize("strict", [False, True])
def test_strict_fails_on_inconclusive_after_all_its_pairs(gate, strict):
    head = Scripted(lambda side, process: 1 + 0.2 * (-1) ** process)
    found = gate(Scripted(), head, strict=strict)
    assert (found.rows[0].verdict, found.passed) == ("inconclusive", not strict)
    assert (head.processes == 16) == strict


@pytest.mark.parametrize("every", [2, 5, 12])
def test_a_head_that_stalls_fails(gate, every):
    calls = count(1)
    head = Scripted(
        lambda side, _: 1.0 if side == "control" else 0.8 if next(calls) % every else 0.8 + 4 * every
    )
    (row,) = gate(Scripted(bias=0.02), head).rows
    assert (row.verdict, row.fails, codes(row)) == ("slower", True, ["stalls"])
    assert row.change_pct == pytest.approx(380, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_rare_stalls_are_sampled_until_they_are_proven(gate, monkeypatch, seed):
    now, calls = [0.0], count(1)
    monkeypatch.setattr("qsabench.jobs.gate.trial.WallClock", lambda: WallClock(lambda: now[0], tick_ns=1))

    def taking(ms):
        now[0] += (4 + ms) * 1e6
        return ms

    base = Scripted(lambda *_: taking(1), 0.02, seed, variants=["self"], blocks=None)
    head = Scripted(
        lambda *_: taking(1 if next(calls) % 50 else 101), 0.02, -seed, variants=["self"], blocks=None
    )
    (row,) = gate(base, head).rows
    assert (row.verdict, row.change_pct) == ("slower", pytest.approx(200, rel=0.2))


def test_interruptions_of_both_sides_do_not_fail_a_gate(gate):
    dice = random.Random(0)

    def interrupted(side, process):
        return 1 + 8 * dice.random() * (dice.random() < 0.3)

    assert all(
        gate(Scripted(interrupted, 0.01, n), Scripted(interrupted, 0.01, -n)).passed for n in range(1, 30)
    )


def test_sixty_unchanged_trials_pass(gate):
    variants = [f"v{number}" for number in range(60)]

    def side(seed):
        dice, speeds = random.Random(seed), {}
        client = Scripted(variants=variants)
        # Every trial has a bias of its own in every process.
        client.time = lambda *key: speeds.setdefault((key, client.trial), dice.lognormvariate(0, 0.05))
        return client

    assert all(gate(side(seed), side(-seed)).passed for seed in (1, 2))


def test_the_untimed_calls_before_a_sample_keep_no_rhythm(gate):
    head = Scripted()
    gate(Scripted(), head)
    assert {given["lead_in"] for request, given in head.asked if request is take_sample} == {1, 2}


@pytest.mark.parametrize("threaded", [False, True])
def test_the_sides_share_a_core_unless_one_has_threads(gate, threaded):
    base, head = Scripted(), Scripted()
    base.threaded = threaded
    gate(base, head)
    cores = {given["core"] for request, given in base.asked + head.asked if request is use_timer}
    assert cores == {None if threaded else shared_core()}


@pytest.mark.parametrize("dies_in", [check_and_warm, compare_outputs, use_timer, take_sample])
def test_a_base_that_dies_once_is_tried_again(gate, dies_in):
    base = Scripted(dies_in=dies_in)
    base.deaths = 1
    (row,) = gate(base, Scripted(only("candidate", 10))).rows
    assert (row.verdict, row.fails) == ("slower", True)


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("dies_in", [check_and_warm, take_sample])
def test_a_base_that_always_dies_passes_only_by_the_flag(gate, dies_in, allowed):
    found = gate(Scripted(dies_in=dies_in), Scripted(), allow_base_failure=allowed)
    assert (found.rows[0].verdict, found.passed, codes(found)) == ("unchecked", allowed, ["nothing_timed"])
    assert "aborted" in found.rows[0].reason


@pytest.mark.parametrize("allowed", [False, True])
def test_a_missing_trial_fails_unless_allowed(gate, allowed):
    found = gate(Scripted(variants=("a", "old")), Scripted(variants=("a", "new")), allow_missing=allowed)
    assert [row.verdict for row in found.rows] == ["same", "missing", "new"]
    assert found.passed == allowed


def test_a_filter_that_matches_nothing_is_refused_also_beside_a_skipped_case(gate):
    base, head = (Scripted(variants=("fused", "*")) for _ in range(2))
    for side in (base, head):
        side.job = side.job.model_copy(update={"filters": ["op/fused", "typo/*"]})
    with pytest.raises(InputError, match="'typo/\\*' matches no trial"):
        gate(base, head)


def test_a_gate_that_times_nothing_says_so(gate):
    head = Scripted(dies_in=take_sample)
    head.inputs = "others"
    assert not gate(Scripted(), head).passed
    assert not gate(Scripted(), head, allow_changed=True, strict=True).passed
    found = gate(Scripted(), head, allow_changed=True)
    assert found.passed and [each.code for each in found.warnings] == ["nothing_timed"]


@pytest.mark.parametrize(
    ("base", "head"), [(None, take_sample), (None, save_outputs), (compare_outputs, None)]
)
def test_a_crash_never_lets_an_unchecked_head_pass(gate, base, head):
    (row,) = gate(Scripted(dies_in=base), Scripted(dies_in=head)).rows
    assert (row.verdict, row.fails) == ("failed", True) and "aborted" in row.reason
