"""The Hopper matmul: its limits on any machine, and its results where there is a GPU.

Most operands are chosen so that float32 holds every partial sum exactly. The result must then have the very
bits of the rounded true product, whatever the order of the sums.
"""

import zlib
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.matmul import cuda, cuda_plan
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import QuantizedWeight, Weight

needs_gpu = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")

GRID = [
    pytest.param(kernel, bits, config, id=f"{kernel}-{config.tile[0]}x{config.tile[1]}-walk{config.walk}")
    for bits in (None, 8)
    for kernel, configs in cuda.configurations(bits).items()
    for config in configs
]
KERNELS = [(cuda.DENSE, None), (cuda.DECODE_FIRST, 8), (cuda.FUSED, 8), (cuda.FEW_ROWS, 8)]
DTYPES = [pytest.param(mx.bfloat16, id="bfloat16"), pytest.param(mx.float16, id="float16")]
SQUARE, FEW_ROWS = TileConfig((128, 128, 64), 8), TileConfig((16, 32, 128), 8)


@pytest.fixture
def rng(request: pytest.FixtureRequest) -> np.random.Generator:
    """Seeded by the test's name, so that a recycled buffer never holds the right answer already."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def exact_operands(
    rng: np.random.Generator,
    shape: tuple[int, int, int],
    bits: int | None,
    dtype: mx.Dtype = mx.bfloat16,
    group: int = 32,
) -> tuple[mx.array, Weight]:
    m, n, k = shape

    def small(size: tuple[int, int], step: float) -> mx.array:
        return mx.array(rng.integers(-3, 4, size).astype(np.float32) * step).astype(dtype)

    if bits is None:
        return small((m, k), 1), small((n, k), 1)
    packed = mx.array(rng.integers(0, 2**32, (n, k * bits // 32), np.uint32))
    scales, biases = small((n, k // group), 1 / 64), small((n, k // group), 1 / 4)
    return small((m, k), 1), QuantizedWeight(packed, scales, biases, bits, group)


def host(x: Weight) -> np.ndarray:
    return np.array((x.decode() if isinstance(x, QuantizedWeight) else x).astype(mx.float32))


def assert_exact(y: mx.array, x: mx.array, weight: Weight) -> None:
    expected = mx.array(host(x) @ host(weight).T).astype(x.dtype)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert mx.array_equal(y, expected).item()


def bound(kernel: str, x: mx.array, weight: Weight, config: TileConfig | None = None) -> cuda.Product:
    if reason := cuda_device.hopper_unavailable():
        pytest.skip(reason)
    if kernel == cuda.FEW_ROWS:
        return cuda.bind(kernel, x, weight, config or FEW_ROWS)
    configs = cuda.configurations(weight.bits if isinstance(weight, QuantizedWeight) else None)[kernel]
    return cuda.bind(kernel, x, weight, config or configs[1])


def each_array(change: Callable[[mx.array], mx.array], weight: Weight) -> Weight:
    if isinstance(weight, QuantizedWeight):
        arrays = map(change, (weight.packed, weight.scales, weight.biases))
        return QuantizedWeight(*arrays, weight.bits, weight.group_size)
    return change(weight)


@pytest.mark.parametrize(("kernel", "bits", "config"), GRID)
def test_only_the_device_can_rule_out_a_listed_configuration(kernel, bits, config, rng):
    x, weight = exact_operands(rng, (3, 5, 64), bits)
    assert cuda.unsupported(kernel, x, weight, config) == cuda_device.hopper_unavailable()


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_every_accepted_tile_fits_in_shared_memory(bits):
    storage = cuda_plan.OperandFormat(mx.bfloat16, bits, 32)
    tiles = [(m, n, 64) for m in range(8, 272, 8) for n in range(64, 448, 64)]
    configs = [TileConfig(tile, warps) for tile in tiles for warps in (4, 8, 12)]
    plans = [
        cuda_plan.plan(config, storage)
        for config in configs
        if not cuda_plan.unsupported_tile(config, storage)
    ]
    assert plans
    for plan in plans:
        assert plan.shared_bytes <= cuda_plan.SHARED_BYTES
        assert plan.stages >= 3
        assert plan.chunk <= plan.tile_m


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (TileConfig((128, 128, 32), 8), "K must be 64"),
        (TileConfig((128, 128, 64), 6), "simdgroups must be"),
        (TileConfig((128, 64, 64), 8), "N must be 128 or 256"),
        (TileConfig((100, 128, 64), 8), "multiple of 8"),
        (TileConfig((256, 256, 64), 8), "registers"),
        (TileConfig((128, 128, 64), 8, -1), "walk"),
    ],
)
def test_a_tile_that_does_not_fit_is_explained(config, reason, rng):
    assert reason in cuda.unsupported(cuda.DENSE, *exact_operands(rng, (3, 5, 64), None), config)


def test_a_tile_for_few_rows_that_does_not_fit_is_explained(rng):
    given = cuda.FEW_ROWS, *exact_operands(rng, (3, 5, 64), 4)
    assert "its K 128" in cuda.unsupported(*given, SQUARE)
    assert "do not fit" in cuda.unsupported(*given, TileConfig((64, 64, 128), 32))


def test_operands_that_do_not_fit_are_explained():
    x = mx.zeros((4, 64), mx.bfloat16)
    for kernel, left, weight, reason in [
        (cuda.DENSE, x.astype(mx.float32), x.astype(mx.float32), "bfloat16 or float16"),
        (cuda.DENSE, x, x.astype(mx.float16), "dtype or width"),
        (cuda.DENSE, x, x[:, :32], "dtype or width"),
        (cuda.DENSE, x[None], x, "matrices"),
        (cuda.DENSE, x[:0], x, "empty"),
        (cuda.DENSE, x, QuantizedWeight.of(x, 8), cuda.FUSED),
        (cuda.FUSED, x, x, f"need {cuda.DENSE},"),
        (cuda.FUSED, x, QuantizedWeight.of(x, 6), "4 or 8 bits"),
        (cuda.FUSED, x[:, :32], QuantizedWeight.of(x, 8), "groups"),
    ]:
        assert reason in cuda.unsupported(kernel, left, weight, SQUARE)
        with pytest.raises(ValueError, match=reason):
            cuda.bind(kernel, left, weight, SQUARE)


def test_another_card_is_named(monkeypatch):
    info = {"device_name": "NVIDIA A100", "compute_capability_major": 8, "compute_capability_minor": 0}
    monkeypatch.setattr(cuda_device, "active_backend", lambda: "cuda")
    monkeypatch.setattr(mx, "device_info", lambda: info)
    x = mx.zeros((4, 64), mx.bfloat16)
    reason = cuda.unsupported(cuda.DENSE, x, x, SQUARE)
    assert "Hopper" in reason
    assert "A100" in reason


@pytest.mark.skipif(nvrtc.missing() is not None, reason="needs cuda-bindings")
def test_the_driver_gives_the_multiprocessor_count(monkeypatch):
    core = import_module("cuda.core")
    cards = [SimpleNamespace(properties=SimpleNamespace(multiprocessor_count=count)) for count in (108, 132)]
    monkeypatch.setattr(core, "Device", cards.__getitem__)
    monkeypatch.setattr(mx, "device_count", lambda _: len(cards))
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu, 1))
    assert cuda_device.multiprocessors() == 132


@needs_gpu
@pytest.mark.parametrize(("kernel", "bits", "config"), GRID)
def test_every_configuration_on_a_ragged_shape(kernel, bits, config, rng):
    # More than one band, more than two tiles for each block, and more steps than stages.
    x, weight = exact_operands(rng, (3001, 4499, 544 if bits else 533), bits)
    assert_exact(bound(kernel, x, weight, config)(x, weight), x, weight)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 9, 8), (7, 1, 65), (200, 256, 64), (201, 264, 72), (9, 70001, 8)]
)
def test_dense_edges(shape, dtype, rng):
    x, weight = exact_operands(rng, shape, None, dtype)
    assert_exact(bound(cuda.DENSE, x, weight)(x, weight), x, weight)


@needs_gpu
@pytest.mark.parametrize("tile", [(8, 64, 4), (256, 64, 4), (72, 128, 4), (24, 256, 8), (104, 192, 12)])
def test_tiles_outside_the_grid(tile, rng):
    config = TileConfig((*tile[:2], 64), tile[2], walk=3)
    x, weight = exact_operands(rng, (1001, 5003, 600), None)
    assert_exact(bound(cuda.DENSE, x, weight, config)(x, weight), x, weight)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", cuda.GROUP_SIZES)
@pytest.mark.parametrize("bits", cuda.BITS)
@pytest.mark.parametrize("kernel", [cuda.DECODE_FIRST, cuda.FUSED, cuda.FEW_ROWS])
def test_quantised_formats(kernel, bits, group, dtype, rng):
    for shape in [(1, 1, group), (257, 131, 67 * group)]:
        x, weight = exact_operands(rng, shape, bits, dtype, group)
        assert_exact(bound(kernel, x, weight)(x, weight), x, weight)

    # The identity brings out the decoded weights, whose rounding must be that of mx.dequantize.
    values = rng.normal(size=(70, 384)) * np.logspace(-4, 3, 70)[:, None]
    weight = QuantizedWeight.of(mx.array(values).astype(dtype), bits, group)
    identity = mx.eye(384, dtype=dtype)
    assert mx.array_equal(bound(kernel, identity, weight)(identity, weight).T, weight.decode()).item()


@needs_gpu
@pytest.mark.parametrize("tile", [(64, 64, 4), (256, 128, 8)])
def test_scales_last_until_they_are_read_however_short_a_span_is(tile, rng):
    for steps in range(1, 2 * cuda_plan.SPAN + 2):
        x, weight = exact_operands(rng, (600, 17001, 64 * steps), 4, group=64)
        assert_exact(bound(cuda.FUSED, x, weight, TileConfig((*tile[:2], 64), tile[2]))(x, weight), x, weight)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_sum_is_rounded_once(dtype, rng):
    x, weight = (mx.array(rng.normal(size=(rows, 14336))).astype(dtype) for rows in (65, 130))
    expected = host(x).astype(np.float64) @ host(weight).T
    error = np.abs(host(bound(cuda.DENSE, x, weight)(x, weight)) - expected)
    # Half a step of the output, and float32's own error, which scales with the terms and not with their sum.
    terms = np.abs(host(x)) @ np.abs(host(weight)).T
    assert (error <= mx.finfo(dtype).eps / 2 * np.abs(expected) + 8 * mx.finfo(mx.float32).eps * terms).all()


@needs_gpu
@pytest.mark.parametrize(("kernel", "bits"), KERNELS)
def test_many_calls_on_other_arrays_before_one_eval(kernel, bits, rng):
    operands = [exact_operands(rng, (300, 520, 192), bits) for _ in range(12)]
    product = bound(kernel, *operands[0])
    results = [product(x, weight) for x, weight in operands]
    mx.eval(results)
    for y, (x, weight) in zip(results, operands, strict=True):
        assert_exact(y, x, weight)
    with pytest.raises(ValueError, match="was bound to"):
        product(*exact_operands(rng, (299, 520, 192), bits))


def strided(x: mx.array) -> mx.array:
    return mx.contiguous(x.T).T


def unaligned(x: mx.array) -> mx.array:
    return mx.pad(x.flatten(), (1, 0))[1:].reshape(x.shape)


@needs_gpu
@pytest.mark.parametrize("view", [strided, unaligned])
@pytest.mark.parametrize(("kernel", "bits"), [*KERNELS, (cuda.FUSED, 4), (cuda.FEW_ROWS, 4)])
def test_views(kernel, bits, view, rng):
    for view_of_x in (True, False):
        x, weight = exact_operands(rng, (45, 139, 96), bits)
        operands = (view(x), weight) if view_of_x else (x, each_array(view, weight))
        assert_exact(bound(kernel, x, weight)(*operands), x, weight)


@needs_gpu
def test_other_kernels_are_undisturbed(rng):
    """Each eval here is a graph of one kernel, so MLX runs them all in the same graph node."""
    x, weight = exact_operands(rng, (300, 520, 192), None)
    product, small = bound(cuda.DENSE, x, weight), mx.zeros(999)
    mx.eval(x, weight, small)
    for turn in range(1, 4):
        mx.eval(product(x, weight))
        assert (np.array(small + turn) == turn).all()
