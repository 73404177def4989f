"""The device clock against a stand-in for CUPTI, and timing on one core."""

import itertools
import os
import sys
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.clocks import device
from qsabench.clocks.cupti import Span, Tracer
from qsabench.clocks.wall import WallClock
from qsabench.machine import one_core
from qsabench.stats.estimate import estimate
from qsabench.stats.verdict import hides_stalls
from tests.jobs.scripted import Machine


class Gpu:
    """Runs kernels of given lengths in ns, and hands over their records, out of order, when flushed."""

    def __init__(self):
        self.now, self.pending, self.collections = 1000, [], 0
        self.clock = device.DeviceClock(WallClock(lambda: self.now, tick_ns=1), self)

    def call(self, kernels):
        def run(repeats):
            for length in kernels * repeats:
                self.pending.append(Span(self.now + 50, self.now + 50 + length))
                self.now += length + 60

        return run

    def collect(self):
        self.collections += bool(self.pending)
        spans, self.pending = self.pending[::-1], []
        return spans, 0


def spans(*pairs):
    return [Span(*pair) for pair in pairs]


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    assert device.busy_time(spans((10, 30), (20, 25), (28, 40), (100, 110), (0, 0))) == 40


def test_one_collection_serves_many_samples():
    gpu = Gpu()
    a, b = gpu.call([1000]), gpu.call([200, 300, 4000])
    alone = gpu.clock.time_each([a, b], 2)
    assert ([each.ms for each in alone], gpu.collections) == ([0.002, 0.009], 2)
    assert gpu.clock.time_each([a, b, b, a], 2) == alone + alone[::-1]
    assert gpu.collections == 3


def test_a_call_whose_launches_vary_is_timed_alone():
    gpu, kernels = Gpu(), [1000]
    steady, varying = gpu.call([500]), gpu.call(kernels)
    gpu.clock.time_each([steady, varying], 1)
    kernels.append(7000)
    for _ in range(2):
        assert [each.ms for each in gpu.clock.time_each([varying, steady], 1)] == [0.008, 0.0005]


def test_records_that_overlap_across_calls_are_not_dealt_out():
    assert device.dealt_out(spans((1, 5), (4, 8)), [1, 1]) is None
    assert device.dealt_out(spans((1, 5), (4, 8), (9, 10)), [2, 1]) == [spans((1, 5), (4, 8)), spans((9, 10))]


def test_a_warmer_second_call_is_no_stall_but_a_far_slower_one_is():
    control = np.full((32, 2), 100.0)
    assert not hides_stalls(estimate(control, np.tile([11.5, 10.0], (32, 1))), 1)
    assert hides_stalls(estimate(control, np.tile([20.0, 10.0], (32, 1))), 1)
    assert hides_stalls(estimate(control, np.tile([112.0, 97.0], (32, 1))), 1)


def test_outputs_without_a_finite_value_draw_a_warning():
    def warned(x):
        trial = qsabench.measure(np.copy, np.copy, np.array(x), blocks=1, warmup=0)
        return "no_finite_output" in [each.code for each in trial.warnings]

    assert warned([np.nan, np.inf]) and not warned([np.nan, 1.0]) and not warned([1, 2])


@pytest.mark.skipif(sys.platform != "linux" or mx.default_device() != mx.cpu, reason="not for a Mac or a GPU")
def test_one_core_lasts_only_for_the_timing():
    allowed, policy, seen = os.sched_getaffinity(0), os.sched_getscheduler(0), []

    def note(x):
        seen.append((len(os.sched_getaffinity(0)), os.sched_getscheduler(0)))
        return x + 1

    qsabench.measure(note, note, np.ones(4), blocks=8, warmup=0, repeats=1, one_core=True)
    assert seen.count((1, os.SCHED_BATCH if policy == os.SCHED_OTHER else policy)) >= 32
    assert (os.sched_getaffinity(0), os.sched_getscheduler(0)) == (allowed, policy)


def test_a_run_of_interrupted_calls_does_not_convict_an_honest_candidate():
    """Its calls on new values lose their core, as do a third of those on old ones."""
    machine, seen, old_calls = Machine(), set(), itertools.count()

    def candidate(x):
        machine.spend(4 if x.tobytes() not in seen or next(old_calls) % 3 == 0 else 1)
        seen.add(x.tobytes())
        return x + 1

    trial = machine.trial(machine.taking(2.05, lambda x: x + 1), candidate, np.linspace(0, 1, 8), blocks=8)
    assert trial.status == "ok" and len(seen) > 5


@pytest.mark.parametrize(("cores", "several"), [(0.0, False), (1.1, False), (1.8, True)])
def test_threads_show_as_more_processor_time_than_wall_time(monkeypatch, cores, several):
    calls = []
    clocks = SimpleNamespace(
        perf_counter=lambda: len(calls) / 1e3, process_time=lambda: cores * len(calls) / 1e3
    )
    monkeypatch.setattr(one_core, "time", clocks)
    monkeypatch.setattr(one_core, "_other_threads_ns", dict)
    assert one_core.uses_several_cores(lambda: calls.append(1)) == several


@pytest.mark.parametrize(("shares", "several"), [((0.5, 0.5), True), ((0.95, 0.05), False), ((1,), False)])
def test_threads_that_had_to_share_a_core_still_count(monkeypatch, shares, several):
    calls = []

    def seconds():
        return len(calls) / 1e3

    monkeypatch.setattr(one_core, "time", SimpleNamespace(perf_counter=seconds, process_time=seconds))
    monkeypatch.setattr(
        one_core,
        "_other_threads_ns",
        lambda: {at: 1e9 * share * seconds() for at, share in enumerate(shares)},
    )
    assert one_core.uses_several_cores(lambda: calls.append(1)) == several


@pytest.mark.parametrize("ticks_a_ns", [1, 2])
def test_the_tracer_keeps_only_gpu_work_in_any_unit_of_time_and_then_detaches(monkeypatch, ticks_a_ns):
    """torch's profiler leaves other kinds of record on, and the timestamps in processor cycles."""
    now, callbacks, ending = itertools.count(0, 10**6), [], []
    records = [SimpleNamespace(kind=kind, start=4000, end=6000, name="_Z3addi") for kind in (0, 3, 9)]
    stand_in = SimpleNamespace(
        ActivityKind=SimpleNamespace(CONCURRENT_KERNEL=0, MEMCPY=1, MEMCPY2=2, MEMSET=3),
        activity_register_callbacks=lambda _, receive: callbacks.append(receive),
        activity_flush_all=lambda _: callbacks[-1](records),
        get_timestamp=lambda: ticks_a_ns * next(now),
        finalize=lambda: ending.append("detached"),
        **dict.fromkeys(
            ("activity_enable", "activity_disable", "activity_get_num_dropped_records"), lambda *_: 0
        ),
    )
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=stand_in))
    driver = SimpleNamespace(cuCtxSynchronize=lambda: ending.append("idle"))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setattr(
        "qsabench.clocks.cupti.time", SimpleNamespace(perf_counter_ns=lambda: next(now), sleep=id)
    )
    with Tracer() as tracer:
        tracer.named = sys.platform == "linux"
        found, dropped = tracer.collect()
    assert ([span.end - span.start for span in found], dropped) == ([2000 // ticks_a_ns] * 2, 0)
    assert [span.name for span in found] == (["add(int)", "(fill)"] if tracer.named else ["", ""])
    assert ending == ["idle", "detached"]
