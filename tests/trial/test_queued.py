"""The queued clock, and its place beside the device clock, on a scripted GPU."""

import random
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qsabench import Candidate, Result, measure
from qsabench.arrays import adapter
from qsabench.arrays.mlx import InOrder
from qsabench.arrays.mlx_streams import OwnStreams
from qsabench.clocks.calls import Workload
from qsabench.clocks.cupti import Span
from qsabench.jobs.gate.gate import GateRules, run_gate
from qsabench.jobs.gate.requests import needs_several_cores
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.jobs.progress import Progress
from qsabench.models.graph import operations
from qsabench.report import markdown, terminal
from qsabench.report.of_result import report_of_result
from qsabench.trial.race import CheckedRace
from qsabench.worker.session import Session
from tests.gate.test_decisions import Scripted
from tests.jobs.scripted import codes
from tests.trial.scripted_gpu import Card, Polled


@pytest.fixture
def mac(monkeypatch):
    return Card(monkeypatch, wait=200.0, ordering=0.5)


@pytest.fixture
def nvidia(monkeypatch):
    return Card(monkeypatch, wait=20.0, tracing=400.0)


def shown(trial):
    return terminal.render(report_of_result(Result(trials=[trial]))).plain


def test_a_short_kernel_is_not_hidden_by_a_long_wait(mac):
    trial = mac.trial(mac.function(60), mac.function(20))
    assert (trial.clock, trial.verdict, trial.device_speedup) == ("queued", "faster", None)
    assert trial.speedup == trial.queued_speedup == pytest.approx(3, rel=0.1)
    assert mac.trial(mac.function(60), mac.function(20), clock="wall").wall_speedup == pytest.approx(
        1.18, abs=0.01
    )


@pytest.mark.parametrize(("kernel", "host", "ms"), [(100, 30, 0.1), (30, 100, 0.1), (1000, 900, 1.0)])
def test_queued_time_is_the_larger_of_host_and_device_work(nvidia, kernel, host, ms):
    side = nvidia.function(kernel, host=host)
    assert nvidia.trial(side, side, clock="queued").control.median_ms == pytest.approx(ms, rel=0.12)


@pytest.mark.parametrize("control", [300, 560])
def test_a_sample_buries_a_wait_that_is_far_longer_than_the_floor(monkeypatch, control):
    card = Card(monkeypatch, wait=20.0, waking=400.0)
    trial = card.trial(card.function(control), card.function(200))
    assert trial.candidate.median_ms == pytest.approx(0.2, rel=0.06)
    assert trial.speedup == pytest.approx(control / 200, rel=0.04)


def test_a_quick_side_buries_its_wait_also_beside_a_far_slower_one(mac):
    trial = mac.trial(mac.function(10_000), mac.function(20))
    assert trial.speedup == pytest.approx(500, rel=0.12)
    assert trial.control.repeats == trial.repeats < 3 and trial.candidate.repeats > 80


def test_sides_that_are_far_apart_get_samples_of_one_length(mac):
    trial = mac.trial(mac.function(18_000), mac.function(6_000))
    assert (trial.control.repeats, trial.candidate.repeats) == (1, 3)
    assert trial.speedup == pytest.approx(3, rel=0.002)


def test_a_side_is_not_held_to_the_wait_of_another_library(mac):
    bound_by_host = mac.function(5, host=180)
    trial = mac.trial(lambda x: bound_by_host(x).view(Polled), mac.function(60))
    assert (trial.waits, trial.speedup) == (False, pytest.approx(3, rel=0.1))


@pytest.mark.parametrize(("kernel", "host", "waits"), [(7000, 3000, False), (150, 20, True)])
def test_a_copy_in_the_queue_is_paid_where_waiting_would_cost_more(mac, monkeypatch, kernel, host, waits):
    monkeypatch.setattr("qsabench.trial.queueing._allocates_more_in_a_queue", lambda *_: True)
    step = mac.function(kernel, host=host)
    trial = mac.trial(step, step, {"state": dict, "steps": 16})
    assert trial.waits == waits
    assert waits or trial.control.median_ms == pytest.approx(7, rel=0.05)


def test_a_slow_side_is_not_queued_to_plan_for_a_quick_one(mac):
    slow, calls = mac.function(200_000), []
    trial = mac.trial(
        lambda *inputs: (calls.append(1), slow(*inputs))[1], mac.function(20), blocks=1, warmup=1
    )
    assert trial.control.repeats == 1 and len(calls) < 12


def test_like_sides_get_samples_of_one_length_though_noise_set_them_apart(mac, monkeypatch):
    seen = iter([6.0, 1.0])
    monkeypatch.setattr("qsabench.trial.plan.queued_ms", lambda *_: next(seen))
    trial = mac.trial(mac.function(1000), mac.function(1000))
    assert trial.control.repeats == trial.candidate.repeats


def test_the_device_clock_decides_where_the_queue_agrees(nvidia):
    trial = nvidia.trial(nvidia.function(600), nvidia.function(200))
    assert (trial.clock, trial.speedup, trial.warnings) == ("device", pytest.approx(3), [])
    assert trial.queued_speedup == pytest.approx(3, rel=0.03) and "host" not in shown(trial)
    # Neither host time has the tracer's 400 µs in it.
    assert (trial.by_clock["queued"].candidate_ms, trial.candidate.wall_median_ms) == pytest.approx(
        (0.2, 0.22), rel=0.03
    )


@pytest.mark.parametrize(
    ("control", "candidate", "verdict", "speedup", "on_device", "bound"),
    [
        (((60,), 10), ((60,), 2000), "slower", 0.03, 1, "candidate"),
        (((2,) * 20, 8), ((39,), 4), "faster", 4, 1.026, "control"),
        (((20,), 100), ((18,), 110), "slower", 0.91, 1.11, "both"),
    ],
    ids=["a wait on the host", "a replayed graph", "a quicker kernel that is dearer to launch"],
)
def test_the_queue_decides_where_the_host_matters(
    nvidia, control, candidate, verdict, speedup, on_device, bound
):
    trial = nvidia.trial(
        *(nvidia.function(*kernels, host=host) for kernels, host in (control, candidate)), threshold=3
    )
    assert (trial.clock, trial.verdict, codes(trial)) == ("queued", verdict, ["clocks_disagree"])
    assert (trial.speedup, trial.device_speedup) == pytest.approx((speedup, on_device), rel=0.1)
    row = next(line for line in shown(trial).splitlines() if line.startswith("c "))
    assert f"{trial.device_speedup:.2f}x device" in row and bound in row
    assert " equal\n" in shown(trial.model_copy(update={"variant": "a_longer_name"}))


def test_a_side_with_no_gpu_work_is_timed_by_the_queue_or_refused(nvidia):
    assert nvidia.trial(nvidia.function(50), nvidia.function()).by_clock.keys() == {"wall", "queued"}
    assert "no work on the GPU" in nvidia.trial(nvidia.function(50), nvidia.function(), clock="device").error


@pytest.mark.parametrize("fault", [([Span(0, 0)], 0), ([], 1)], ids=["no timestamps", "dropped"])
def test_a_sample_with_lost_records_is_taken_again(nvidia, monkeypatch, fault):
    collect, dice = nvidia.collect, random.Random(0)
    monkeypatch.setattr(
        nvidia, "collect", lambda: (found, fault)[dice.random() < 0.1] if (found := collect()) else 0
    )
    trial = nvidia.trial(nvidia.function(600), nvidia.function(200), clock="device")
    assert (trial.candidate.min_ms, trial.candidate.max_ms) == pytest.approx((0.2, 0.2))
    monkeypatch.setattr(nvidia, "collect", lambda: fault)
    assert (
        "keeps losing records" in nvidia.trial(nvidia.function(6), nvidia.function(2), clock="device").error
    )


def test_kernels_are_listed_for_one_call(nvidia):
    trial = nvidia.trial(nvidia.function(10, 50, 10), nvidia.function(30), kernels=True)
    listed = [(each.name, each.count, each.ms) for each in trial.control.kernels]
    assert listed == [("kernel 1", 1, pytest.approx(0.05)), ("kernel 0", 2, pytest.approx(0.02))]
    assert "kernel 0      2  20.0 µs    29%" in shown(trial)
    assert "Kernels in one call of b/c" in markdown.render(report_of_result(Result(trials=[trial])))
    named = [each.model_copy(update={"name": "long" * 30}) for each in trial.control.kernels]
    control = trial.control.model_copy(update={"kernels": named})
    assert "...      2  20.0 µs    29%" in shown(trial.model_copy(update={"control": control}))


def test_a_cold_queue_gives_each_call_other_memory(mac):
    seen, function = [], mac.function(20)
    trial = mac.trial(function, lambda x: seen.append(x.ctypes.data) or function(x), cache="cold")
    assert trial.clock == "queued" and 50 < trial.repeats == len(set(seen[: -len(trial.inputs_checked) - 2]))


def test_a_cold_side_with_weights_of_its_own_is_not_queued(mac):
    packed, function = np.ones(1000), mac.function(20)
    assert mac.trial(function, lambda x: function(x) * packed[0], cache="cold").repeats == 1


@pytest.mark.parametrize("copy", [40, 2000])
def test_a_side_that_copies_while_work_is_in_flight_is_waited_for(nvidia, copy):
    def in_place(x):
        nvidia.launch(copy if nvidia.busy_until > nvidia.host else 10)
        return x * 2

    for repeats in (None, 1, 4, 50):
        trial = nvidia.trial(nvidia.function(300), in_place, repeats=repeats)
        assert trial.verdict == "faster" and trial.queued_speedup == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize(("host", "winner", "clock"), [(20, 1, "device"), (2000, 0, "queued")])
def test_a_race_goes_by_the_device_unless_the_host_holds_a_runner_back(nvidia, host, winner, clock):
    first, second = nvidia.function(3, host=20), nvidia.function(2, host=host)
    race = CheckedRace(nvidia.setup(first, warmup=2), Candidate(first))
    race.admit(0, Candidate(first))
    race.admit(1, Candidate(second))
    standings = race.run(1.0, random.Random(0))
    assert (standings.ties, standings.plan.clock) == ([winner], clock)


class InProcess(Scripted):
    """Serves a gate's requests here, for one trial of `function` against itself."""

    def __init__(self, card, function, case=None):
        super().__init__(variants=("self",))
        self.session, side = Session(), Candidate(function)
        self.session.job = self.job
        self.session.sides = lambda *_: (card.setup(function, case, warmup=1), side, side)

    def ask(self, request, *args, **kwargs):
        # Two sides that pinned this one process in turn would leave it, and all later tests, on one core.
        return True if request is needs_several_cores else request(self.session, *args, **kwargs)


def gated(base, head, folder):
    with ExitStack() as stack:
        for client in (base, head):
            stack.enter_context(client.session.resources)
        return run_gate(WorkerPair(base, head), GateRules(), folder, Progress()).rows[0]


@pytest.mark.parametrize(("kernel", "verdict"), [(20, "same"), (22, "slower")])
def test_a_gate_sees_a_tenth_of_a_short_kernel_behind_a_long_wait(mac, tmp_path, kernel, verdict):
    row = gated(InProcess(mac, mac.function(20)), InProcess(mac, mac.function(kernel)), tmp_path)
    assert (row.verdict, row.head.clock, row.fails) == (verdict, "queued", verdict == "slower")


@pytest.mark.parametrize(("kernel", "host", "clock"), [(600, 2000, "queued"), (660, 2, "device")])
def test_a_gate_on_nvidia_fails_on_either_cost(monkeypatch, tmp_path, kernel, host, clock):
    card = Card(monkeypatch, wait=20.0, tracing=0.0)
    row = gated(
        InProcess(card, card.function(600)), InProcess(card, card.function(kernel, host=host)), tmp_path
    )
    assert (row.verdict, row.head.clock) == ("slower", clock)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (2, "failed")])
def test_a_gate_takes_one_more_step_where_the_head_has_another_kind_of_state(mac, tmp_path, factor, verdict):
    def step(factor, x, state):
        before, state.total = state.total, state.total + factor * x
        return mac.function(50)(x) + before

    def side(factor, **more):
        return InProcess(
            mac, partial(step, factor), {"state": lambda: SimpleNamespace(total=np.zeros(8), **more)}
        )

    row = gated(side(1), side(factor, spare=np.ones(2)), tmp_path)
    assert row.verdict == verdict
    assert codes(row) == ["state_unchecked"] if factor == 1 else "state.total" in row.reason


@pytest.mark.parametrize(("stored", "words"), [({"other": 2}, "step 2 output"), ({}, "left as it began")])
def test_a_gate_fails_a_head_that_stores_something_else_or_nothing(mac, tmp_path, stored, words):
    def step(stored, x, state):
        before = sum(state.values())
        state.update({name: factor * x for name, factor in stored.items()})
        return mac.function(50)(x) + before

    row = gated(
        *(InProcess(mac, partial(step, each), {"state": dict}) for each in ({"k": 1}, stored)), tmp_path
    )
    assert row.verdict == "failed" and words in row.reason


@pytest.mark.parametrize(("kernel", "warned"), [(20, True), (400, False)])
def test_a_dear_ordering_is_reported_where_it_is_a_large_share(mac, kernel, warned):
    mac.ordering = 8.0
    trial = mac.trial(mac.function(2.5 * kernel), mac.function(kernel))
    costs = [each.microseconds for each in trial.warnings if each.code == "ordering_cost"]
    assert costs == ([pytest.approx(8, abs=1.1)] if warned else [])
    assert (trial.speedup == pytest.approx(2.5, rel=0.05)) != warned


def test_each_call_for_metal_goes_out_with_a_reader_of_the_last(monkeypatch):
    submitted, submit = [], InOrder()
    monkeypatch.setattr(mx, "async_eval", lambda reader, arrays: submitted.append(reader))
    for outputs in (mx.array([[0.0, 1.0]]), [mx.array(np.nan), mx.zeros(0)], [], mx.ones(2)):
        submit(outputs)
    assert [None if reader is None else reader.item() for reader in submitted] == [None, True, False, None]


@pytest.mark.parametrize("view", [lambda x: x, mx.transpose, lambda x: x.reshape(-1)[2:], mx.contiguous])
def test_the_reader_is_one_dispatch_on_an_output_that_was_computed(view, monkeypatch):
    x, submitted, submit = mx.array(np.ones((4, 4), np.float32)), [], InOrder()
    monkeypatch.setattr(mx, "async_eval", lambda reader, arrays: submitted.append(reader))
    for _ in range(3):
        submit([view(x), mx.exp(x), view(x)])
    assert [each.label for each in operations(submitted[-1:])[:-1]] == ["Exp", "Slice", "Equal"]


@pytest.mark.skipif(not hasattr(mx, "config"), reason="needs MLX 0.32.5")
def test_a_long_call_for_metal_goes_out_in_one_buffer(monkeypatch):
    limits, limit = [], partial(mx.config.get, "MLX_MAX_OPS_PER_BUFFER", 50)
    monkeypatch.setattr(mx, "async_eval", lambda *_: limits.append(limit()))
    x, before = mx.ones(2), limit()
    InOrder()(x)
    assert limits[0] > 10_000 > limit() == before


def test_the_default_clock_waits_only_for_what_needs_it():
    quick = {"blocks": 1, "warmup": 0}
    assert measure(np.abs, np.abs, np.ones(4), **quick).by_clock.keys() == {"wall"}
    assert "queued" in measure(mx.abs, mx.abs, mx.ones(64), **quick).by_clock


@pytest.mark.parametrize(("host", "verdict"), [(100, "inconclusive"), (2, "faster")])
def test_a_noisy_queue_lets_the_device_claim_a_gain_only_if_the_device_is_the_limit(nvidia, host, verdict):
    noise = random.Random(0)

    def side(kernel):
        def call(x):
            nvidia.wait = noise.uniform(0, 150)
            return nvidia.function(kernel, host=host)(x)

        return call

    trial = nvidia.trial(side(41), side(40), blocks=8, repeats=8)
    assert (trial.by_clock["queued"].verdict, trial.by_clock["device"].verdict) == ("inconclusive", "faster")
    assert trial.verdict == verdict


def test_while_traced_each_side_has_a_stream_that_nothing_else_has_used(monkeypatch):
    library, used = adapter("mlx.core"), []

    def side():
        def call():
            used.append(mx.default_stream(mx.default_device()))
            return mx.zeros(1)

        return Workload(call, (), [mx.zeros(1)])

    first, second = side(), side()
    for traced in (None, OwnStreams(), OwnStreams(), None):
        monkeypatch.setattr(library, "_traced", traced)
        for work, waits in ((first, True), (first, False), (second, False)):
            assert work.ready(1, waits) is work.ready(1, waits)
            work.ready(1, waits)(1)
    assert [used.index(stream) for stream in used] == [0, 0, 0, 3, 3, 5, 6, 6, 8, 0, 0, 0]
