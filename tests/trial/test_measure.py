"""`qsabench.measure` with each library's callables."""

import io
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench

measure = partial(qsabench.measure, blocks=2, warmup=1)


def double(x):
    return x * 2


@pytest.fixture(params=["mlx", "numpy", "torch"])
def x(request):
    values = np.linspace(1, 2, 1000, dtype=np.float32)
    if request.param == "torch":
        return pytest.importorskip("torch").from_numpy(values)
    return mx.array(values) if request.param == "mlx" else values


def test_a_trial_has_the_fields_of_a_result(x):
    before = x.tolist()
    trial = measure(lambda x: x + x, double, x, flops=1000, bytes=8000)
    assert (trial.id, trial.status, trial.error) == ("measure/double", "ok", None)
    assert (trial.max_abs, trial.relative_rmse, trial.equal_fraction) == (0, 0, 1)
    assert (trial.flops, trial.bytes) == (1000, 8000)
    for arm in (trial.control, trial.candidate):
        assert len(arm.samples_ms) == 4
        assert 0 < arm.min_ms <= arm.median_ms <= arm.max_ms
        assert arm.first_call_ms > 0
    assert trial.reduction_pct == pytest.approx(
        100 * (1 - trial.candidate.median_ms / trial.control.median_ms)
    )
    assert trial.speedup_ci[0] < trial.speedup < trial.speedup_ci[1]
    assert x.tolist() == before


def test_a_wrong_candidate_gets_no_verdict_unless_it_is_tolerated(x):
    trial = measure(double, lambda x: x * 2.02, x)
    assert (trial.status, trial.verdict, trial.worst.index) == ("mismatch", None, [999])
    assert trial.relative_rmse == pytest.approx(0.01, rel=1e-4)
    assert measure(double, lambda x: x * 2.02, x, tolerance=qsabench.Tolerance(max_abs=0.05)).status == "ok"


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1j])
def test_a_mismatch_is_strict_json(wrong):
    x = np.ones(3, np.result_type(wrong))
    text = json.dumps(measure(double, lambda x: x * wrong, x).model_dump(), allow_nan=False)
    assert json.loads(text)["status"] == "mismatch"


def test_the_view_chooses_what_is_compared():
    x = mx.arange(10.0)
    assert measure(double, lambda x: double(x)[::-1], x).status == "mismatch"
    assert measure(double, lambda x: double(x)[::-1], x, view=mx.sort).status == "ok"


def test_a_side_that_raises_is_an_error_that_names_the_line():
    def broken(x):
        raise KeyError("tile")

    trial = measure(double, broken, mx.ones(3))
    assert (trial.status, trial.error) == ("error", "KeyError: 'tile'")
    assert 'in broken: raise KeyError("tile")' in trial.error_detail
    assert measure(broken, double, mx.ones(3)).error == "The control raised KeyError: 'tile'"


def test_candidates_describe_skip_and_prepare_themselves():
    x, built = mx.arange(10.0), []

    def build(x):
        built.append(x)
        return qsabench.Candidate(double, implementation="by hand", warning="A fallback ran.")

    trial = measure(double, qsabench.Deferred(build), x)
    assert (trial.status, trial.implementation, len(built)) == ("ok", "by hand", 1)
    assert "A fallback ran." in [warning.message for warning in trial.warnings]
    trial = measure(double, qsabench.Candidate(double, skip="needs sm_90"), x)
    assert (trial.status, trial.error) == ("skipped", "needs sm_90")


def test_outputs_inside_a_dataclass_are_evaluated():
    @dataclass
    class Out:
        parts: dict

    kept = []

    def wrapped(x):
        kept.append(x * 2)
        return Out({"y": [kept[-1]]})

    assert measure(wrapped, wrapped, mx.ones(1000)).status == "ok"
    for array in kept:
        graph = io.StringIO()
        mx.export_to_dot(graph, array)
        assert "Multiply" not in graph.getvalue()


@pytest.mark.parametrize("hidden", [lambda x: None, lambda x: (y * 2 for y in [x]), lambda x: object()])
def test_outputs_that_mlx_would_pass_over_are_invalid(hidden):
    assert measure(double, hidden, mx.ones(3)).status == "invalid"


@pytest.mark.parametrize("xp", [mx, np])
def test_peak_memory_counts_temporaries_but_not_inputs(xp):
    x = xp.ones(2**20, dtype=xp.float32)
    trial = measure(lambda x: x[:8] * 2, lambda x: xp.concatenate([x, x])[:8] * 2, x)
    assert trial.control.peak_memory_bytes < x.nbytes / 10
    assert 2 * x.nbytes <= trial.candidate.peak_memory_bytes < 2.1 * x.nbytes


@pytest.mark.parametrize(
    ("options", "words"),
    [({"blcks": 3}, "Did you mean 'blocks'"), ({"budget": 0}, "budget"), ({"order": "ab"}, "mirrored")],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(qsabench.InputError, match=words):
        qsabench.measure(double, double, mx.ones(3), **options)


def test_passing_a_result_for_a_function_is_explained():
    with pytest.raises(TypeError, match="Pass the function"):
        qsabench.measure(double, double(mx.ones(3)))


def test_timeout_ends_a_hang_and_leaves_the_alarm_as_it_was():
    handler = signal.getsignal(signal.SIGALRM)
    trial = measure(np.abs, lambda x: time.sleep(600), np.ones(4), timeout=0.2)
    assert trial.status == "error" and "timed out after 0.2 s" in trial.error
    assert signal.getsignal(signal.SIGALRM) == handler and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_timeout_is_reported_outside_the_main_thread_too():
    def slow(x):
        time.sleep(0.02)
        return np.abs(x)

    with ThreadPoolExecutor() as pool:
        trial = pool.submit(measure, np.abs, slow, np.ones(4), timeout=0.01).result()
    assert trial.status == "error" and "timed out" in trial.error
