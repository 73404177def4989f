"""The stored projections pass rounding, and fail faults."""

import mlx.core as mx
import numpy as np
import pytest

from qsabench import Tolerance
from qsabench.arrays import adapter, chunks
from qsabench.arrays.walk import Place, Role
from qsabench.checks import projection
from qsabench.result.projections import output_fault
from qsabench.result.trial import Arm

X = np.random.default_rng(0).normal(size=(40, 300)).astype(np.float32)


def placed(outputs):
    roles = {name: Role.STATE if name.startswith("state") else Role.OUTPUT for name in outputs}
    return {Place(role, name.removeprefix(role.value)): outputs[name] for name, role in roles.items()}


def arm(outputs, tolerance=None, **fields):
    outputs = outputs if isinstance(outputs, dict) else {"output": outputs}
    made = Arm(projections=projection.projections(placed(outputs), tolerance), **fields)
    return Arm.model_validate_json(made.model_dump_json())


def fault(base, head, tolerance=None, one_device=True, **fields):
    return output_fault(arm(base, tolerance, **fields), arm(head), one_device)


def changed(array, place, value):
    copy = array.copy()
    copy[place] = value
    return copy


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32])
@pytest.mark.parametrize("seed", range(8))
def test_honest_reorderings_pass(dtype, seed):
    shape = [(4, 64), (33, 128), (1, 256), (200, 32)][seed % 4]
    x, y, w = (mx.random.normal(shape, key=mx.random.key(3 * seed + n)).astype(dtype) for n in range(3))
    wide = x.astype(mx.float32)
    half = shape[1] // 2
    pairs = [
        ((x + y) + w, x + (y + w)),
        (x * mx.sigmoid(x) * y, (wide * mx.sigmoid(wide) * y).astype(dtype)),
        (mx.softmax(x, -1, precise=True), mx.exp(x) / mx.exp(wide).sum(-1, keepdims=True).astype(dtype)),
        (
            x * mx.rsqrt((x * x).astype(mx.float32).mean(-1, keepdims=True)).astype(dtype),
            mx.fast.rms_norm(x, None, 0),
        ),
        (x.T @ y, x[::-1].T @ y[::-1]),
        (x[:, :half] * y[:, half:] - w[:, :half], (wide[:, :half] * y[:, half:] - w[:, :half]).astype(dtype)),
    ]
    assert [fault(*pair) for pair in pairs] == [None] * len(pairs)
    assert all(fault(first, (second * 1.1).astype(dtype)) for first, second in pairs)


@pytest.mark.parametrize("size", [1, 2, 7, 1021, 2042, 12000])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e6, 1e37])
def test_errors_of_any_form_are_sized_rightly(size, scale):
    x = X.reshape(-1)[:size] * np.float32(scale)
    norm, noise = np.linalg.norm(x.astype(np.float64)), np.random.default_rng(size).normal(size=size)
    for form in (noise, np.ones(size), x.astype(np.float64), np.eye(1, size, size // 2)[0]):
        error = form / np.linalg.norm(form) * norm
        assert not fault(x, (x + 0.9e-5 * error).astype(np.float32))
        assert fault(x, (x + 1e-4 * error).astype(np.float32))


@pytest.mark.parametrize(
    "wrong", [-X, X[::-1], X[:, ::-1], X.T, X.astype(np.float64), 0 * X, np.roll(X, 1021)]
)
def test_faults_that_keep_the_norm_or_the_values_fail(wrong):
    assert fault(X, wrong)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, np.nan])
def test_a_mask_hides_no_fault(mask):
    def masked(x, diagonal=0):
        return np.where(np.tri(*x.shape, diagonal, bool), x, np.float32(mask))

    assert not fault(masked(X), masked(np.nextafter(X, 9)))
    assert fault(masked(X), masked(X * np.float32(1.001))) and fault(masked(X), masked(X, 1))
    assert fault(masked(X), masked(X * np.float32(1e4)))


def test_large_values_are_not_taken_for_a_mask():
    large = np.maximum(X, 0) * np.float32(1e5)
    assert not fault(large, np.where(large > 0, large + np.float32(0.3), 0))


def test_one_stray_nan_or_a_flipped_infinity_fails():
    assert "NaN" in fault(X, changed(X, (3, 4), np.nan))
    assert "NaN" in fault(changed(X, (3, 4), np.inf), changed(X, (3, 4), -np.inf))


def test_integers_and_constants_must_be_equal_unless_the_tolerance_says_otherwise():
    ids = np.arange(5000) + 2**40
    off = changed(ids, 9, ids[9] + 1)
    assert fault(ids, off) and not fault(ids, ids.copy())
    assert not output_fault(*(arm(each, Tolerance(max_abs=1)) for each in (ids, off)), True)
    assert fault({"output[0]": X, "output[1]": "a"}, {"output[0]": X, "output[1]": "b"})
    assert fault({"a": X, "b": ids}, {"a": X, "b": off}, Tolerance(relative_rmse=0.1))


@pytest.mark.parametrize(
    ("tolerance", "allowed", "refused"),
    [
        (Tolerance(relative_rmse=0.02), 1.019, 1.2),
        (Tolerance(max_abs=0.05), 1.01, 1.5),
        (Tolerance(scale=100), 1.0009, 1.01),
        (Tolerance(kl=0.01), 1.1, -1),
        (Tolerance(relative_rmse=np.inf, max_abs=0.05), 1.01, 1.5),
    ],
)
def test_the_base_s_tolerance_holds(tolerance, allowed, refused):
    assert not fault(X, X * np.float32(allowed), tolerance) and fault(X, X * np.float32(refused), tolerance)
    assert output_fault(arm(X), arm(X * np.float32(allowed), tolerance), True)


@pytest.mark.parametrize("of_head", [Tolerance.exact(), None])
def test_an_exact_tolerance_allows_no_rounding(of_head):
    assert output_fault(arm(X, Tolerance.exact()), arm(X * np.float32(1 + 2e-7), of_head), True)


def test_a_reference_and_another_device_allow_more():
    near = X * np.float32(1.002)
    assert fault(X, near) and not fault(X, near, reference_error=0.001)
    assert not fault(X, near, one_device=False) and fault(X, -X, one_device=False)


def test_many_outputs_share_projections_and_none_may_go():
    outputs = {f"output[{n}]": X[n % 40] + n for n in range(300)}
    assert len(arm(outputs).projections) <= 32
    assert "output[150] to output[159]" in fault(outputs, outputs | {"output[155]": -X[0]})
    assert "only the base has output.b" in fault({".a": X, ".b": X}, {".a": X})


def test_a_state_is_compared_unless_it_is_laid_out_anew():
    base = {"output": X, "state.k": X}
    assert fault(base, base | {"state.k": -X}) and not fault(base, base | {"state.k": X.T})
    assert not fault(base, {"output": X, "step 2 output": X})


def test_empty_zero_and_complex_outputs():
    assert not fault(X[:0], X[:0]) and not fault(0 * X, 0 * X) and "zero" in fault(0 * X, X)
    assert fault(X + 1j * X, X - 1j * X) and not fault(np.array(1e300), np.array(1e300))


@pytest.mark.parametrize("module", ["mlx.core", "torch"])
def test_a_device_gives_the_host_s_sums_however_it_cuts_the_array(module, monkeypatch):
    xp = pytest.importorskip(module)
    values = changed(changed(X, (1, slice(9)), -1e9), (2, 2), np.inf)
    on_host = arm(values)
    monkeypatch.setattr(projection, "library_for", lambda arrays: adapter(module))
    monkeypatch.setattr(chunks, "DEVICE_PIECE", 2500)
    on_device = arm(xp.asarray(values))
    assert on_device.projections[0].unmasked and not output_fault(on_host, on_device, True)
