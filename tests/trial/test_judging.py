"""A reference, logits and selections; outputs that show little; and arrays that are not plain."""

import itertools
import json
import math
from collections import namedtuple

import mlx.core as mx
import numpy as np
import pytest
from scipy import sparse, special

import qsabench
from qsabench import Fastest, InputError, Tolerance, picked_scores
from qsabench.arrays import adapter
from qsabench.arrays.exchange import load_leaves, save_leaves
from qsabench.arrays.walk import output_leaves
from qsabench.case.tolerance import make_tolerance
from qsabench.checks import probes
from qsabench.checks.logits import divergence
from qsabench.checks.numerics import compare
from tests.jobs.scripted import Machine, codes
from tests.trial.test_guards import floats, race, triple, xp  # noqa: F401
from tests.trial.test_numerics import judged

QUICK = {"blocks": 1, "warmup": 0}
TERMS = np.random.default_rng(0).random((4, 2000)).astype(np.float16)


def narrow(x):
    return np.cumsum(x, -1, dtype=np.float16)


def wide(x):
    return truth(x).astype(np.float16)


def truth(x):
    return np.cumsum(x, -1, dtype=np.float64)


def test_a_candidate_that_is_nearer_the_truth_is_ok():
    assert race(narrow, wide, TERMS).status == "mismatch"
    machine = Machine()
    reference = machine.taking(1000, truth)
    trial = machine.trial(
        machine.taking(1, narrow), machine.taking(1, wide), TERMS, reference=reference, blocks=8
    )
    assert (trial.status, trial.verdict) == ("ok", "same") and reference.calls <= 1 + len(
        trial.inputs_checked
    )
    for arm, side in ((trial.control, narrow), (trial.candidate, wide)):
        error = np.linalg.norm(side(TERMS) - truth(TERMS)) / np.linalg.norm(truth(TERMS))
        assert arm.reference_error == pytest.approx(error)


def test_a_candidate_that_is_further_is_a_mismatch_with_both_errors():
    trial = race(wide, narrow, TERMS, reference=truth)
    assert (trial.status, "further from the reference" in trial.error) == ("mismatch", True)
    assert trial.candidate.reference_error > 10 * trial.control.reference_error


def test_equal_bits_are_still_demanded_beside_a_reference():
    assert race(narrow, wide, TERMS, reference=truth, tolerance=Tolerance.exact()).status == "mismatch"


@pytest.mark.parametrize(
    ("right", "control", "candidate", "passes"),
    [
        ([1, 2, 3], [1, 2, math.inf], [1, 2, 3], True),
        ([1, 2, 3], [1, 2, 3.5], [1, 2, math.nan], False),
        ([1, 2, -1e9], [1, 2.5, -math.inf], [1, 2, -math.inf], True),
        ([1, 2, -1e9], [1, 2, -6e4], [1, 2.5, -6e4], False),
        ([1, 2, math.nan], [1, 2, 3], [1, 2, 4], False),
        ([1, 2, 3], [1.1, 2.2, 3.3], [0.9, 1.8, 2.7], True),
    ],
)
def test_nearness_to_the_truth(right, control, candidate, passes):
    sides = [output_leaves(np.float16(each)) for each in (control, candidate)]
    assert (compare(*sides, None, output_leaves(np.float64(right))).problem is None) == passes


def test_ids_may_be_wrong_no_more_often_than_the_controls():
    right, off, same = map(output_leaves, (np.int64([4, 7, 9]), np.int32([4, 7, 8]), np.int32([4, 7, 9])))
    assert compare(off, same, None, right).problem is None
    assert "1 more of its elements" in compare(same, off, None, right).problem


@pytest.mark.parametrize(
    ("reference", "status", "words"),
    [(lambda x: truth(x)[0], "invalid", "does not fit"), (lambda x: 1 / 0, "error", "The reference raised")],
)
def test_a_broken_reference_is_named(reference, status, words):
    trial = qsabench.measure(wide, wide, TERMS, reference=reference, **QUICK)
    assert (trial.status, words in trial.error) == (status, True)


def test_the_options_of_a_control_are_held_to_the_reference():
    control = Fastest({"narrow": narrow, "wide": wide})
    assert qsabench.measure(control, wide, TERMS, reference=truth, **QUICK).status == "ok"


def test_outputs_from_another_process_are_held_to_the_reference(tmp_path):
    base, head, right = (output_leaves(side(TERMS)) for side in (narrow, wide, truth))
    save_leaves(head, tmp_path)
    assert compare(base, load_leaves(tmp_path), None).problem
    assert compare(base, load_leaves(tmp_path), None, right).problem is None


@pytest.mark.parametrize("noise", [1e-4, 0.1, 3])
@pytest.mark.parametrize("library", ["numpy", "mlx.core", "torch"])
def test_kl_and_top1_follow_their_definitions(library, noise):
    array = pytest.importorskip(library).asarray
    a, change = np.random.default_rng(0).normal(size=(2, 3, 20, 500)).astype(np.float32)
    a[..., 400:], a[0, 0] = -math.inf, -math.inf
    b = a + change * np.float32(noise)
    found = divergence(array(a), array(b), 0, adapter(library))
    p, q = (special.softmax(x.reshape(60, -1)[1:].astype(np.float64), -1) for x in (a, b))
    assert found.kl == pytest.approx(special.rel_entr(p, q).sum(-1).mean(), rel=0.01)
    assert found.top1 == np.mean(p.argmax(-1) == q.argmax(-1))


def test_limits_on_logits():
    logits = np.float32([[5, 1, 0], [0, 2, 1]])
    flipped = np.float32([[5, 1, 0], [0, 1, 2]])
    trial = race(lambda x: x * 1, lambda x: x + 100, logits, tolerance=Tolerance(kl=1e-6))
    assert (trial.status, trial.kl, trial.top1) == ("ok", 0, 1)
    assert "kl of 0.21" in judged(logits, flipped, Tolerance(kl=0.1)).problem
    assert "top1 of 0.5" in judged(logits, flipped, Tolerance(top1=0.9)).problem
    assert judged(logits, flipped, Tolerance(kl=0.3, top1=0.5)).problem is None
    assert judged(logits, flipped).kl is None
    assert "output[1]" in judged((logits, 2.0), (logits, 3.0), Tolerance(kl=1)).problem


@pytest.mark.parametrize(("factor", "said"), [(1.0312, "0.0312"), (1.03002, "0.03002")])
def test_an_error_is_shown_with_the_digits_that_exceed_its_limit(factor, said):
    x = np.arange(1.0, 9.0)
    trial = qsabench.measure(np.copy, lambda x: x * factor, x, tolerance=Tolerance(relative_rmse=0.03))
    assert f"relative_rmse of {said}, over the limit of 0.03." in trial.error


def test_a_near_tie_may_fall_either_way():
    control = mx.array([[10, 10.0625, 0], [10, 11, 0]], mx.bfloat16)
    assert judged(control, control[:, [1, 0, 2]], Tolerance(top1=0)).top1 == 0.5


def test_a_scenario_may_limit_logits():
    assert make_tolerance({"kl": 0.01, "top1": 0.9}, "s.toml") == Tolerance(kl=0.01, top1=0.9)
    with pytest.raises(InputError, match="top1 should be a number from 0 to 1"):
        Tolerance(top1=95)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([[2, 0], [3, 1]], None),
        ([[0, 1], [1, 2]], "output.scores"),
        ([[0, 0], [1, 3]], "1 repeated, first in row [0]"),
        ([[0, 1], [1, -1]], "1 out of range, first in row [1]"),
        ([[0, 4], [1, 3]], "out of range"),
    ],
)
def test_a_selection_is_judged_by_what_it_picks(xp, ids, words):  # noqa: F811
    scores = xp.array(np.float32([[9, 5, 5, 1], [0, 7, 6.99, 7]]))
    problem = judged(*(picked_scores(scores, xp.array(each)) for each in ([[0, 1], [1, 3]], ids))).problem
    assert words in problem if words else problem is None


def test_padding_picks_nothing():
    scores = np.float32([3, 2, -math.inf, -math.inf])
    padded, full, short = (
        picked_scores(scores, np.array(ids), padding=-1)
        for ids in ([0, 1, -1, -1], range(4), [0, -1, -1, -1])
    )
    assert judged(padded, full).problem is None
    assert judged(padded, short).problem


def test_each_output_that_shows_nothing_is_named():
    def outputs(x):
        return {"good": x * 3, "nan": x * math.nan, "none": x[:0], "zero": x * 0, "flags": x > 9}

    found = {each.code: each.message for each in race(outputs, outputs, floats(np, 8)).warnings}
    assert list(found) == ["no_finite_output", "empty_output", "zero_output"]
    for message, name in zip(found.values(), ("nan", "none", "zero"), strict=True):
        assert f" in output.{name}, so" in message


def test_a_view_is_warned_of_whatever_it_costs(xp):  # noqa: F811
    def copied(x):
        return x.T * 1, x[1:] * 1

    x = floats(xp, 8, 8)
    assert codes(race(copied, lambda x: (x.T, x[1:]), x, ms=2)) == ["near_empty"]
    assert codes(race(copied, lambda x: (x.T, x[1:] * 1), x, ms=2)) == []
    assert codes(race(lambda x: x.T, lambda x: x.T, x, ms=2)) == []


def test_a_view_beside_a_length_is_warned_of(xp):  # noqa: F811
    x = floats(xp, 256, 256)
    assert "near_empty" in codes(race(lambda x: (x.T * 1, len(x)), lambda x: (x.T, len(x)), x))


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("tolerance", [None, Tolerance(relative_rmse=0.01)])
@pytest.mark.parametrize(
    ("factor", "offset", "status"), [(1.001, 0, "ok"), (1, 1, "mismatch"), (2, 0, "mismatch")]
)
def test_a_score_and_an_id_are_judged_apart(kind, tolerance, factor, offset, status):
    def top(factor, offset):
        return lambda x: kind([factor * x.max().item(), 100_000 + x.argmax().item() + offset])

    x = floats(mx, 8).astype(mx.bfloat16)
    assert race(top(1, 0), top(factor, offset), x, tolerance=tolerance).status == status


@pytest.mark.parametrize(
    ("control", "candidate", "status"),
    [
        (namedtuple("Top", "score id")(0.5, 7), (0.5, 7), "ok"),
        (namedtuple("Range", "low high")(0.5, 0.7), [0.5, 0.7], "ok"),
        ((0.5, 7), (np.float32(0.5), np.int64(7)), "ok"),
        ((np.float32(0.5), np.int64(7)), (0.5000001, 7), "ok"),
        ((np.float32(0.5), np.int64(10**7)), (0.5, 10**7 + 1), "mismatch"),
        ([0, 0.5, 0.7], [1e-9, 0.5, 0.7], "ok"),
        ([1e-9, 0.5, 0.7], [0, 0.5, 0.7], "ok"),
        ([0, 0.5, 0.7], [0.1, 0.5, 0.7], "mismatch"),
        ([0, 0.5, 0.7], [float("nan"), 0.5, 0.7], "mismatch"),
        ([*[0.5] * 99, 10**7], [*[0.5] * 99, 10**7 + 1], "mismatch"),
    ],
)
def test_numbers_agree_by_value_whatever_holds_them(control, candidate, status):
    trial = race(lambda x: (x + 1, control), lambda x: (x + 1, candidate), floats(mx, 8))
    assert trial.status == status


@pytest.mark.parametrize(("factor", "status"), [(1 + 1e-7, "ok"), (1.001, "mismatch")])
def test_a_loss_from_ids_has_the_precision_of_its_weights(factor, status):
    table = floats(mx, 8)
    trial = qsabench.measure(
        lambda ids: table[ids].sum().item(),
        lambda ids: table[ids].sum().item() * factor,
        mx.arange(4),
        **QUICK,
    )
    assert trial.status == status


@pytest.mark.parametrize(("factor", "status"), [(-1, "mismatch"), (1.05, "mismatch"), (1 + 1e-6, "ok")])
def test_a_relative_limit_that_a_mask_outweighs_hides_no_error(factor, status):
    def masked(factor):
        return lambda x: np.where(np.tri(32), x * factor, -1e9)

    trial = race(masked(1), masked(factor), floats(np, 32, 32), tolerance=Tolerance(relative_rmse=1e-6))
    assert trial.status == status and (status == "ok" or "such as a mask" in trial.error)


def test_a_rare_wrong_answer_of_a_cheap_candidate_is_found():
    calls = itertools.count(1)
    trial = race(
        triple, lambda x: x * (3 + (next(calls) % 250 == 0)), floats(np, 8), ms=0.1, blocks=None, repeats=1
    )
    assert trial.status == "mismatch"


def test_a_call_that_now_and_then_leaves_its_buffer_alone_is_found():
    calls, out = itertools.count(1), np.zeros(8, np.float32)
    trial = race(triple, lambda x: np.multiply(x, 3, out=out) if next(calls) % 60 else out, floats(np, 8))
    assert trial.status == "mismatch"


def test_a_race_refuses_an_option_that_leans_on_anothers_buffer():
    out = np.zeros(8, int)

    def writing(count):
        return lambda x: (np.multiply(x[:count], 3, out=out[:count]), out)[1]

    control = Fastest({"plain": triple, "whole": writing(8), "part": writing(7)})
    trial = qsabench.measure(control, triple, np.array([3, 1, 4, 0, 5, 9, 2, 6]), **QUICK)
    assert (trial.status, "'part'" in trial.error, trial.worst.index) == ("mismatch", True, [7])


def test_a_buffer_whose_rest_was_prepared_is_honest():
    cache, token = floats(np, 7), floats(np, 1)
    out = np.concatenate([cache, [0]], dtype=np.float32)

    def append(_, token):
        out[7:] = token
        return out

    assert race(lambda *parts: np.concatenate(parts), append, cache, token).status == "ok"


def test_a_mask_is_compared_and_what_it_hides_is_not():
    control = np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0])
    assert judged(control, np.ma.array([1.0, 9.0, 3.0], mask=[0, 1, 0])).problem is None
    for mask in ([0, 0, 1], [0, 1, 1], False):
        assert judged(control, np.ma.array(control.data, mask=mask)).problem
    assert judged(np.ma.array([1.0]), np.ones(1)).problem is None


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["coo", "csr", "quantized", "nested"])
def test_torchs_other_layouts_are_inputs_and_outputs(kind):
    torch = pytest.importorskip("torch")
    make = {
        "coo": torch.Tensor.to_sparse,
        "csr": torch.Tensor.to_sparse_csr,
        "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    }[kind]
    x = torch.eye(4) * 1.5
    assert qsabench.measure(torch.clone, torch.clone, make(x), **QUICK).status == "ok"
    assert qsabench.measure(make, lambda x: make(x.flip(0)), x, **QUICK).status == "mismatch"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_a_side_may_hold_a_sparse_tensor_and_store_one(layout):
    torch = pytest.importorskip("torch")
    dense, x = torch.eye(8) * 1.5, torch.linspace(1, 2, 32).reshape(8, 4)
    held = [getattr(dense, layout)()]

    def storing(x):
        held[0] = getattr(dense, layout)()
        return held[0] @ x

    for control in (lambda x: held[0] @ x, storing):
        assert qsabench.measure(control, lambda x: dense @ x, x, **QUICK).status == "ok"
        assert qsabench.measure(control, lambda x: dense @ x + 1e-3, x, **QUICK).status == "mismatch"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sparse_tensor_weighs_what_its_values_do():
    torch = pytest.importorskip("torch")
    x = torch.block_diag(torch.ones(4, 4), torch.zeros(4, 4))
    kinds = x.to_sparse(), x.to_sparse_csr(), x.to_sparse_bsr((2, 2)), x.to_sparse(1), x
    assert [qsabench.arrays.bytes_of([each]) for each in kinds] == [64, 64, 64, 128, 256]


def test_what_has_no_comparable_values_is_invalid():
    torch = pytest.importorskip("torch")
    meta = qsabench.measure(triple, triple, torch.ones(3, device="meta"), **QUICK)
    assert (meta.status, "MetaTensor" in meta.error) == ("invalid", True)
    matrix = sparse.eye_array(3, format="csr")
    assert qsabench.measure(triple, lambda x: x * 4, matrix, **QUICK).status == "mismatch"
    assert qsabench.measure(triple, triple, np.ones(3), view=lambda y: matrix @ y, **QUICK).status == "ok"


def test_assertions():
    fast, slow = (race(triple, triple, floats(np, 8), ms=ms) for ms in (0.5, 2))
    wrong = race(triple, abs, floats(np, 8))
    fast.assert_faster(by=1.9)
    fast.assert_not_slower()
    for call, words in [
        (lambda: fast.assert_faster(by=2.1), r"at least 2.1x as fast.\nb/c: faster, 2.000x"),
        (slow.assert_faster, "slower, 0.500x"),
        (slow.assert_not_slower, "slower, 0.500x"),
        (wrong.assert_faster, "mismatch. output has"),
        (wrong.assert_not_slower, "mismatch. output has"),
    ]:
        with pytest.raises(AssertionError, match=words):
            call()
    with pytest.raises(ValueError, match="at least 1"):
        fast.assert_faster(by=0.1)
    assert len(repr(fast)) < 100


def test_one_saved_trial_is_reported_with_its_accuracy(cli):
    trial = race(narrow, wide, TERMS, reference=truth, tolerance=Tolerance(top1=0))
    path = cli.write("trial.json", trial.model_dump_json())
    assert json.loads(qsabench.read_result(path).trials[0].model_dump_json()) == json.loads(path.read_text())
    table = cli("report", path).stdout
    assert all(title in table for title in ("faster", "ref error", "KL", "top-1"))
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize("factor", [8, 0.5, -1])
def test_a_reference_that_the_control_is_far_from_is_a_mistake(factor):
    trial = race(triple, lambda x: x * 0, floats(np, 8, 8), reference=lambda x: x * 3.0 * factor)
    assert (trial.status, "far from the reference" in trial.error) == ("invalid", True)


@pytest.mark.parametrize(
    ("atol", "rtol", "passes"), [(0.11, None, True), (0.09, None, False), (0.05, 0.06, True)]
)
def test_atol_and_rtol_bound_each_element(atol, rtol, passes):
    control, candidate = np.float32([1, 100]), np.float32([1.1, 100.1])
    assert np.allclose(candidate, control, rtol or 0, atol) == passes
    assert (judged(control, candidate, Tolerance(atol=atol, rtol=rtol)).problem is None) == passes


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.01, "mismatch")])
def test_the_controls_own_sensitivity_sets_the_limit(factor, status):
    weights = [floats(np, 32, 32 + layer)[:, :32] for layer in range(12)]

    def network(x, dtype=np.float32):
        for weight in weights:
            x = np.tanh(x.astype(dtype) @ weight / 2)
        return x.astype(np.float32)

    x, before = floats(np, 8, 32), [weight.copy() for weight in weights]
    assert judged(network(x), network(x, np.float64)).problem
    assert race(network, lambda x: network(x, np.float64) * np.float32(factor), x).status == status
    assert all(map(np.array_equal, weights, before))


def test_an_output_that_cancels_is_rounding_and_a_small_error_names_the_reference():
    def centred(x):
        return (x - x.mean(-1, keepdims=True)).mean(-1).astype(np.float32)

    x = floats(np, 16, 300)
    assert race(centred, lambda x: centred(x.astype(np.float64)), x).status == "ok"
    assert "`reference=`" in race(triple, lambda x: x * np.float32(3.001), x).error
    assert "`reference=`" not in race(triple, lambda x: x * 4, x).error


@pytest.mark.parametrize("when", ["call", "once", "build", "both sides"])
def test_a_candidate_may_not_change_a_setting_for_its_control(when):
    calls, before = itertools.count(), np.geterr()

    def setting(mode, is_due=lambda: True):
        return lambda x: (is_due() and np.seterr(under=mode), triple(x))[1]

    candidate = {
        "once": setting("warn", lambda: not next(calls)),
        "build": qsabench.Deferred(lambda _: (np.seterr(under="warn"), lambda x: x * 3)[1]),
    }.get(when, setting("warn"))
    with np.errstate():
        trial = qsabench.measure(
            setting("ignore") if when == "both sides" else triple, candidate, TERMS, **QUICK
        )
        assert trial.status == ("ok" if when == "both sides" else "invalid")
        assert when == "both sides" or ("seterr" in trial.error and np.geterr() == before)


def test_weights_that_a_rounding_step_cannot_move_are_not_read(monkeypatch):
    """8-bit weights are moved on the host, which takes minutes for a video block's."""
    torch, moved, jittered = pytest.importorskip("torch"), set(), probes._jittered
    monkeypatch.setattr(probes, "_jittered", lambda x, *rest: moved.add(x.dtype) or jittered(x, *rest))
    x = torch.linspace(0.1, 2, 64).bfloat16()
    codes, scales = x.to(torch.float8_e4m3fn), x.float()

    def layer(x):
        return x * (codes.float() * scales).bfloat16()

    assert qsabench.measure(layer, lambda x: layer(x) * 1.5, x, **QUICK).status == "mismatch"
    assert moved == {torch.bfloat16, torch.float32}
