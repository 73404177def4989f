"""Rotated int8: its definition, and the kernels that round to it and multiply in it."""

from functools import partial, reduce

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench import kernels
from qsabench.kernels import Int8Activation, Int8Weight, int8, probe
from qsabench.kernels.matmul import cuda, linear, metal, metal_linear, plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue
from qsabench.kernels.norm import fast as norm
from qsabench.kernels.norm import metal as norm_metal
from tests.kernels.test_linear import on_hopper
from tests.kernels.test_matmul_cuda import needs_gpu, strided, unaligned
from tests.kernels.test_norm import EPS, arrays
from tests.metal_emulation import emulate, emulated_and_on_device
from tests.metal_emulation.cases import floats

FOUR = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
ROWS = [((3, 5376), mx.bfloat16), ((2, 2, 576), mx.float16), ((2, 48), mx.float32)]


def rotated(x, group):
    matrix = reduce(np.kron, [FOUR] * {16: 2, 64: 3, 256: 4}[group])
    return (x.reshape(-1, group) @ matrix).reshape(x.shape)


def assert_rounds(rounded, values):
    """Each code is the nearest to its rotated value, and each row's largest is 127."""
    turned = rotated(values.astype(np.float64), rounded.group)
    scales = np.abs(turned).max(-1, keepdims=True) / 127
    assert rounded.codes.dtype == mx.int8 and rounded.codes.shape == values.shape
    np.testing.assert_allclose(np.array(rounded.scales), scales, rtol=1e-4)
    assert np.abs(np.array(rounded.codes) - turned / scales).max() < 0.51


def normed(x, weight, scale, shift, index):
    x, weight, scale, shift = (floats(each).astype(np.float64) for each in (x, weight, scale, shift))
    picks = np.array(index)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight * (1 + scale[picks]) + shift[picks]


def modulated(shape, dtype):
    x, weight, *_ = arrays(shape, dtype)
    scale, shift = (probe.noise((3, shape[-1]), dtype, seed) for seed in (4, 5))
    return (x, weight, scale, shift), mx.arange(shape[-2]) % 4 - 1


@pytest.mark.parametrize(("width", "group"), [(512, 256), (576, 64), (48, 16)])
def test_both_operands_are_rounded_by_the_recipe(width, group):
    with mx.stream(mx.cpu):
        x = probe.noise((5, width), mx.float32, seed=0)
        for rounded in (Int8Weight.of(x), kernels.quantize_int8(x)):
            assert rounded.group == group
            assert_rounds(rounded, floats(x))
            assert mx.abs(rounded.decode() - x).max() < 0.05


@pytest.mark.parametrize("layer", ["qkv", "out", "fc1", "fc2"])
@pytest.mark.parametrize("name", ["sample", "synthetic-h3"])
def test_a_built_in_layer_errs_by_under_one_and_a_half_percent(name, layer):
    capture = qsabench.load_capture(name, dtype="float32", **({} if name == "sample" else {"tokens": 64}))
    x = capture[layer]
    # The rows of a stand-in weight are all alike, and those of the large capture would take a CPU minutes.
    weight = capture.weight(layer) if name == "sample" else probe.noise((512, x.shape[1]), x.dtype, seed=0)
    exact = floats(x) @ floats(weight).T
    error = floats(kernels.linear(x, Int8Weight.of(weight))) - exact
    assert 0.005 < np.linalg.norm(error) / np.linalg.norm(exact) < 0.015


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row(dtype):
    x = probe.noise((4, 512), dtype, seed=0)
    x[0], x[1, 300], x[2, 7] = 0, mx.nan, mx.inf
    y = floats(kernels.linear(x, Int8Weight.of(probe.noise((8, 512), dtype, seed=1))))
    assert (y[0] == 0).all() and not np.isfinite(y[1:3]).any() and np.isfinite(y[3]).all()


def test_no_rows_give_no_rows():
    assert kernels.linear(mx.zeros((2, 0, 64)), Int8Weight.of(mx.ones((8, 64)))).shape == (2, 0, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: Int8Weight.of(x[:, :40]), "multiple of 16, not 40"),
        (lambda x: Int8Weight.of(x, 256), "group of 64 or 16, not 256"),
        (lambda x: Int8Weight(x, x[:, :1], 64), "int8 matrix"),
        (lambda x: Int8Weight(x.astype(mx.int8), x[:2, :1], 64), r"float32 \(4, 1\)"),
        (lambda x: kernels.linear(kernels.quantize_int8(x), x), "needs an Int8Weight"),
        (lambda x: kernels.linear(kernels.quantize_int8(x), Int8Weight.of(x, 16)), "groups of 64"),
        (lambda x: kernels.quantize_int8(x.astype(mx.int32)), "floating-point"),
    ],
)
def test_operands_that_do_not_fit_are_named(call, words):
    with pytest.raises(qsabench.InputError, match=words):
        call(mx.ones((4, 64)))


def test_a_sum_that_could_overflow_is_refused():
    x = mx.zeros((1, 2**17), mx.bfloat16)
    assert "131,071" in int8.unlike_int8(Int8Activation.of(x), Int8Weight.of(x))


def test_gradients_pass_straight_through_the_rounding():
    (x, *rest), index = modulated((3, 64), mx.float32)
    up, down = (Int8Weight.of(probe.noise(shape, mx.float32, 6) / 8) for shape in ((64, 64), (64, 32)))

    def loss(x, up, down, int8):
        hidden = kernels.swiglu(kernels.modulated_norm(x, *rest, index=index, int8=int8), up)
        return kernels.gated_residual(hidden, down, rest[1], x, index=index).square().sum()

    found, exact = mx.grad(loss)(x, up, down, True), mx.grad(loss)(x, up.decode(), down.decode(), False)
    assert mx.linalg.norm(found - exact) < 0.05 * mx.linalg.norm(exact)


@emulated_and_on_device
@pytest.mark.parametrize("case", ROWS, ids=str)
def test_metal_rounds_rows(run, case):
    given, index = modulated(*case)
    kernel, group = norm_metal.KERNELS, int8.group_for(case[0][-1])
    assert_rounds(run(lambda: kernel.quantize.bind(given[0], group)(given[0])), floats(given[0]))
    fused = run(lambda: kernel.norm_int8.bind(*given, EPS, index=index)(*given, index=index))
    assert_rounds(fused, normed(*given, index))
    assert run(lambda: kernel.norm_int8.refusal(*given, EPS, index=index)) is None


def test_the_probe_notices_a_wrong_rotation():
    fault = ("v[i] - partner", "partner - v[i]")
    assert emulate(lambda: norm_metal.probe_quantize(mx.zeros((1, 256)), 256), fault) == probe.WRONG_VALUES


@pytest.mark.parametrize("config", [TileConfig((64, 64, 32), 4, 2), TileConfig((32, 48, 32), 2)], ids=str)
def test_metal_multiplies_int8_in_pieces_or_together(config, monkeypatch):
    monkeypatch.setattr(metal, "mpp_unavailable", lambda: None)
    with mx.stream(mx.cpu):
        x, weight = (probe.noise((rows, 64), mx.float32, rows) for rows in (70, 67))
        given = Int8Activation.of(x), Int8Weight.of(weight)
        assert emulate(lambda: metal_linear.TILED_INT8.refusal(*given, config)) is None
        y = emulate(lambda: metal_linear.TILED_INT8.bind(*given, config)(*given))
        assert mx.array_equal(y, plain.matmul(*given))


@needs_gpu
@pytest.mark.parametrize("view", [mx.contiguous, strided, unaligned])
@pytest.mark.parametrize("case", [*ROWS, ((5, 14336), mx.bfloat16), ((2, 32768), mx.bfloat16)], ids=str)
def test_cuda_rounds_rows(case, view):
    given, index = modulated(*case)
    viewed = [view(each) for each in given]
    assert norm.choose(*given, EPS, index=index, int8=True).implementation == "CUDA kernel"
    assert_rounds(kernels.quantize_int8(viewed[0]), floats(given[0]))
    assert_rounds(kernels.modulated_norm(*viewed, EPS, index=index, int8=True), normed(*given, index))


@needs_gpu
@pytest.mark.parametrize("tile", cuda.INT8_TILES, ids=str)
def test_hopper_sums_the_largest_codes_exactly(tile):
    on_hopper()
    rng = np.random.default_rng(tile)
    left, right = (rng.integers(-128, 128, (rows, 784), np.int8) for rows in (1001, 1203))
    ones = partial(mx.ones, dtype=mx.float32)
    x = Int8Activation(mx.array(left), ones((1001, 1)), 16, mx.zeros(left.shape, mx.bfloat16))
    weight = Int8Weight(mx.array(right), ones((1203, 1)), 16)
    y = cuda.bind(cuda.INT8, x, weight, TileConfig((*tile[:2], 128), tile[2], 3))(x, weight)
    assert mx.array_equal(y, mx.array(left.astype(np.float32) @ right.T.astype(np.float32)).astype(y.dtype))
    assert linear.choose(Epilogue.NONE, x, weight).implementation == "CUDA kernel wgmma_int8"
