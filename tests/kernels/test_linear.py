"""The linear layers as single calls: their choice anywhere, and the epilogues' results on a GPU."""

import re
from functools import cache, partial

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import cuda_device, dispatch
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import cuda, cuda_linear, linear, metal, metal_linear, plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue, QuantizedWeight
from qsabench.kernels.probe import check, noise
from tests.kernels.test_matmul_cuda import exact_operands, host, needs_gpu, strided, unaligned
from tests.metal_emulation import emulate

CALLS = {
    Epilogue.NONE: linear.linear,
    Epilogue.SWIGLU: linear.swiglu,
    Epilogue.RESIDUAL: linear.gated_residual,
}
FUSIONS = [Epilogue.SWIGLU, Epilogue.RESIDUAL]
TILES = [
    pytest.param(
        epilogue, name, bits, config, id=f"{epilogue.value}-{name}-{config.tile[0]}x{config.tile[1]}"
    )
    for epilogue in FUSIONS
    for name, bits in ((cuda.DENSE, None), (cuda.FUSED, 8))
    for config in cuda_linear.configurations(name, epilogue)
]


@pytest.fixture
def any_size(monkeypatch):
    """Even small products go to the kernels, and no choice outlives the test."""
    monkeypatch.setattr(linear, "FEWEST_ROWS", 1)
    monkeypatch.setattr(cuda_linear, "FEWEST_OUTPUTS", 1)
    fresh = {each: linear.LAYERS[each].once_per_shape(partial(linear._choose, each)) for each in Epilogue}
    monkeypatch.setattr(linear, "_CHOOSERS", fresh)
    for operator in linear.LAYERS.values():
        monkeypatch.setattr(operator, "kernels", operator.kernels)


def arguments(epilogue, shape, bits=None, dtype=mx.bfloat16, lead=(), seed=0):
    """The product is exact in float32, and so is the residual's sum."""
    (m, n, k), rng = shape, np.random.default_rng([*shape, seed])
    x, weight = exact_operands(rng, shape, bits, dtype)
    sizes = [(*(1 for _ in lead), n), (*lead, m // int(np.prod(lead)), n)] * (epilogue is Epilogue.RESIDUAL)
    operands = [mx.array(rng.integers(-8, 9, size) / 4).astype(dtype) for size in sizes]
    return x.reshape(*lead, -1, k) / 16, weight, *operands


def assert_follows_definition(y, epilogue, x, weight, *operands):
    product, exact = host(x) @ host(weight).T, partial(np.testing.assert_array_equal, host(y))
    assert y.dtype == x.dtype

    def rounded(values):
        return host(mx.array(values).astype(x.dtype))

    if epilogue is Epilogue.NONE:
        exact(rounded(product))
    elif epilogue is Epilogue.RESIDUAL:
        exact(rounded(host(operands[1]) + host(operands[0]) * rounded(product)))
    else:
        gate, value = np.split(product.astype(np.float64), 2, axis=-1)
        expected = gate / (1 + np.exp(-gate)) * value
        np.testing.assert_allclose(host(y), expected, rtol=mx.finfo(x.dtype).eps * 0.51, atol=1e-7)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_small_products_fall_back_and_say_why(epilogue, bits):
    x, weight, *operands = arguments(epilogue, (6, 16, 64), bits, mx.float32, lead=(2,))
    assert "too small" in linear.choose(epilogue, x, weight, *operands).reason
    product = host(x) @ host(weight).T
    if epilogue is Epilogue.SWIGLU:
        product = product[..., :8] / (1 + np.exp(-product[..., :8])) * product[..., 8:]
    expected = host(operands[1]) + host(operands[0]) * product if operands else product
    np.testing.assert_allclose(host(CALLS[epilogue](x, weight, *operands)), expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("epilogue", Epilogue)
def test_a_kernel_is_bound_once_and_gets_matrices(epilogue, any_size, unfused):
    bound = []

    def bind(*arrays):
        bound.append([each.shape for each in arrays])
        return partial(plain.finished, epilogue)

    counting = Kernel(backend="cpu", label="counting", unsupported=lambda *_: None, bind=bind)
    linear.LAYERS[epilogue].register(counting)
    with mx.stream(mx.cpu):
        for seed, call in enumerate([mx.compile(CALLS[epilogue]), CALLS[epilogue], CALLS[epilogue]]):
            given = arguments(epilogue, (6, 16, 64), dtype=mx.float32, lead=(2,), seed=seed)
            assert mx.allclose(call(*given), plain.finished(epilogue, *given))
    assert bound == [[(6, 64), (16, 64), (16,), (6, 16)][: len(given)]]


def test_a_gate_for_each_sequence_falls_back(any_size):
    x, weight, _, residual = arguments(Epilogue.RESIDUAL, (6, 16, 64), lead=(2,))
    given = x, weight, noise((2, 1, 16), x.dtype, seed=0), residual
    assert "one gate for each column" in linear.choose(Epilogue.RESIDUAL, *given).reason
    assert mx.array_equal(linear.gated_residual(*given), plain.finished(Epilogue.RESIDUAL, *given))


def test_operands_that_do_not_fit_raise_the_error_of_mlx():
    with pytest.raises(ValueError, match="matmul"):
        linear.linear(mx.zeros((4096, 64)), mx.zeros((4096, 32)))


def test_the_epilogues_limits_are_explained():
    x, (narrow, *_) = mx.zeros((4, 64), mx.bfloat16), cuda.configurations(8)[cuda.FUSED]
    weight, wide = mx.zeros((24, 64), mx.bfloat16), cuda_linear.configurations(cuda.DENSE)[0]
    assert "multiple of 16" in cuda.unsupported(cuda.DENSE, x, weight, wide, Epilogue.SWIGLU)
    assert "multiple of 8" in cuda.unsupported(cuda.DENSE, x, weight[:20], wide, Epilogue.RESIDUAL)
    assert "32 times" in cuda.unsupported(cuda.DENSE, x, weight[:16], narrow, Epilogue.SWIGLU)
    gate, residual = mx.zeros(24), mx.zeros((4, 24), mx.bfloat16)
    assert "dtype" in cuda_linear.kernel(Epilogue.RESIDUAL).unsupported(x, weight, gate, residual)


@pytest.mark.parametrize(("n", "height"), [(28672, 200), (5376, 168), (21504, 168)])
def test_the_tile_leaves_no_wave_mostly_idle(n, height):
    assert cuda_linear.best_config(cuda.DENSE, 4181, n, 132, Epilogue.NONE).tile[0] == height


@pytest.mark.parametrize(
    ("name", "bits", "n", "walk"),
    [
        (cuda.DENSE, 16, 5376, 13),
        (cuda.FUSED, 8, 5376, 6),
        (cuda.FUSED, 8, 28672, 6),
        (cuda.FUSED, 4, 5376, 5),
    ],
)
def test_smaller_weights_get_lower_bands(name, bits, n, walk):
    assert cuda_linear.best_config(name, 4181, n, 132, Epilogue.NONE, bits).walk == walk


def test_hopper_leaves_a_product_that_cannot_fill_it_to_mlx():
    x, weight = mx.zeros((2048, 64)), mx.zeros((2048, 64))
    assert cuda_linear.kernel(Epilogue.SWIGLU).no_gain(x, weight) is None
    assert "too small" in cuda_linear.kernel(Epilogue.SWIGLU).no_gain(x[1:], weight)
    assert "too small" in cuda_linear.kernel(Epilogue.NONE).no_gain(x, weight)


@pytest.fixture
def m5(any_size, monkeypatch):
    monkeypatch.setattr(dispatch, "active_backend", lambda: "metal")
    monkeypatch.setattr(metal_linear, "has_matrix_units", lambda: True)
    monkeypatch.setattr(metal, "mpp_unavailable", lambda: None)
    monkeypatch.setattr(metal_linear, "CONFIG", TileConfig((32, 64, 32), 2, walk=1))
    monkeypatch.setattr(metal_linear, "_share_of_stock", cache(metal_linear._share_of_stock.__wrapped__))


@pytest.mark.parametrize(("bits", "depth"), [(None, 64), (None, 40), (4, 64)])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_an_m5_runs_the_epilogue_inside_its_kernel(epilogue, bits, depth, m5, monkeypatch):
    monkeypatch.setattr(metal_linear, "_share_of_stock", lambda *_: 0.9)
    given = arguments(epilogue, (38, 150, depth), bits, lead=(2,))
    y = emulate(lambda: mx.contiguous(CALLS[epilogue](*given)))
    assert linear.choose(epilogue, *given).implementation == "Metal kernel mpp_layer"
    assert check(lambda: [y], [plain.finished(epilogue, *given)]) is None


@pytest.mark.parametrize(
    ("module", "name", "answer", "words"),
    [
        (metal_linear, "has_matrix_units", False, "matrix units"),
        (metal, "mpp_unavailable", "MPP does not work", "MPP does not work"),
        (metal_linear, "check", "wrong values", "wrong values"),
    ],
)
def test_a_mac_that_cannot_run_the_kernel_keeps_mlx_and_says_why(
    module, name, answer, words, m5, monkeypatch
):
    monkeypatch.setattr(module, name, lambda *_: answer)
    choice = linear.choose(Epilogue.SWIGLU, *arguments(Epilogue.SWIGLU, (6, 16, 64)))
    assert choice.implementation == "plain MLX" and words in choice.reason


@pytest.mark.parametrize(
    ("ours", "reason"), [(0.9, None), (1.3, "on this Mac the kernel takes 1.30 of MLX's time")]
)
@pytest.mark.parametrize(("epilogue", "bits"), [(Epilogue.RESIDUAL, None), (Epilogue.SWIGLU, 8)])
def test_a_mac_takes_the_kernel_only_if_it_wins_one_race(epilogue, bits, ours, reason, m5, monkeypatch):
    times = iter(5 * [ours, 1.0])
    monkeypatch.setattr(metal_linear, "check", lambda *_: None)
    monkeypatch.setattr(metal_linear, "bind", lambda *_, **__: partial(plain.finished, epilogue))
    monkeypatch.setattr(metal_linear, "_seconds", lambda call: mx.eval(call()) or next(times))
    linear.LAYERS[epilogue].kernels = (metal_linear.kernel(epilogue),)
    for rows in (8, 15):
        assert linear.choose(epilogue, *arguments(epilogue, (rows, 16, 64), bits)).reason == reason


def on_hopper():
    if reason := cuda_device.hopper_unavailable():
        pytest.skip(reason)


@needs_gpu
@pytest.mark.parametrize(("epilogue", "name", "bits", "config"), TILES)
def test_every_tile_on_ragged_shapes(epilogue, name, bits, config):
    on_hopper()
    for shape in [(1, 16, 32), (3001, 4496, 544)]:
        given = arguments(epilogue, shape, bits)
        y = cuda.bind(name, *given[:2], config, epilogue)(*given)
        assert_follows_definition(y, epilogue, *given)


@needs_gpu
@pytest.mark.parametrize(("bits", "dtype"), [(None, mx.bfloat16), (8, mx.bfloat16), (4, mx.float16)], ids=str)
@pytest.mark.parametrize("epilogue", Epilogue)
def test_the_calls_under_compile(epilogue, bits, dtype, any_size):
    on_hopper()
    x, weight, *operands = arguments(epilogue, (150, 272, 96 if bits else 99), bits, dtype, lead=(2,))

    def call(x, arrays, *operands):
        return CALLS[epilogue](x, QuantizedWeight(*arrays, bits, 32) if bits else arrays[0], *operands)

    assert linear.choose(epilogue, x, weight, *operands).implementation == "CUDA kernel"
    y = mx.compile(call)(x, plain.arrays_of(weight), *operands)
    assert_follows_definition(y, epilogue, x, weight, *operands)


@needs_gpu
@pytest.mark.parametrize("view", [strided, unaligned])
@pytest.mark.parametrize("epilogue", FUSIONS)
def test_views(epilogue, view, any_size):
    on_hopper()
    given = arguments(epilogue, (45, 144, 96))
    for place in range(len(given)):
        viewed = [view(each) if at == place else each for at, each in enumerate(given)]
        assert_follows_definition(CALLS[epilogue](*viewed), epilogue, *given)


def test_the_example_in_the_docs_works(pytestconfig, capsys, unfused):
    page, names = (pytestconfig.rootpath / "docs/kernels/layers.md").read_text(encoding="utf-8"), {}
    with mx.stream(mx.cpu):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        assert names["y"].shape == (8, 64) and mx.isfinite(names["y"]).all()
    assert f'# "{capsys.readouterr().out.strip()}"' in page
