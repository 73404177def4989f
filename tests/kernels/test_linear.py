"""The linear layers as single calls: their choice anywhere, and the epilogues' results on a GPU."""

import re

import mlx.core as mx
import numpy as np
import pytest

from qsabench import kernels
from qsabench.kernels import cuda_device, dispatch, fused_call, nvrtc
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import cuda, cuda_cost, linear, metal, metal_linear, plain, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue, Extras
from qsabench.kernels.probe import check, noise
from qsabench.suites.layers import LayerShape, compiled
from tests.kernels.test_matmul_cuda import exact_operands, host, needs_gpu, strided, unaligned
from tests.metal_emulation import emulate

CALLS = {
    Epilogue.NONE: kernels.linear,
    Epilogue.SWIGLU: kernels.swiglu,
    Epilogue.RESIDUAL: kernels.gated_residual,
}
FUSIONS = [Epilogue.SWIGLU, Epilogue.RESIDUAL]
TILES = [
    pytest.param(
        epilogue, name, bits, config, id=f"{epilogue.value}-{name}-{config.tile[0]}x{config.tile[1]}"
    )
    for epilogue in Epilogue
    for name, bits in ((cuda.DENSE, None), (cuda.FUSED, 8), (cuda.FEW_ROWS, 4), (cuda.INT8, "int8"))
    for config in cuda_cost.configurations(name, epilogue)
]


@pytest.fixture
def fresh(monkeypatch):
    """No choice, and no registered kernel, outlives the test."""
    for operator in linear.LAYERS.values():
        monkeypatch.setattr(operator, "kernels", operator.kernels)
    dispatch.forget_choices()
    yield
    dispatch.forget_choices()


@pytest.fixture
def any_size(fresh):
    """Even small products go to the kernels."""
    with routes.forced(routes.Route(routes.KERNEL)):
        yield


def arguments(epilogue, shape, bits=None, dtype=mx.bfloat16, lead=(), seed=0):
    """The product is exact in float32, and so is the residual's sum."""
    (m, n, k), rng = shape, np.random.default_rng([*shape, seed])
    x, weight = exact_operands(rng, shape, None if bits == "int8" else bits, dtype)
    sizes = [(*(1 for _ in lead), n), (*lead, m // int(np.prod(lead)), n)] * (epilogue is Epilogue.RESIDUAL)
    operands = [mx.array(rng.integers(-8, 9, size) / 4).astype(dtype) for size in sizes]
    if bits != "int8":
        return x.reshape(*lead, -1, k) / 16, weight, *operands
    left, right = (mx.array(rng.integers(1, 5, (rows, 1)) / 8, mx.float32) for rows in (m, n))
    rounded = Int8Activation(x.astype(mx.int8), left, 16, mx.zeros_like(x))
    return rounded.reshape(*lead, -1, k), Int8Weight(weight.astype(mx.int8), right, 16), *operands


def with_extras(epilogue, x, weight, *operands):
    """The arguments and keywords of a call with all that its epilogue takes."""
    rng, n = np.random.default_rng(x.shape), plain.shape_of(weight)[0]
    bias, gates = (mx.array(rng.integers(-8, 9, size) / 4).astype(x.dtype) for size in (n, (5, n)))
    if epilogue is Epilogue.RESIDUAL:
        index = mx.array(rng.integers(-5, 5, x.shape[-2]), mx.int32)
        return (x, weight, gates, operands[1]), {"bias": bias, "index": index}
    return (x, weight), {"bias": bias} | ({"value_first": True} if epilogue is Epilogue.SWIGLU else {})


def product_of(x, weight, bias=None):
    if isinstance(weight, Int8Weight):
        product = host(x.codes) @ host(weight.codes).T * host(x.scales) * host(weight.scales).T
    else:
        product = host(x) @ host(weight).T
    return product if bias is None else product + host(bias)


def by_definition(
    epilogue, x, weight, *operands, bias=None, index=None, value_first=False, rounded=np.asarray
):
    product = product_of(x, weight, bias)
    if epilogue is Epilogue.SWIGLU:
        gate, value = np.split(product.astype(np.float64), 2, axis=-1)[:: -1 if value_first else 1]
        return gate / (1 + np.exp(-gate)) * value
    if epilogue is Epilogue.RESIDUAL:
        gate = host(operands[0]) if index is None else host(operands[0])[np.array(index)]
        return rounded(host(operands[1]) + gate * rounded(product))
    return rounded(product)


def assert_follows_definition(y, epilogue, x, *rest, **options):
    assert y.dtype == x.dtype

    def rounded(values):
        return host(mx.array(values).astype(x.dtype))

    expected = by_definition(epilogue, x, *rest, **options, rounded=rounded)
    if epilogue is Epilogue.SWIGLU:
        np.testing.assert_allclose(host(y), expected, rtol=mx.finfo(x.dtype).eps * 0.51, atol=1e-7)
    else:
        np.testing.assert_array_equal(host(y), expected)


@pytest.mark.parametrize("bits", [None, 8, "int8"])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_the_fallback_is_the_definition_and_says_why(epilogue, bits):
    given = arguments(epilogue, (6, 16, 64), bits, mx.float32, lead=(2,))
    with mx.stream(mx.cpu):
        for args, options in ((given, {}), with_extras(epilogue, *given)):
            assert linear.choose(epilogue, *args, **options).reason == "there are no kernels for the CPU"
            y = CALLS[epilogue](*args, **options)
            np.testing.assert_allclose(
                host(y), by_definition(epilogue, *args, **options), rtol=1e-4, atol=1e-4
            )


def register_counting(epilogue, bound):
    """A kernel that, like a real one, none of MLX's transforms can see into."""

    def bind(*arrays, **_):
        bound.append([each.shape for each in arrays if isinstance(each, mx.array)])
        return lambda *args, **options: mx.stop_gradient(plain.finished(epilogue, *args, **options))

    counting = Kernel(backend="cpu", label="counting", unsupported=lambda *_, **__: None, bind=bind)
    linear.LAYERS[epilogue].register(counting)


@pytest.mark.parametrize("epilogue", Epilogue)
def test_a_kernel_is_bound_once_and_gets_matrices(epilogue, any_size, unfused):
    register_counting(epilogue, bound := [])
    with mx.stream(mx.cpu):
        for seed, call in enumerate([mx.compile(CALLS[epilogue]), CALLS[epilogue], CALLS[epilogue]]):
            given = arguments(epilogue, (6, 16, 64), dtype=mx.float32, lead=(2,), seed=seed)
            assert mx.allclose(call(*given), plain.finished(epilogue, *given))
    assert bound == [[(6, 64), (16, 64), (16,), (6, 16)][: len(given)]]


def assert_transforms_follow(ours, stock, x, tolerance):
    def transformed(function):
        (_,), (change,) = mx.jvp(function, [x], [x])
        batch = mx.stack([x, 2 * x], axis=1)
        return mx.grad(lambda x: function(x).square().sum())(x), change, mx.vmap(function, 1)(batch)

    for found, wanted in zip(transformed(ours), transformed(stock), strict=True):
        assert found.shape == wanted.shape
        assert np.linalg.norm(host(found - wanted)) <= tolerance * np.linalg.norm(host(wanted))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_grad_jvp_and_vmap_pass_through_a_kernel(epilogue, bits, any_size, unfused):
    register_counting(epilogue, [])
    (x, weight, *rest), options = with_extras(epilogue, *arguments(epilogue, (6, 16, 64), bits, mx.float32))
    with mx.stream(mx.cpu):
        assert_transforms_follow(
            lambda x: CALLS[epilogue](x, weight, *rest, **options),
            lambda x: plain.finished(epilogue, x, plain.decoded(weight), *rest, **options),
            x,
            tolerance=1e-5,
        )


def test_a_specialised_function_serves_only_its_own_arrays_outside_any_transform(monkeypatch):
    monkeypatch.setattr(fused_call, "active_backend", lambda: "cuda")
    x, traces = mx.ones((2, 2)), []

    def special(arrays):
        traces.append(arrays)
        return [mx.stop_gradient(arrays[0])]

    def bound_under_grad(x):
        runs.append(fused_call.specialised(lambda arrays: [arrays[0] @ arrays[0]], special, [x]))
        return runs[0]([x])[0].sum()

    runs = []
    assert (mx.grad(bound_under_grad)(x) == 4).all()
    (run,) = runs
    assert (run([x])[0] == 1).all() and (run([2 * x])[0] == 2).all() and len(traces) == 1
    assert (run([mx.ones((3, 3))])[0] == 3).all() and (run([x.astype(mx.float16)])[0] == 2).all()
    assert (mx.vmap(lambda x: run([x])[0])(x[None]) == 2).all()
    assert (mx.jvp(lambda x: run([x]), [x], [x])[1][0] == 4).all()


def test_a_gate_for_each_sequence_becomes_a_table(any_size):
    register_counting(Epilogue.RESIDUAL, bound := [])
    x, weight, _, residual = arguments(Epilogue.RESIDUAL, (6, 16, 64), lead=(2,))
    given = x, weight, noise((2, 1, 16), x.dtype, seed=0), residual
    with mx.stream(mx.cpu):
        assert mx.array_equal(linear.gated_residual(*given), plain.finished(Epilogue.RESIDUAL, *given))
    assert bound == [[(6, 64), (16, 64), (2, 16), (6, 16)]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda gate, residual: (gate.astype(mx.float32), residual), "dtype"),
        (lambda gate, residual: (0.5, residual), "dtype"),
        (lambda gate, residual: (gate[:1], residual), "a gate for each column"),
        (lambda gate, residual: (gate, residual[:1]), "whole residual"),
    ],
)
def test_an_epilogue_that_no_kernel_takes_follows_the_bare_product(change, words, any_size):
    x, weight, *operands = arguments(Epilogue.RESIDUAL, (6, 16, 64))
    given = Epilogue.RESIDUAL, x, weight, *change(*operands)
    with mx.stream(mx.cpu):
        assert words in linear.choose_afresh(*given).reason
        register_counting(Epilogue.NONE, [])
        assert linear.choose(*given).implementation == "counting, then plain MLX"
        assert mx.array_equal(linear.gated_residual(*given[1:]), plain.finished(*given))


def test_operands_that_do_not_fit_raise_the_error_of_mlx():
    with pytest.raises(ValueError, match="matmul"):
        linear.linear(mx.zeros((4096, 64)), mx.zeros((4096, 32)))


def test_the_epilogues_limits_are_explained():
    x, (narrow, *_) = mx.zeros((4, 64), mx.bfloat16), cuda.configurations(8)[cuda.FUSED]
    weight, wide = mx.zeros((24, 64), mx.bfloat16), cuda_cost.configurations(cuda.DENSE)[0]
    assert "multiple of 16" in cuda.unsupported(cuda.DENSE, x, weight, wide, Epilogue.SWIGLU)
    assert "multiple of 8" in cuda.unsupported(cuda.DENSE, x, weight[:20], wide, Epilogue.RESIDUAL)
    assert "32 times" in cuda.unsupported(cuda.DENSE, x, weight[:16], narrow, Epilogue.SWIGLU)


@pytest.mark.parametrize(("n", "height"), [(28672, 200), (5376, 168), (21504, 192)])
def test_the_tile_leaves_no_wave_mostly_idle(n, height):
    assert cuda_cost.best_config(cuda.DENSE, cuda_cost.ProductShape(4181, n, 64, 132)).tile[0] == height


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
    assert cuda_cost.best_config(name, cuda_cost.ProductShape(4181, n, 64, 132, bits=bits)).walk == walk


@pytest.fixture
def h100(fresh, monkeypatch, tmp_path):
    """Choices are made as on an H100 with only the shipped table. What they bind gives zeros."""
    monkeypatch.setenv("QSABENCH_LAYERS", str(tmp_path / "absent.json"))
    monkeypatch.setattr(dispatch, "active_backend", lambda: "cuda")
    monkeypatch.setattr(routes, "device_info", lambda: {"device_name": "NVIDIA H100 80GB HBM3"})
    monkeypatch.setattr(cuda_device, "hopper_unavailable", lambda: None)
    monkeypatch.setattr(cuda_device, "multiprocessors", lambda: 132)
    monkeypatch.setattr(nvrtc, "launcher", lambda *_, **__: None)


def runs(layer, tokens, dtype="bfloat16", **options):
    shape = LayerShape.named(layer, tokens)
    return linear.choose_afresh(shape.epilogue, *shape.inputs(dtype), **options)


@pytest.mark.parametrize(
    ("rows", "is_exact", "is_left"), [(4181, False, False), (520, False, True), (520, True, False)]
)
def test_hopper_leaves_dense_shapes_that_fit_no_tile_unless_they_were_tuned(rows, is_exact, is_left, h100):
    with routes.forced(routes.Route(routes.KERNEL, is_exact=is_exact)):
        reason = runs("dense:5376x64", rows).reason
    assert reason == ("the tiles would leave much of the GPU idle" if is_left else None)


@pytest.mark.parametrize(
    ("layer", "tokens", "form"),
    [
        ("q4:14336x4096", 1, "plain MLX"),
        ("q4:128256x4096", 1, "CUDA kernel mma_fused"),
        ("q4+swiglu:1280x1024", 2, "CUDA kernel mma_fused"),
        ("q8:640x16000", 8, "CUDA kernel mma_fused"),
        ("q8+residual:5120x1024", 537, "CUDA kernel"),
        ("q4:14336x4096", 2047, "CUDA kernel"),
        ("q8:768x19584", 400, "CUDA kernel decode, then MLX's matmul"),
        ("q8+swiglu:1280x11520", 7944, "CUDA kernel decode, then MLX's matmul, then plain MLX"),
    ],
)
def test_hopper_gives_a_quantised_shape_the_form_that_suits_it(layer, tokens, form, h100):
    assert runs(layer, tokens).implementation == form


def test_hopper_says_why_a_quantised_layer_stays_with_mlx(h100):
    assert runs("q4:1024x1024", 1).reason == "the product is about as quick as its launch"
    assert "bfloat16 or float16" in runs("q4:1024x1024", 8, "float32").reason
    assert runs("q4:1024x1024", 1, bias=mx.zeros(1024, mx.bfloat16)).reason is None


@pytest.fixture
def m5(fresh, monkeypatch):
    monkeypatch.setattr(dispatch, "active_backend", lambda: "metal")
    monkeypatch.setattr(metal, "mpp_unavailable", lambda: None)
    monkeypatch.setattr(metal_linear, "CONFIG", TileConfig((64, 64, 32), 4, walk=1))
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize(
    ("bits", "shape", "extras"),
    [
        (None, (70, 150, 64), False),
        (None, (38, 150, 40), True),
        (4, (38, 150, 64), False),
        ("int8", (70, 150, 64), True),
        ("int8", (2, 2, 16), True),
    ],
)
@pytest.mark.parametrize("epilogue", Epilogue)
def test_an_m5_runs_the_epilogue_inside_its_kernel(epilogue, bits, shape, extras, m5, any_size):
    given = arguments(epilogue, shape, bits, lead=(2,))
    given, options = with_extras(epilogue, *given) if extras else (given, {})
    y = emulate(lambda: mx.contiguous(CALLS[epilogue](*given, **options)))
    name = "mpp_int8" if bits == "int8" else "mpp_layer"
    assert linear.choose(epilogue, *given, **options).implementation == f"Metal kernel {name}"
    assert check(lambda: [y], [mx.array(by_definition(epilogue, *given, **options)).astype(y.dtype)]) is None


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [(metal, "mpp_unavailable", "MPP does not work"), (metal_linear, "check", "wrong values")],
)
def test_a_mac_that_cannot_run_the_kernel_keeps_mlx_and_says_why(
    module, name, words, m5, any_size, monkeypatch
):
    monkeypatch.setattr(module, name, lambda *_: words)
    choice = linear.choose(Epilogue.SWIGLU, *arguments(Epilogue.SWIGLU, (6, 16, 64)))
    assert (choice.implementation, choice.reason) == ("plain MLX", words)


def test_a_mac_without_a_table_keeps_mlx_and_compiles_nothing(m5, monkeypatch):
    monkeypatch.setattr(metal, "mpp_unavailable", lambda: pytest.fail("MPP was probed"))
    choice = linear.choose(Epilogue.NONE, mx.zeros((4096, 4096)), mx.zeros((4096, 4096)))
    assert choice.implementation == "plain MLX" and "no table" in choice.reason


def on_hopper():
    if reason := cuda_device.hopper_unavailable():
        pytest.skip(reason)


@needs_gpu
@pytest.mark.parametrize(("epilogue", "name", "bits", "config"), TILES)
def test_every_tile_on_ragged_shapes(epilogue, name, bits, config):
    on_hopper()
    for shape in [(1, 16, 32), (3001, 4496, 544)]:
        given = arguments(epilogue, shape, bits)
        for args, options in ((given, {}), with_extras(epilogue, *given)):
            product = cuda.bind(name, *args[:2], config, epilogue, Extras.of(*args[2:], **options))
            assert_follows_definition(product(*args, **options), epilogue, *args, **options)


@needs_gpu
@pytest.mark.parametrize(("bits", "dtype"), [(None, mx.bfloat16), (8, mx.bfloat16), (4, mx.float16)], ids=str)
@pytest.mark.parametrize("epilogue", Epilogue)
def test_the_calls_under_compile(epilogue, bits, dtype, any_size):
    on_hopper()
    given = arguments(epilogue, (150, 272, 96 if bits else 99), bits, dtype, lead=(2,))
    assert linear.choose(epilogue, *given).implementation.startswith("CUDA kernel")
    assert_follows_definition(compiled(CALLS[epilogue], given[1])(*given), epilogue, *given)


@needs_gpu
@pytest.mark.parametrize("bits", [None, "int8"])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_the_transforms_on_hopper(epilogue, bits, any_size):
    on_hopper()
    (x, dense, *rest), options = with_extras(epilogue, *arguments(epilogue, (45, 144, 96), dtype=mx.float16))
    weight = Int8Weight.of(dense) if bits else dense
    assert_transforms_follow(
        mx.compile(lambda x: CALLS[epilogue](x, weight, *rest, **options)),
        lambda x: plain.finished(epilogue, x, dense, *rest, **options),
        x,
        tolerance=0.05,
    )


@needs_gpu
@pytest.mark.parametrize("bits", [None, 4, "int8"])
@pytest.mark.parametrize("view", [strided, unaligned])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_views(epilogue, view, bits, any_size):
    on_hopper()
    given, options = with_extras(epilogue, *arguments(epilogue, (45, 144, 96), bits))
    viewed = {name: view(each) if isinstance(each, mx.array) else each for name, each in options.items()}
    for place in range(len(given)):
        args = [plain.each_array(view, each) if at == place else each for at, each in enumerate(given)]
        assert_follows_definition(CALLS[epilogue](*args, **viewed), epilogue, *given, **options)


def test_the_example_in_the_docs_works(pytestconfig, capsys, unfused):
    page, names = (pytestconfig.rootpath / "docs/kernels/layers.md").read_text(encoding="utf-8"), {}
    with mx.stream(mx.cpu):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        assert names["y"].shape == (8, 64) and mx.isfinite(names["y"]).all()
    assert f'# "{capsys.readouterr().out.splitlines()[-1]}"' in page
