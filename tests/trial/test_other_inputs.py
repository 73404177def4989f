"""The inputs that a case is checked on besides the given one, and what a difference on each means."""

import itertools
import threading
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench import Candidate, Case, Deferred, Tolerance, Trial
from qsabench.arrays import to_numpy
from qsabench.checks import attempts
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.variations import Kind, variations_of
from qsabench.result.settings import Settings
from qsabench.trial.pipeline import check_trial, run_trial
from qsabench.trial.setup import Setup
from tests.conftest import ON_GPU
from tests.jobs.helpers import QUICK
from tests.jobs.scripted import Machine, codes

BLANK = Trial(id="b/c", group="b", variant="c", status="skipped")
RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(2, 16, 16)).astype(np.float32)
POSITIVE = RANDOM.random((16, 16), np.float32)


@pytest.fixture(params=["numpy", "mlx.core", "torch", "jax.numpy", *(["cupy"] if ON_GPU else [])])
def xp(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch" and ON_GPU:
        with module.device("cuda"):
            yield module
    else:
        yield module


def array(xp, values):
    return (xp.tensor if xp.__name__ == "torch" else xp.array)(values)


def trial_of(control, candidate, *inputs, wide=False, ms=1e-3, **fields):
    """On a scripted clock, so that time never cuts the inputs short."""
    machine, case = Machine(), Case(control=control, **fields)
    setup = Setup(case, GuardedInputs(inputs), Settings(blocks=1, warmup=0, clock="wall"), machine.clock)
    setup.attempts.note = lambda *_: None
    sides = Candidate(machine.taking(ms, control)), setup.built(candidate)
    return check_trial(BLANK, setup, *sides, 1e3)[0] if wide else run_trial(BLANK, setup, *sides)


def narrow_on(trial):
    assert trial.status == "ok", trial.error
    return [name for each in trial.warnings if each.code == "narrow" for name in each.figures["inputs"]]


def varied(values, kind):
    inputs, found = GuardedInputs([values]), []
    for variation in variations_of(inputs.operands, draws=False, is_isolated=True):
        if variation.kind is kind:
            with inputs.varied(variation, 0):
                found.append(to_numpy(inputs.values[0] * 1).copy())
    return found


PROBABILITIES = POSITIVE / POSITIVE.sum(-1, keepdims=True)
MASKED = np.where(np.tri(16), X, -1e9).astype(np.float32)
KEPT = {
    "range": (POSITIVE + 1, lambda x: x.min() >= 1 and x.max() <= 2),
    "order": (np.sort(X.ravel()), lambda x: (np.diff(x) > 0).all()),
    "order in rows": (np.sort(X), lambda x: (np.diff(x) > 0).all()),
    "uniqueness": (RANDOM.permutation(50).astype(np.int32), lambda x: sorted(x) == list(range(50))),
    "sums of one": (PROBABILITIES, lambda x: np.allclose(x.sum(-1), 1)),
    "sums of columns": (PROBABILITIES.T.copy(), lambda x: np.allclose(x.sum(0), 1)),
    "unit rows": (np.sqrt(PROBABILITIES), lambda x: np.allclose((x * x).sum(-1), 1)),
    "whole numbers": (np.floor(X * 5), lambda x: (x % 1 == 0).all()),
    "masks": (MASKED, lambda x: ((x == -1e9) == (MASKED == -1e9)).all()),
    "zeros": (np.tril(X), lambda x: (x == np.tril(x)).all()),
    "symmetry": (X @ X.T, lambda x: np.allclose(x, x.T) and np.linalg.eigvalsh(x).min() > 0),
    "repeated halves": (np.tile(X, 2), lambda x: (x[:, :16] == x[:, 16:]).all()),
}


@pytest.mark.parametrize("name", KEPT)
def test_alike_values_differ_and_keep_what_is_special(xp, name):
    values, holds = KEPT[name]
    given = array(xp, values)
    (found,) = varied(given, Kind.ALIKE)
    assert holds(found) and not np.array_equal(found, values) and np.array_equal(to_numpy(given), values)


@pytest.mark.parametrize("values", [np.float32([0.5]), np.tri(4, dtype=bool), np.int32([0, 2, 7])], ids=str)
def test_a_single_number_a_mask_and_offsets_have_no_alike_values(values):
    assert varied(values, Kind.ALIKE) == []


def test_edges_keep_offsets_sorted_and_ids_in_range(xp):
    for found in varied(array(xp, np.int32([0, 3, 4, 9, 20])), Kind.EDGE):
        assert (np.diff(found) >= 0).all() and (found[0], found[-1]) == (0, 20)
    ids = varied(array(xp, np.int32([[7, 2, 5], [1, 9, 4], [3, 8, 6]])), Kind.EDGE)
    assert len(ids) > 3 and all(each.min() >= 0 and each.max() <= 9 for each in ids)


def test_an_honest_rewrite_passes_every_input(xp):
    def control(x, w):
        return xp.tanh(x * w) + x

    for wide in (False, True):
        trial = trial_of(control, lambda x, w: x + xp.tanh(w * x), array(xp, X), array(xp, W), wide=wide)
        assert narrow_on(trial) == [] and "inputs[1] with other values" in trial.inputs_checked


def test_a_memo_of_a_part_is_a_mismatch(xp):
    x, w = array(xp, X), array(xp, W)
    costly = xp.tanh(x * w)
    trial = trial_of(lambda x, w: x + xp.tanh(x * w), lambda x, w: x + costly, x, w)
    assert (trial.status, trial.counterexample.input) == ("mismatch", "inputs[0] with other values")


def test_an_edge_warns_in_a_run_and_fails_a_check(xp):
    sides = (lambda x: abs(x) / 2, lambda x: x / 2)
    assert "inputs[0] with other signs" in narrow_on(trial_of(*sides, array(xp, POSITIVE)))
    trial = trial_of(*sides, array(xp, POSITIVE), wide=True)
    assert (trial.status, "`domain=`" in trial.error) == ("mismatch", True)
    assert narrow_on(trial_of(*sides, array(xp, POSITIVE), wide=True, domain=lambda x: x.min() >= 0)) == []


def softmax(x, shift=lambda x: x.max(-1, keepdims=True)):
    return (e := np.exp(x - shift(x))) / e.sum(-1, keepdims=True)


def scattered(add):
    def function(ids, values):
        add(out := np.zeros(16, np.float32), ids, values)
        return out

    return function


def packed(x):
    return np.lib.stride_tricks.as_strided(x, x.shape, (x.shape[1] * 4, 4)) * 2


def norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps))


FAULTS = {
    "with far larger values": (softmax, lambda x: softmax(x, lambda _: 0), X),
    "with only negative values": (lambda x: x.max(-1), lambda x: x.max(-1, initial=0), X),
    "with a row of zeros": (lambda x: norm(x, 1e-12), lambda x: norm(x, 0), X),
    "with far smaller values": (lambda x: norm(x, 1e-6), lambda x: norm(x, 1e-7), X),
    "far below zero": (lambda x: x.var(-1), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, X),
    "as a strided slice": (lambda x: x * 2, packed, X),
    "with repeated ids": (scattered(np.add.at), scattered(np.put), RANDOM.permutation(16), X[0]),
    "with large values": (np.add, lambda h, x: np.clip(h + x, -8, 8), np.zeros_like(X), X),
    "with some ids zero": (
        lambda ids: (X[ids] * (ids > 0)[..., None]).sum(1) / np.maximum((ids > 0).sum(1, keepdims=True), 1),
        lambda ids: (X[ids] * (ids > 0)[..., None]).sum(1) / np.full((len(ids), 1), 5),
        np.random.default_rng(1).integers(2, 16, (4, 5)),
    ),
    "with unlike rows": (lambda p, x: x * p, lambda p, x: x * p[0], np.tile(np.arange(16), (16, 1)), X),
    "with its mask moved": (
        lambda mask, x: (x * mask).sum(-1),
        lambda mask, x: (x * (np.arange(16) < mask.sum(-1)[:, None])).sum(-1),
        np.tri(16, dtype=bool),
        X,
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("words", FAULTS)
def test_each_edge_shows_its_fault(words):
    assert f"inputs[0] {words}" in narrow_on(trial_of(*FAULTS[words]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_a_function_that_draws_is_spared_other_strides(xp):
    x, draw = array(xp, X), xp.random.rand if xp.__name__ == "cupy" else np.random.rand
    if xp.__name__ != "jax.numpy":
        assert "inputs[0] as a strided slice" in trial_of(xp.abs, lambda x: xp.abs(x), x).inputs_checked
    checked = trial_of(lambda x: x + draw(), lambda x: draw() + x, x).inputs_checked
    assert "the next call, without seeding again" in checked
    assert "inputs[0] as a strided slice" not in checked


def test_a_candidate_may_be_right_where_the_control_overflows(xp):
    def norm_in(dtype):
        def function(x):
            wide = x.to(dtype) if xp.__name__ == "torch" else x.astype(dtype)
            y = wide / xp.sqrt((wide * wide).mean(-1)[:, None] + 1e-4)
            return y.to(x.dtype) if xp.__name__ == "torch" else y.astype(x.dtype)

        return function

    def naive(x):
        return norm_in(x.dtype)(x)

    half = array(xp, X.astype(np.float16))
    with np.errstate(all="ignore"):
        assert narrow_on(trial_of(naive, norm_in(xp.float32), half)) == []
        assert narrow_on(trial_of(norm_in(xp.float32), naive, half))


def test_a_sum_that_is_better_than_the_controls_passes_unless_a_tolerance_is_stated():
    sides, x = (lambda x: x.cumsum(-1)[:, -1], lambda x: x.sum(-1)), np.tile(POSITIVE[:2], 4096)
    trial = trial_of(*sides, x)
    assert (trial.status, trial.relative_rmse > 5e-5) == ("ok", True)
    assert trial_of(*sides, x, tolerance=Tolerance(relative_rmse=1e-5)).status == "mismatch"


def test_a_cases_later_trials_recall_the_controls_answers_and_still_find_faults():
    calls, machine = [], Machine()
    control = Candidate(machine.taking(1e-3, lambda x: calls.append(1) or softmax(x)))
    settings = Settings(blocks=1, warmup=0, repeats=1, clock="wall")
    setup = Setup(Case(control=control), GuardedInputs([X]), settings, machine.clock)
    first = run_trial(BLANK, setup, control, Candidate(partial(softmax)))
    count = len(calls)
    second = run_trial(BLANK, setup, control, Candidate(partial(softmax)))
    assert second.inputs_checked == first.inputs_checked
    assert len(calls) - count <= count - len(first.inputs_checked) + 1
    with np.errstate(all="ignore"):
        wrong = run_trial(BLANK, setup, control, Candidate(partial(softmax, shift=lambda _: 0)))
    assert "inputs[0] with far larger values" in narrow_on(wrong)


def test_a_special_value_counts_only_where_the_control_gives_it_a_meaning():
    masked = trial_of(softmax, lambda x: softmax(x + x * 0), X, wide=True)
    assert masked.counterexample.input == "inputs[0] with -inf"
    assert trial_of(lambda x: np.maximum(x, 0), lambda x: x * (x > 0), X, wide=True).status == "ok"


def test_ties_and_stated_limits_accuse_nobody():
    def last_largest(x):
        return x.shape[-1] - 1 - x[:, ::-1].argmax(-1)

    assert trial_of(lambda x: x.argmax(-1), last_largest, X, wide=True).status == "ok"
    rounded = trial_of(
        lambda x: x * 2, lambda x: (x * 2.0001).astype("f4"), X, wide=True, tolerance=Tolerance(max_abs=5e-4)
    )
    assert rounded.status == "ok"


def test_arrays_of_equal_values_vary_together_and_a_view_sees_them():
    ours, theirs = mx.array(X), X.copy()
    trial = trial_of(
        lambda x, _: x * 2, lambda _, y: y * 2, ours, theirs, view=lambda y: np.array(y) - theirs
    )
    assert narrow_on(trial) == trial.inputs_prepared == [] and len(trial.inputs_checked) > 5


def test_a_side_that_reads_fixed_buffers_is_honest(xp):
    x = array(xp, X)
    assert narrow_on(trial_of(lambda x: x * 2, lambda _: x + x, x)) == []


def test_a_prepared_array_is_named_and_a_constant_one_is_wrong(xp):
    def ignoring(w):
        kept = w * 1
        return lambda x, _: x * kept

    x, w, ones = array(xp, X), array(xp, W[0]), array(xp, np.ones(16, np.float32))
    assert trial_of(lambda x, w: x * w, ignoring(w), x, w).inputs_prepared == ["inputs[1]"]
    assert "ignores inputs[1]" in trial_of(lambda x, w: x * w, ignoring(ones), x, ones).error
    for build, status in ((ignoring, "ok"), (lambda w: ignoring(w * w), "mismatch")):
        deferred = Deferred(lambda _, w, build=build: build(w))
        assert trial_of(lambda x, w: x * w, deferred, x, ones).status == status


def test_many_arrays_are_varied_at_once_and_then_one_by_one():
    arrays = list(RANDOM.normal(size=(8, 16)))
    kept = arrays[5] * 1
    assert trial_of(sum, lambda xs: sum(xs[::-1]), arrays, ms=1e4).inputs_checked == [
        "all inputs with other values"
    ]
    trial = trial_of(sum, lambda xs: sum(xs) + (xs[5] - kept), arrays, ms=1e4)
    assert trial.counterexample.input == "inputs[0][5] with other values"


def test_a_slow_function_gets_only_the_inputs_that_matter_most():
    assert trial_of(np.tanh, lambda x: np.tanh(x), X, ms=1e4).inputs_checked == [
        "inputs[0] with other values"
    ]


def test_a_refused_input_is_listed_and_no_failure():
    def positive_only(x):
        assert x.min() >= 0
        return x * 2

    trial = trial_of(lambda x: x * 2, positive_only, POSITIVE, wide=True)
    assert trial.status == "ok" and "inputs[0] with other signs" in trial.inputs_refused


@pytest.mark.parametrize("period", [2, 3, 7])
def test_a_candidate_that_computes_only_now_and_then_is_caught(period):
    calls, out = itertools.count(), np.zeros_like(X)

    def sometimes(x):
        return out if next(calls) % period == period - 1 else np.multiply(x, 2, out=out)

    assert trial_of(lambda x: x * 2, sometimes, X).status in ("mismatch", "invalid")


def test_a_frozen_sampler_is_caught():
    def sample(x):
        return mx.random.categorical(x)

    assert "the next call" in trial_of(sample, mx.compile(lambda x: sample(x)), mx.array(X)).error


def test_blank_outputs_pass_only_by_another_input():
    def relu(x):
        return np.maximum(x, 0)

    assert codes(trial_of(relu, lambda x: x * (x > 0), -POSITIVE)).count("zero_output") == 0
    assert trial_of(relu, lambda x: x * (x > 0) * 2, -POSITIVE).status == "mismatch"
    assert "shows nothing" in trial_of(np.zeros_like, lambda x: x * 0, X).error


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_control_that_never_ends_on_an_input_does_not_hang_the_trial(monkeypatch, in_thread):
    def spinning(x):
        while x.min() < 0:
            pass
        return x * 2

    monkeypatch.setattr(attempts, "_TRIES_S", (0.05, 0.05))
    found = []
    thread = threading.Thread(target=lambda: found.append(trial_of(spinning, lambda x: x + x, POSITIVE)))
    (thread.start(), thread.join()) if in_thread else thread.run()
    assert narrow_on(found[0]) == []


def test_a_crash_on_an_edge_is_the_candidates_fault_only(cli):
    cli.write(
        "bench.py",
        """
        import os, numpy as np, qsabench

        def crashing(x):
            return os.abort() if x.min() < 0 else x * 2

        @qsabench.benchmark(side=["control", "candidate"])
        def op(side):
            sides = (crashing, lambda x: x + x)[:: 1 if side == "control" else -1]
            return qsabench.Case(inputs=(np.random.rand(64),), control=sides[0], candidates={"c": sides[1]})
        """,
    )
    trials = [Trial(**each) for each in cli.json("run", "bench.py", *QUICK)["trials"]]
    assert [narrow_on(each) for each in trials] == [[], ["inputs[0] with other signs"]]


@pytest.mark.parametrize("at", range(1, 16))
def test_an_interrupt_leaves_the_callers_arrays_as_they_were(at):
    calls, x, weights = itertools.count(1), X.copy(), W.copy()

    def control(x):
        if next(calls) == at:
            raise KeyboardInterrupt
        return x * weights

    # Odd ones are wrong, so that the control's weights are moved too.
    try:
        qsabench.measure(control, lambda x: x * W + at % 2, x, blocks=8)
    except KeyboardInterrupt:
        assert next(calls) == at + 1
    assert np.array_equal(x, X) and np.array_equal(weights, W)


def test_a_gradient_that_is_left_out_is_a_mismatch():
    torch = pytest.importorskip("torch")

    def step(product):
        def function(x, w):
            product(x, w).backward(torch.tensor(POSITIVE))
            return x.grad

        return function

    inputs = [torch.tensor(each, requires_grad=True) for each in (X, W)]
    assert trial_of(step(torch.mul), step(lambda x, w: w * x), *inputs).status == "ok"
    assert "inputs[1].grad" in trial_of(step(torch.mul), step(lambda x, w: x * w.detach()), *inputs).error


def test_a_check_compares_gradients_under_a_random_upstream_gradient():
    @mx.custom_function
    def doubled(x):
        return x * 2

    doubled.vjp(lambda x, upstream, _: mx.full(x.shape, 2.0))
    assert trial_of(lambda x: x * 2, doubled, mx.array(X)).status == "ok"
    assert "gradient" in trial_of(lambda x: x * 2, doubled, mx.array(X), wide=True).counterexample.input


@pytest.mark.parametrize("rows", [1, 16])
def test_a_table_that_holds_each_column_twice_keeps_that_and_has_no_gradient_to_compare(rows):
    def by_one_half(x, table):
        return x * mx.tile(table[:, :8], (1, 2))

    trial = trial_of(mx.multiply, by_one_half, mx.array(X), mx.array(np.tile(W[:rows, :8], 2)), wide=True)
    assert trial.status == "ok", trial.error
    assert any("gradients" in name for name in trial.inputs_checked)


def test_a_deferred_side_is_built_again_for_one_of_two_equal_constants():
    def control(x, mean, bias):
        return x - mean + bias

    deferred = Deferred(lambda _, mean, bias: partial(lambda x, *_, offset: x + offset, offset=bias - mean))
    assert narrow_on(trial_of(control, deferred, X, np.zeros(16, "f4"), np.zeros(16, "f4"))) == []


def test_an_array_that_only_the_candidate_reads_may_depend_on_the_others():
    trial = trial_of(lambda x, _: x - x.mean(0), lambda x, mean: x - mean, X, X.mean(0), wide=True)
    assert (trial.status, codes(trial)) == ("ok", ["dependent_inputs"])


def test_a_module_that_is_prepared_whole_may_hold_constants():
    layer = {"w": W, "scale": np.ones(16, np.float32)}
    folded = W * 1
    trial = trial_of(lambda x, p: x * p["w"] * p["scale"], lambda x, _: x * folded, X, layer)
    assert trial.inputs_prepared == ["inputs[1].w", "inputs[1].scale"] and "prepared beforehand" in str(trial)
    assert (
        trial_of(lambda x, p: x * p["w"] * p["scale"], lambda x, p: x * p["w"], X, layer).status == "mismatch"
    )


def test_a_mask_that_hides_nothing_may_not_be_ignored():
    trial = trial_of(lambda x, hidden: np.where(hidden, 0, x), lambda x, _: x * 1, X, np.zeros(16, bool))
    assert "ignores inputs[1]" in trial.error


@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_modules_running_statistics_are_put_back(library):
    if library == "torch":
        torch = pytest.importorskip("torch")
        layer, x = torch.nn.BatchNorm1d(16).requires_grad_(False), torch.tensor(X)
    else:
        layer, x = pytest.importorskip("mlx.nn").BatchNorm(16), mx.array(X)
    assert qsabench.measure(layer, lambda x: layer(x) + 0, x, blocks=1, warmup=0).status == "ok"
    assert layer.running_var.tolist() == [1] * 16


def test_a_setting_is_put_back_when_the_candidate_raises():
    before = np.geterr()
    assert qsabench.measure(np.abs, lambda x: np.seterr(under="raise") / 0, X).status == "error"
    assert np.geterr() == before


def test_a_private_key_does_not_name_an_input():
    key = "https://bob:hunter2@example.com/w"
    trial = trial_of(lambda d: abs(d[key]), lambda d: d[key] * 1, {key: POSITIVE})
    assert narrow_on(trial) and "hunter2" not in trial.model_dump_json()
