"""Ways in which benchmarks have gone wrong in public, as far as they concern a run."""

import dataclasses
import io
import json
import random
import time

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.poison import poison_free_buffers
from qsabench.clocks import cold_cache
from qsabench.clocks.wall import WallClock
from qsabench.result.schema import Result
from qsabench.result.write import to_bytes
from qsabench.trial import plan
from tests.conftest import ON_GPU
from tests.jobs.scripted import Machine, codes, timed_call

X = np.linspace(1, 2, 16)


def pair(machine, control_ms=1, candidate_ms=1):
    return machine.taking(control_ms, np.negative), machine.taking(candidate_ms, np.negative)


@pytest.mark.parametrize("order", ["mirrored", "abba"])
def test_identical_code_is_the_same_under_steady_drift(order):
    machine = Machine(lambda machine: 1 + machine.ms / 500)
    trial = machine.trial(*pair(machine), X, order=order)
    assert trial.verdict == "same" and "drift" in codes(trial)


def test_a_machine_that_slows_mid_run_keeps_the_ratio_and_warns():
    machine = Machine(lambda machine: 1.2 if machine.ms > 150 else 1)
    trial = machine.trial(*pair(machine, 1, 0.8), X, blocks=64)
    assert trial.speedup == pytest.approx(1.25, rel=1e-3) and trial.verdict == "faster"
    assert "cool" in {each.code: each.message for each in trial.warnings}["drift"]
    steady = Machine()
    assert "drift" not in codes(steady.trial(*pair(steady, 1, 0.8), X, blocks=64))


def test_warm_up_lasts_until_times_settle_and_the_first_call_stands_apart():
    machine = Machine()
    trial = machine.trial(*pair(machine, 1, lambda call: max(1, 2 - call / 40) if call else 50), X)
    assert trial.candidate.first_call_ms == pytest.approx(50, rel=1e-3)
    assert trial.candidate.max_ms == pytest.approx(1, rel=1e-3) and trial.verdict == "same"


def test_the_flush_and_the_view_are_outside_the_clock(monkeypatch):
    machine, events = Machine(), []
    monkeypatch.setattr(plan, "evictor", lambda _: machine.taking(30, lambda: events.append("flush")))
    side = machine.taking(0.01, lambda x: events.append("call") or -x)
    trial = machine.trial(side, side, X, view=machine.taking(30, abs), cache="cold", blocks=8)
    assert trial.control.max_ms < 0.011 and trial.candidate.max_ms < 0.011 and trial.repeats == 1
    assert "flush call " * 32 in " ".join(events)


def test_a_cold_cache_is_really_emptied_and_recorded(cli):
    assert cold_cache.evictor([X])() * 8 >= 63 * 2**20
    cli.write(
        "bench.py",
        """
        import mlx.core as mx, qsabench

        @qsabench.benchmark()
        def b():
            return qsabench.Case(inputs=(mx.random.normal((64, 64)),), control=mx.abs)
        """,
    )
    assert (
        "Caches were emptied" in cli("run", "bench.py", "--cache", "cold", "--blocks", 2, "--out", "r").stdout
    )
    result = qsabench.read_result(cli.folder / "r")
    (trial,) = result.trials
    assert (result.settings.cache, trial.status) == ("cold", "ok")
    # On a GPU the queue may decide. Its sample has several calls, each on its own copy of the inputs.
    assert trial.repeats == 1 or (ON_GPU and trial.clock == "queued")


@pytest.mark.parametrize("other", [{"sustain": 0.1}, {"repeats": 2}])
def test_a_cold_cache_excludes_calls_back_to_back(other):
    with pytest.raises(qsabench.InputError, match="--cache cold"):
        qsabench.measure(abs, abs, X, cache="cold", **other)


@pytest.mark.parametrize(("sustain", "verdict", "speedup"), [(None, "same", 1), (0.2, "faster", 1.2)])
def test_sustained_slots_show_a_gain_that_alternation_hides(sustain, verdict, speedup):
    machine, chip = Machine(), {"draw": 0.5}

    def drawing(power):
        def call(x):
            # The clock follows the power that was drawn over the last few dozen calls.
            machine.spend(1.2 if chip["draw"] > 0.7 else 1)
            chip["draw"] += (power - chip["draw"]) / 30
            return -x

        return call

    trial = machine.trial(drawing(1), drawing(0), X, sustain=sustain)
    assert (trial.verdict, trial.speedup) == (verdict, pytest.approx(speedup, rel=1e-3))


def is_computed(array):
    """Only the result of an operation that has not run yet has a graph."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" not in graph.getvalue()


def test_inputs_are_evaluated_before_the_clock_and_every_nested_output_inside_it():
    Box = dataclasses.make_dataclass("Box", ["inner"])
    x, made = mx.exp(mx.arange(8.0)), []

    def nested(x):
        made.extend(leaves := [x + n for n in range(3)])
        return leaves[0], {"k": [leaves[1]]}, Box(leaves[2])

    assert not is_computed(x)
    inputs = GuardedInputs([{"x": [x]}])
    assert is_computed(x) and len(inputs.arrays) == 1
    call = timed_call(nested, [x], nested(x))
    assert not any(map(is_computed, made))
    made.clear()
    call(2)
    assert len(made) == 6 and all(map(is_computed, made))


def test_work_on_another_stream_is_inside_the_clock():
    """The clock is the process's own processor time, which other work on the machine does not add to."""
    machine, other = Machine(), mx.new_stream(mx.cpu)
    machine.clock = WallClock(time.process_time_ns, tick_ns=1000)
    x = mx.random.normal((2**19,), key=mx.random.key(0))
    sides = (lambda x: mx.sin(x, stream=mx.cpu)), (lambda x: mx.sin(x, stream=other))
    # Work that escaped the clock would look dozens of times faster.
    trial = machine.trial(*sides, x, blocks=8, warmup=1, repeats=1)
    assert trial.status == "ok" and trial.speedup < 4


@pytest.mark.parametrize("stray", [float("nan"), float("inf")])
@pytest.mark.parametrize("tolerance", [None, qsabench.Tolerance(max_abs=1e30)])
def test_a_stray_nan_fails_and_the_json_is_valid(stray, tolerance):
    x = mx.array(X)
    trial = Machine().trial(mx.abs, lambda x: mx.where(x == 2, stray, x), x, tolerance=tolerance)
    assert trial.status == "mismatch" and "NaN or infinite" in trial.error
    saved = json.loads(to_bytes(Result(trials=[trial])), parse_constant=pytest.fail)
    assert saved["trials"][0]["worst"]["candidate"] == str(stray)


@pytest.mark.parametrize("scale", [1e-6, 1e-30])
def test_zeros_do_not_pass_for_tiny_outputs(scale):
    trial = Machine().trial(lambda x: x * scale, mx.zeros_like, mx.array(X))
    assert (trial.status, trial.relative_rmse) == ("mismatch", pytest.approx(1))


def test_zeroing_the_inputs_does_not_make_both_sides_agree():
    def candidate(x):
        x *= 0
        return x

    x = mx.array(X)
    assert Machine().trial(mx.abs, candidate, x).status == "invalid" and x[0] == 1


def test_the_buffers_that_mlx_hands_out_next_are_poisoned(monkeypatch):
    """No stock operation leaves its output unwritten, so this looks at what goes back to the allocator."""
    like, filled, evaluate = mx.ones((300, 7)), [], mx.eval
    evaluate(like)
    monkeypatch.setattr(mx, "eval", lambda arrays: filled.extend(arrays) or evaluate(arrays))
    poison_free_buffers([like])
    assert filled and all(each.nbytes == like.nbytes for each in filled)
    assert all(mx.isnan(each.reshape(-1).view(mx.float32)).all() for each in filled)
    filled.clear()
    mx.synchronize()
    assert mx.get_cache_memory() >= like.nbytes


def test_a_cached_answer_cannot_top_a_ranking():
    machine, answer = Machine(), -X
    trial = machine.trial(machine.taking(1, np.negative), lambda x: answer, X.copy(), blocks=8, warmup=1)
    assert (trial.status, trial.speedup) == ("invalid", None)


def test_a_time_near_the_empty_calls_is_warned_of():
    machine = Machine()
    trial = machine.trial(machine.taking(1, np.copy), lambda x: x, X, blocks=8, warmup=1)
    assert trial.status == "ok" and "near_empty" in codes(trial)
    assert "near_empty" not in codes(machine.trial(*pair(machine, 1, 0.01), X, blocks=8))


def noisy_trial(seed, candidate_ms):
    """Jitter, interruptions that triple a call, and a speed that wanders."""
    noise, wander = random.Random(seed), [1.0]

    def pace(_):
        wander[0] *= noise.lognormvariate(0, 0.003)
        return wander[0] * noise.lognormvariate(0, 0.02) * (3 if noise.random() < 0.05 else 1)

    machine = Machine(pace)
    return machine.trial(*pair(machine, 1, candidate_ms), X, seed=seed)


@pytest.mark.sweep
def test_sixty_identical_trials_raise_no_alarm():
    assert {noisy_trial(seed, 1).verdict for seed in range(60)} <= {"same", "inconclusive"}


@pytest.mark.sweep
def test_five_percent_is_found_in_the_same_noise():
    assert {noisy_trial(seed, 1.05).verdict for seed in range(20)} == {"slower"}


def test_an_error_in_sixty_trials_is_shown_once_with_its_count(cli):
    cli.write(
        "bench.py",
        """
        import numpy as np, qsabench

        def broken(x):
            raise TypeError("unexpected" + " keyword")

        @qsabench.benchmark()
        def b():
            tiles = [qsabench.Candidate(broken, params={"tile": tile}) for tile in range(60)]
            return qsabench.Case(inputs=(np.ones(4),), control=np.abs, candidates={"tiled": tiles})
        """,
    )
    done = cli("run", "bench.py", code=1)
    assert (done.stdout + done.stderr).count("TypeError: unexpected keyword") == 1
    assert "60 trials" in done.stdout
