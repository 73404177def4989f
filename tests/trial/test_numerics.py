import math
import tracemalloc
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from qsabench import Tolerance
from qsabench.arrays import adapter, chunks
from qsabench.arrays.walk import output_leaves
from qsabench.checks.difference import difference
from qsabench.checks.numerics import compare

INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
FLOATS = ["bfloat16", "float16", "float32", "float64", "complex64"]
# The second takes a GPU's path on any machine.
LIBRARIES = ["mlx", "mlx as on a GPU", "numpy", "torch"]
# A norm from a few float32 roundings of each term.
FLOAT32_NORMS = 1e-6


def judged(control, candidate, tolerance=None):
    return compare(output_leaves(control), output_leaves(candidate), tolerance)


def made(library, values, dtype):
    """`values` in a library. Those for bfloat16 are float32 whose low halves are zero."""
    if library.startswith("mlx"):
        target = mx.bool_ if dtype == "bool" else getattr(mx, dtype)
        return mx.array(values, dtype=target)
    if library == "torch":
        torch = pytest.importorskip("torch")
        return torch.from_numpy(values.copy()).to(getattr(torch, dtype))
    if dtype == "bfloat16":
        return np.asarray(values.view(np.uint32) >> 16).astype(np.uint16).view("V2")
    return values


@st.composite
def pairs(draw, dtype, **elements):
    """Two arrays of one shape that share some of their elements."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=5))
    host = np.dtype("float32" if dtype == "bfloat16" else dtype)
    a, b = (draw(arrays.arrays(host, shape, elements=elements)) for _ in range(2))
    b = np.where(draw(arrays.arrays(bool, shape)), a, b)
    if dtype == "bfloat16":
        return [np.asarray(x.view(np.uint32) & 0xFFFF0000).view(np.float32) for x in (a, b)]
    return a, b


def judged_in_pieces(library, a, b, dtype):
    """The numerics, and whether they were computed in float32, as on MLX's GPUs, which have nothing wider."""
    sides = [made(library, x, dtype) for x in (a, b)]
    pretended = mock.patch.object(type(adapter("mlx.core")), "is_on_gpu", lambda *_: dtype != "float64")
    with small_pieces(), pretended if library.endswith("GPU") else nullcontext():
        return judged(*sides), library.startswith("mlx") and chunks.library_for(sides) is not chunks.HOST


def small_pieces():
    return mock.patch.multiple(chunks, HOST_PIECE=7, DEVICE_PIECE=7)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", FLOATS)
# Hypothesis draws float16 by discarding wider floats, and on some versions it then complains of that.
@settings(max_examples=30, suppress_health_check=[HealthCheck.filter_too_much])
@given(data=st.data())
def test_floats_agree_with_float64_numpy(library, dtype, data):
    bounds = {"min_value": -1e100, "max_value": 1e100} if dtype == "float64" else {}
    if mx.metal.is_available():
        bounds["allow_subnormal"] = False  # An Apple GPU flushes them to zero.
    a, b = data.draw(pairs(dtype, allow_nan=False, allow_infinity=False, **bounds))
    found, in_float32 = judged_in_pieces(library, a, b, dtype)
    a, b = (x.astype(np.result_type(x, np.float64)) for x in (a, b))
    error = np.abs(a - b)
    # float32 cannot rank errors that agree in 24 bits, but the one that it picks is reported exactly.
    assert found.max_abs in error.ravel()
    assert found.max_abs >= error.max() * (1 - 2**-23 * in_float32)
    assert found.equal_fraction == np.mean(a == b)
    if error.any():
        at_worst = error[tuple(found.worst.index)]
        assert at_worst > 0 if "local size" in (found.problem or "") else at_worst == found.max_abs
        norm = math.hypot(*np.abs(a).ravel())
        expected = math.hypot(*error.ravel()) / norm if norm else math.inf
        if norm == 0 or norm > 1e-300:
            assert (found.relative_rmse or 0) == pytest.approx(
                expected if expected < math.inf else 0, rel=FLOAT32_NORMS if in_float32 else 1e-9
            )
    else:
        assert (found.problem, found.relative_rmse, found.worst) == (None, 0, None)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", INTEGERS)
@settings(max_examples=15)
@given(data=st.data())
def test_integers_agree_with_exact_arithmetic(library, dtype, data):
    a, b = data.draw(pairs(dtype))
    found, in_float32 = judged_in_pieces(library, a, b, dtype)
    left, right = a.ravel().tolist(), b.ravel().tolist()
    errors = [abs(x - y) for x, y in zip(left, right, strict=True)]
    assert found.max_abs == float(max(errors))
    assert found.equal_fraction == errors.count(0) / len(errors)
    assert (found.problem is None) == (left == right)
    if any(left):
        expected = math.sqrt(Fraction(sum(e * e for e in errors), sum(x * x for x in left)))
        assert found.relative_rmse == pytest.approx(expected, rel=FLOAT32_NORMS if in_float32 else 1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "bool", "int8", "int64", "uint64"])
@settings(max_examples=30)
@given(data=st.data())
def test_the_devices_way_agrees_with_the_hosts(dtype, data):
    a, b = (made("mlx", x, dtype) for x in data.draw(pairs(dtype, allow_subnormal=False)))
    with small_pieces():
        device, host = difference(a, b, adapter("mlx.core")), difference(a, b, chunks.HOST)
    for name in ("count", "equal", "equal_bits", "stray_non_finite"):
        assert getattr(device, name) == getattr(host, name)
    for name in ("max_abs", "largest", "relative_rmse"):
        assert getattr(device, name) == pytest.approx(getattr(host, name), rel=1e-5)


@pytest.mark.parametrize("library", ["numpy", "mlx.core"])
def test_one_wrong_element_among_twenty_million(library):
    control = mx.ones((4000, 5000))
    candidate = mx.array(control)
    candidate[3999, 17] = 1.5
    found = difference(control, candidate, adapter(library))
    assert (found.count, found.count - found.equal) == (20_000_000, 1)
    assert (found.max_abs, found.worst_at) == (0.5, 3999 * 5000 + 17)
    assert found.relative_rmse == pytest.approx(0.5 / math.sqrt(2e7), rel=1e-6)


def test_a_large_strided_output_is_checked_in_little_memory():
    control = np.ones((5000, 4000), np.float32).T
    candidate = control.copy(order="K")
    candidate[7, 4321] = 1.01
    tracemalloc.start()
    try:
        found = judged(control, candidate)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < control.nbytes / 3
    assert found.equal_fraction == 1 - 1 / 20_000_000
    assert found.relative_rmse < 1e-5
    assert "max_abs" in found.problem
    assert found.worst.index == [7, 4321]


def test_float16_outliers_are_widened_before_they_are_squared():
    control = mx.full(100, 4640, mx.float16)
    assert judged(control, control + 4).relative_rmse == pytest.approx(4 / 4640)


@pytest.mark.parametrize("size", [1e-310, 1e-200, 1e200, 1.7e308])
def test_the_ends_of_float64_neither_vanish_nor_overflow(size):
    control = np.full(100, size)
    found = judged(control, control / 2, Tolerance(relative_rmse=0.1))
    assert found.relative_rmse == pytest.approx(0.5)
    assert found.problem


def test_float64_is_not_narrowed():
    assert judged(np.ones(3), np.ones(3) + 1e-10).problem


def test_a_long_double_is_held_to_float64s_limits():
    control = np.ones(3, np.longdouble)
    assert judged(control, control * 1.001).problem
    assert judged(control, control + 0, Tolerance.exact()).problem is None


def test_float8_is_compared_by_value():
    torch = pytest.importorskip("torch")
    control, candidate = (torch.tensor([448.0, x]).to(torch.float8_e4m3fn) for x in (1.0, 1.125))
    assert judged(control, candidate).max_abs == 0.125


def test_zeros_do_not_pass_for_tiny_outputs():
    found = judged(mx.full(8, 1e-20), mx.zeros(8))
    assert (found.relative_rmse, bool(found.problem)) == (1, True)


@pytest.mark.parametrize("stray", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tolerance", [None, Tolerance(max_abs=math.inf), Tolerance(equal_fraction=0)])
def test_a_stray_nan_or_infinity_fails_every_tolerance(stray, tolerance):
    found = judged(mx.array([0.0, 1.0, 2.0]), mx.array([9.0, stray, 2.0]), tolerance)
    assert "NaN or infinite" in found.problem
    assert (found.max_abs, found.relative_rmse) == (None, None)
    assert (found.worst.index, found.worst.candidate) == ([1], str(stray))


def test_nan_and_infinity_in_the_same_places_are_equal_and_hide_nothing():
    control = mx.array([math.nan, -math.inf, 1.0])
    assert judged(control, control * 1).equal_fraction == 1
    assert judged(control, control * 2).max_abs == 1
    assert "NaN or infinite" in judged(control, mx.abs(control)).problem


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.complex64])
def test_exact_means_the_bits(dtype):
    zero, negative = (mx.array([1.0, x]).astype(dtype) for x in (0.0, -0.0))
    assert judged(zero, negative).problem is None
    assert "other bits in 1 of 2" in judged(zero, negative, Tolerance.exact()).problem


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (mx.ones((4, 1)), "float32 [4, 1] in place of float32 [4]"),
        (mx.ones(4, mx.float16), "float16 [4] in place of float32 [4]"),
        ((mx.ones(4),), "output[0] in place of output"),
    ],
)
def test_nothing_is_broadcast_cast_or_unwrapped(candidate, words):
    assert words in judged(mx.ones(4), candidate).problem


def test_the_worst_of_nested_outputs_is_named():
    @dataclass
    class Out:
        scores: object
        extra: object

    def outputs(wrong):
        return Out(mx.full(2, 1e6) + wrong, {"ids": [np.array([1, 2 + wrong]), None], "kind": "top"})

    found = judged(outputs(0), outputs(1))
    assert found.problem.startswith("output.extra.ids[0] differs in 1 of 2")
    assert (found.worst.control, found.worst.candidate, found.equal_fraction) == (2, 3, 0.25)


def test_keys_that_print_alike_are_all_compared():
    def outputs(x):
        return {1: np.array([x]), "1": np.ones(1), "a": {"b": np.array([x])}, "a.b": np.ones(1)}

    assert judged(outputs(1.0), outputs(2.0)).equal_fraction == 0.5


def test_libraries_can_be_mixed():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6, dtype=torch.bfloat16, requires_grad=True).reshape(2, 3).T
    assert judged(mx.arange(6).astype(mx.bfloat16).reshape(2, 3).T, tensor, Tolerance.exact()).problem is None


def test_empty_outputs_are_equal():
    found = judged(mx.zeros((0, 3)), mx.zeros((0, 3)))
    assert (found.problem, found.max_abs, found.equal_fraction) == (None, 0, 1)


@pytest.mark.parametrize(
    ("dtype", "inside", "outside"),
    [(mx.float32, 5e-6, 2e-5), (mx.float16, 2**-10, 2**-8), (mx.bfloat16, 2**-7, 2**-5)],
)
def test_the_default_is_a_few_rounding_steps(dtype, inside, outside):
    control = mx.ones(64, dtype)
    assert judged(control, control + inside).problem is None
    assert "relative_rmse" in judged(control, control + outside).problem


@pytest.mark.parametrize(
    ("limits", "broken"),
    [
        ({"max_abs": 1}, None),
        ({"max_abs": 0.9}, "max_abs"),
        ({"relative_rmse": 0.5}, None),
        ({"relative_rmse": 0.4, "max_abs": 1}, "relative_rmse"),
        ({"equal_fraction": 0.75}, None),
        ({"equal_fraction": 0.8}, "equal_fraction"),
    ],
)
@pytest.mark.parametrize("dtype", [mx.float32, mx.int32])
def test_only_the_named_limits_apply(limits, broken, dtype):
    problem = judged(mx.ones(4, dtype), mx.array([1, 1, 1, 2], dtype), Tolerance(**limits)).problem
    assert broken in problem if broken else problem is None
