"""The default tolerance: nothing large buys slack for the rest of an output, and honest rounding passes."""

import math
import tracemalloc
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from qsabench import Tolerance, load_capture
from qsabench.arrays import adapter
from qsabench.arrays.chunks import HOST
from qsabench.checks.local import local_error
from qsabench.checks.precision import precision_of
from tests.jobs.scripted import Machine
from tests.trial.test_numerics import judged

torch = pytest.importorskip("torch")
rates = pytest.importorskip("benchmarks.tolerance_rates")
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
ROW, COLUMN = np.ogrid[:48, :64]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trial(control, candidate, *inputs, **options):
    return Machine().trial(control, candidate, *inputs, blocks=1, warmup=0, repeats=1, **options)


@pytest.mark.parametrize("dtype", rates.DTYPES)
@pytest.mark.parametrize("plant", rates.PLANTS)
@pytest.mark.sweep
def test_a_planted_error_is_found(plant, dtype):
    assert [seed for seed in range(6) if not rates.is_found(plant, dtype, seed)] == []


@pytest.mark.parametrize(("plant", "seed"), [("element", 45), ("row", 73), ("tile", 6)])
def test_one_huge_element_that_cancels_excuses_no_other(plant, seed):
    assert rates.is_found(plant, "bfloat16", seed)


@pytest.mark.parametrize("dtype", rates.DTYPES)
@pytest.mark.parametrize("operation", rates.REORDERINGS)
@pytest.mark.sweep
def test_another_order_passes(operation, dtype):
    assert [seed for seed in range(4) if not rates.is_passed(operation, dtype, seed)] == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("large", [[5], [0, 9, 30], [*range(20), 25, 28]], ids=len)
def test_values_that_are_nearly_equal_are_not_sized_by_a_few_masks(dtype, large):
    right = 9 + normal(40) / 100
    right[large] = -6e4
    wrong = np.where(right > 0, right * 0.6, right)
    assert judged(*(mx.array(each).astype(dtype) for each in (right, wrong))).problem


LARGE = {
    "one outlier": (ROW == 40) & (COLUMN == 9),
    "a row": (ROW == 40) & (COLUMN >= 0),
    "most rows": (ROW > 8) & (COLUMN >= 0),
    "a channel": (ROW >= 0) & (COLUMN == 9),
    "most channels": (ROW >= 0) & (COLUMN > 8),
}
MASKS = {
    "causal": COLUMN > ROW,
    "nearly all": (COLUMN != ROW) & (COLUMN != 2),
    "every other": (ROW + COLUMN) % 2 == 0,
    "whole rows": (ROW > 5) & (COLUMN >= 0),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(48, 64), (2, 24, 64), (1, 48, 64, 1)], ids=str)
@pytest.mark.parametrize("kind", [*LARGE, *MASKS])
def test_one_wrong_element_is_found_and_named(kind, shape, dtype):
    values = normal(48, 64)
    values = (
        np.where(LARGE[kind], values * 3000, values) if kind in LARGE else np.where(MASKS[kind], -3e4, values)
    )
    wrong = values + 2 * ((ROW == 5) & (COLUMN == 2))
    found = judged(*(mx.array(x).astype(dtype).reshape(shape) for x in (values, wrong)))
    assert found.problem
    assert np.ravel_multi_index(found.worst.index, shape) == 5 * 64 + 2


def test_masks_do_not_thin_out_an_error_that_is_everywhere_else():
    def scores(factor):
        return lambda x: mx.where(mx.array(COLUMN > ROW // 4), -1e4, x * factor).astype(mx.bfloat16)

    assert "rms error" in trial(scores(1), scores(1.04), mx.array(normal(48, 64))).error


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_attention_sink_does_not_hide_the_other_probabilities(dtype):
    logits = mx.array(normal(48, 64) + 10 * (COLUMN == 0)).astype(dtype)

    def stock(x):
        return mx.softmax(x, -1, precise=True)

    def by_hand(x):
        weights = mx.exp(x - x.max(-1, keepdims=True))
        return (weights / weights.astype(mx.float32).sum(-1, keepdims=True)).astype(dtype)

    assert trial(stock, by_hand, logits).status == "ok"
    assert trial(stock, lambda x: stock(x) * (x > 5), logits).status == "mismatch"


def softmax_gradient(order):
    def gradient(p, g):
        return p * (g - (p * g)[:, ::order].cumsum(-1)[:, -1:])

    return gradient


def test_what_cancels_is_judged_by_the_size_of_its_terms():
    peaked = np.exp(normal(48, 64) * np.linspace(1, 30, 48, dtype=np.float32)[:, None] / 2)
    tone = np.sin(np.arange(256, dtype=np.float32) * np.float32(math.pi / 8))
    for control, candidate, *inputs in [
        (
            softmax_gradient(1),
            softmax_gradient(-1),
            peaked / peaked.sum(-1, keepdims=True),
            normal(48, 64, seed=1),
        ),
        (
            np.fft.fft,
            lambda x: np.fft.fft(x.astype(np.float64)).astype(np.complex64) + np.float32(1e-6),
            tone,
        ),
    ]:
        assert "local size" in judged(control(*inputs), candidate(*inputs)).problem
        before = [each.copy() for each in inputs]
        assert trial(control, candidate, *inputs).status == "ok"
        assert all(map(np.array_equal, inputs, before))


def test_a_mask_of_floats_is_not_moved_to_find_the_terms():
    def scores(sign):
        return lambda x, keep: np.where(keep == 1, sign * x, np.float32(-1e9))

    keep = (COLUMN <= ROW).astype(np.float32)
    assert trial(scores(1), scores(-1), normal(48, 64), keep).status == "mismatch"


def test_zeros_and_the_smallest_numbers_may_be_rounded():
    relu = np.maximum(normal(48, 64), 0) * (ROW != 3)
    assert judged(relu, relu + np.float32(1e-7)).problem is None
    tail = np.float16([1, *[3e-7] * 63])
    assert judged(tail, np.float16([1, *[3.6e-7] * 63])).problem is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpus_roundings_pass_on_real_activations(dtype):
    capture = load_capture("sample")
    q, k, v = (torch.tensor(np.array(capture[name][:, 0].astype(mx.float32))).to(dtype) for name in "qkv")
    future = torch.ones(len(q), len(q)).triu(1) > 0

    def unfused(q, k, v):
        logits = ((q.float() @ k.float().T).to(dtype) / 8).float().masked_fill(future, -math.inf)
        return (logits.softmax(-1).to(dtype).float() @ v.float()).to(dtype)

    def flash(q, k, v):
        logits = (q.float() @ k.float().T / 8).masked_fill(future, -math.inf)
        weights = (logits - logits.amax(-1, True)).exp()
        return (weights.to(dtype).float() @ v.float() / weights.sum(-1, True)).to(dtype)

    assert trial(unfused, flash, q, k, v).status == "ok"


@pytest.mark.parametrize("shape", [(), (5, 3), (700,), (3, 20, 9, 16)], ids=str)
@pytest.mark.parametrize(("library", "array"), [("mlx.core", mx.array), ("torch", torch.tensor)])
@pytest.mark.parametrize("piece", [2**18, 300])
def test_the_devices_way_agrees_with_the_hosts(library, array, shape, piece, monkeypatch):
    monkeypatch.setattr("qsabench.arrays.chunks.HOST_PIECE", piece)
    monkeypatch.setattr("qsabench.arrays.chunks.DEVICE_PIECE", 4 * piece)
    a = np.where(normal(*shape, seed=1) > 0.5, np.float32(-math.inf), normal(*shape) ** 3)
    a, b, probe = (array(a + normal(*shape, seed=2) * np.float32(size)) for size in (0, 1e-3, 1e-7))
    device, host = (
        local_error(a, b, precision_of(a), probes=[probe], step=1e-7, library=each)
        for each in (adapter(library), HOST)
    )
    assert (device.worst_at, device.count, device.strays) == (host.worst_at, host.count, 0)
    assert (device.worst, device.rms) == pytest.approx((host.worst, host.rms), rel=1e-4)


@pytest.mark.parametrize("rows", [1, 2**16 - 1, 2**16, 2**17 + 5])
def test_mlx_sorts_no_more_rows_at_once_than_cuda_can_launch(rows):
    values = normal(rows, 3)
    with mock.patch.object(mx, "sort", wraps=mx.sort) as sort:
        np.testing.assert_array_equal(adapter("mlx.core").sort(mx.array(values)), np.sort(values))
    assert max(len(call.args[0]) for call in sort.call_args_list) < 2**16


def test_a_large_output_is_judged_locally_in_little_memory():
    control = np.broadcast_to(normal(1, 4096), (3000, 4096))
    candidate = np.broadcast_to(np.nextafter(control[0], np.float32(9)), control.shape)
    tracemalloc.start()
    try:
        assert judged(control, candidate).problem is None
        assert tracemalloc.get_traced_memory()[1] < control.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("limits", "passes"),
    [
        ({"relative_rmse": 0.1}, False),
        ({"kl": 1}, False),
        ({"max_abs": 1}, True),
        ({"equal_fraction": 0}, True),
    ],
)
def test_only_absolute_limits_loosen_ids_beside_floats(limits, passes):
    def outputs(shift):
        return normal(4, 8), np.arange(5000, 5004) + shift

    assert (judged(outputs(0), outputs(1), Tolerance(**limits)).problem is None) == passes


@pytest.mark.parametrize("wrap", [float, lambda y: [float(y)], lambda y: {"loss": complex(y)}])
@pytest.mark.parametrize(
    ("dtype", "change", "status"),
    [
        ("float16", 1e-3, "ok"),
        ("float32", 1e-6, "ok"),
        ("float32", 1e-3, "mismatch"),
        ("float64", 1e-6, "mismatch"),
    ],
)
def test_a_python_float_has_the_precision_of_the_inputs(wrap, dtype, change, status):
    def total(factor):
        return lambda x, scale: wrap(float(x.sum()) * scale * factor)

    assert trial(total(1), total(1 + change), normal(8).astype(dtype), 0.3).status == status


def test_a_float64_array_keeps_its_own_precision():
    def widened(factor):
        return lambda x: x.sum(dtype=np.float64) * factor

    assert trial(widened(1), widened(1 + 1e-7), normal(8)).status == "mismatch"
