"""The parts of the emulation that the kernels' own tests do not reach."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels.probe import noise
from tests.metal_emulation import EmulationError, emulate, emulated_and_on_device, rules, sources
from tests.metal_emulation.cases import floats


def launcher(name, body, x, outputs, threads, group=64, header="", **options):
    """A call of a kernel that reads `x` and writes `outputs`, a map from names to (shape, dtype)."""
    shapes, dtypes = zip(*outputs.values(), strict=True)
    return lambda: mx.fast.metal_kernel(name, ["x"], list(outputs), body, header, **options)(
        inputs=[x],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        output_shapes=list(shapes),
        output_dtypes=list(dtypes),
    )


def test_narrow_floats_round_as_mlx_does():
    patterns = mx.arange(2**16, dtype=mx.uint32).astype(mx.uint16)
    exact = [floats(patterns.view(dtype)) for dtype in (mx.float16, mx.bfloat16)]
    exact = [values[np.isfinite(values)].astype(np.float64) for values in exact]
    ties = [(values[1:] + values[:-1]) / 2 for values in exact]
    x = mx.array(np.concatenate([*exact, *ties, [65519.9, 65520.0, np.inf, np.nan]]).astype(np.float32))
    body = "const uint i = thread_position_in_grid.x; a[i] = half(x[i]); b[i] = bfloat(x[i]);"
    a, b = emulate(launcher("narrow", body, x, dict.fromkeys("ab", (x.shape, mx.float32)), x.size))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(floats(a), floats(x).astype(np.float16))
    np.testing.assert_array_equal(
        floats(b), floats(x.astype(mx.bfloat16, stream=mx.cpu).astype(mx.float32, mx.cpu))
    )


@emulated_and_on_device
def test_threadgroup_and_device_atomics(run):
    body = """
        threadgroup atomic_uint counts[4];
        const uint member = thread_index_in_threadgroup;
        if (member < 4) atomic_store_explicit(&counts[member], 0u, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_add_explicit(&counts[x[thread_position_in_grid.x]], 1u, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (member < 4) {
          const uint count = atomic_load_explicit(&counts[member], memory_order_relaxed);
          atomic_store_explicit(&y[4 * threadgroup_position_in_grid.x + member], count, memory_order_relaxed);
        }
    """
    x = np.random.default_rng(0).integers(0, 4, 100)
    (y,) = run(launcher("count", body, mx.array(x), {"y": ((2, 4), mx.uint32)}, 100, atomic_outputs=True))
    assert y.tolist() == [np.bincount(part).tolist() for part in (x[:64], x[64:])]


@emulated_and_on_device
def test_simd_operations_and_functions(run):
    body = """
        const uint i = thread_position_in_grid.x;
        const float v = x[i];
        const float results[9] = {
            simd_sum(v), simd_max(v), simd_prefix_exclusive_sum(v), simd_shuffle(v, 3),
            precise::exp(v), exp2(v), fma(v, v, v), rint(v), clamp(abs(v), 0.5f, 1.0f)};
        for (uint j = 0; j < 9; ++j) y[j * x_shape[0] * x_strides[0] + i] = results[j];
    """
    x = noise((4, 32), mx.float32, seed=0)
    (y,) = run(launcher("lanes", body, x, {"y": ((9, 4, 32), mx.float32)}, x.size))
    v = floats(x)
    across = [v.sum(1, keepdims=True), v.max(1, keepdims=True), v.cumsum(1) - v, v[:, 3:4]]
    each = [np.exp(v), np.exp2(v), v * v + v, np.rint(v), np.clip(np.abs(v), 0.5, 1)]
    np.testing.assert_allclose(floats(y), np.broadcast_arrays(*across, *each), rtol=1e-5, atol=1e-5)


@emulated_and_on_device
def test_a_product_of_matrices_can_be_a_factor(run):
    body = """
        simdgroup_float8x8 a, square, cube, zero = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
        simdgroup_load(a, x);
        simdgroup_multiply_accumulate(square, a, a, zero);
        simdgroup_multiply_accumulate(cube, square, a, zero);
        simdgroup_store(cube, y, 8, ulong2(0, 0), true);
    """
    x = np.random.default_rng(0).integers(-3, 4, (8, 8)).astype(np.float32)
    header = "#include <metal_simdgroup_matrix>\n"
    (y,) = run(launcher("cube", body, mx.array(x), {"y": ((8, 8), mx.float32)}, 32, header=header))
    np.testing.assert_array_equal(floats(y), (x @ x @ x).T)


@pytest.mark.parametrize(
    ("body", "group", "message"),
    [
        ("if (thread_index_in_simdgroup % 2) y[0] = simd_sum(1.0f);\ny[1] = simd_max(1.0f);", 32, "diverged"),
        ("((device float*)x)[0] = 2.0f;", 32, "wrote to an input"),
        ("y[0] = x[0];", 2048, "more than 1024 threads"),
        ("y[0] = simd_sum(bfloat(1.0f));", 32, "simd_sum"),
        ("y[0] = min(1, 1u);", 32, "min"),
    ],
)
def test_misuse_is_an_error(body, group, message):
    with pytest.raises(EmulationError, match=message):
        emulate(launcher("misuse", body, mx.ones(8), {"y": ((2,), mx.float32)}, 32, group))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("void f() { double x; }", "lacks"),
        ("void f() { std::min(1, 2); }", "lacks"),
        ("void f() { auto g = [&](int i) { return i; }; }", "lambdas"),
        ("void f() { int fragment; }", "reserved"),
        ("void f() { int thread = 0; }", "reserved"),
        ("void f(const float* x) {}", "address space"),
        ("void f() { auto& y = x; }", "address space"),
        ("template <typename T> void f(T (&x)[2]) {}", "address space"),
        ("struct P {}; void f() { reinterpret_cast<const ns::P*>(x); }", "address space"),
        ("struct P { int get() const { return 1; } };", "member function"),
        ("namespace n { constexpr int N = 1; }", "must be constant"),
        ("struct P { static constexpr int N = 1; };", "must be constant"),
    ],
)
def test_rules_refuse(text, message):
    with pytest.raises(EmulationError, match=message):
        rules.enforce(text)


def test_rules_accept_their_remedies():
    text = """
        constant constexpr int N = 1;  // A kernel's double.
        struct P { int n = 0; int get() const thread { return n * N; } };
        template <typename T, int M = 2> void f(device const T* x, thread T (&y)[M]) { thread auto& z = y; }
    """
    assert rules.enforce(text) is None


def test_a_test_that_emulates_nothing_fails():
    with pytest.raises(AssertionError, match="no kernel was launched"):
        emulate(lambda: None)
    with pytest.raises(AssertionError, match="no kernel's source holds"):
        emulate(launcher("plain", "y[0] = x[0];", mx.ones(8), {"y": ((1,), mx.float32)}, 1), ("absent", ""))


def test_sources_are_written_for_apples_compiler(tmp_path):
    sources.write_sources(tmp_path)
    counts = Counter(path.name.partition("-")[0] for path in tmp_path.iterdir())
    qsa = {"rotate": 9, "score_row": 3, "score_tile": 3, "top": 2, "attend": 6, "merge": 3}
    expected = {"mpp": 36 + 2, "simdgroup": 8 + 2, "decode": 6, "prepare": 9, "norm": 9}
    expected |= {"mpp_pieces": 8 + 2, "mpp_layer": 18, "silu_mul_fp8": 4}
    assert counts == expected | {f"qsa_{name}": count for name, count in qsa.items()}
    assert all("template [[host_name(" in path.read_text() for path in tmp_path.iterdir())
