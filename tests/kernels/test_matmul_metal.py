"""The Metal matmul kernels against MLX's products."""

import json
import platform
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import probe
from qsabench.kernels.matmul import metal, plain
from qsabench.kernels.matmul.config import TileConfig, tile_at
from tests.conftest import SHARED
from tests.metal_emulation import emulate, emulated_and_on_device, needs_apple_gpu, precompile
from tests.metal_emulation.cases import Product, floats
from tests.metal_emulation.marks import on_device

REFERENCE = SHARED / "reference" / "m5pro_first_block.json"
DEPTHS = {"fc2": 14336, "fc1": 5376}
SWEEP = [(name, config) for name, depth in DEPTHS.items() for config in metal.configurations(depth)["mpp"]]
SIMDGROUP = metal.configurations(5376)["simdgroup"]
PIECES = metal.configurations(5376)["mpp_pieces"]
FIRST = {kernel: configs[0] for kernel, configs in metal.configurations(5376).items()}


def ragged(kernel, config, rows=21):
    """Whole and cut tiles over two bands of the walk, then a depth with an odd remainder."""
    m, n, k = config.tile
    shapes = [(max(config.walk, 1) * m + rows, n + 19, 2 * k), (m + rows, n + 19, k + 37)]
    return [Product(kernel, config, shape) for shape in shapes]


def corners(kernel):
    whole, cut = ragged(kernel, FIRST[kernel])
    m, n, k = FIRST[kernel].tile
    return {
        "float16": replace(whole, dtype=mx.float16),
        "float32": replace(whole, dtype=mx.float32),
        "float32, odd depth": replace(cut, dtype=mx.float32),
        "no edges": replace(whole, shape=(2 * m, 2 * n, k)),
        "one row": replace(whole, shape=(1, n + 3, k)),
        "one column": replace(whole, shape=(m + 3, 1, k)),
        "shallow": replace(whole, shape=(9, 10, 1)),
        "8 bits": replace(whole, shape=(m + 5, n + 3, 256), bits=8),
        "4 bits": replace(whole, shape=(m + 5, n + 3, 192), bits=4),
        "8 bits in groups of 32": replace(whole, shape=(5, 9, 96), bits=8, group_size=32, dtype=mx.float16),
        "4 bits in groups of 128": replace(
            whole, shape=(5, 9, 256), bits=4, group_size=128, dtype=mx.float32
        ),
        "constant scales": replace(whole, shape=(3, 2, 64), bits=8),
    }


CORNERS = {f"{kernel}, {name}": case for kernel in FIRST for name, case in corners(kernel).items()}


def label(value):
    if isinstance(value, TileConfig):
        return "{}x{}x{}".format(*value.tile) + f"-s{value.simdgroups}-w{value.walk}"
    return None


def skip_without_mpp(run, kernel):
    if run is on_device and kernel != "simdgroup" and (reason := metal.mpp_unavailable()):
        pytest.skip(f"needs an Apple GPU with MPP: {reason}")


@pytest.fixture(scope="module")
def compiled_together():
    grids = [("mpp", config) for _, config in SWEEP] + [("simdgroup", config) for config in SIMDGROUP]
    grids += [("mpp_pieces", config) for config in PIECES]
    precompile([*(Product(kernel, config, (8, 8, 8)) for kernel, config in grids), *CORNERS.values()])


@emulated_and_on_device
@pytest.mark.parametrize(("operator", "config"), SWEEP, ids=label)
def test_mpp_sweep(compiled_together, run, operator, config):
    skip_without_mpp(run, "mpp")
    # The operators share configurations, so each cuts its last tile at another height.
    for case in ragged("mpp", config, rows={"fc2": 21, "fc1": 1}[operator]):
        case.verify(run(case))


@emulated_and_on_device
@pytest.mark.parametrize("config", PIECES, ids=label)
def test_pieces_sweep(compiled_together, run, config):
    skip_without_mpp(run, "mpp_pieces")
    # The last tile's lower pieces lie outside the output, or are cut.
    for case in ragged("mpp_pieces", config, rows=37 if config.walk else 21):
        case.verify(run(case))


@emulated_and_on_device
@pytest.mark.parametrize("config", SIMDGROUP, ids=label)
def test_simdgroup_sweep(compiled_together, run, config):
    for case in ragged("simdgroup", config):
        case.verify(run(case))


@emulated_and_on_device
@pytest.mark.parametrize("name", CORNERS)
def test_corners(compiled_together, run, name):
    skip_without_mpp(run, CORNERS[name].kernel)
    CORNERS[name].verify(run(CORNERS[name]))


@emulated_and_on_device
@pytest.mark.parametrize("kernel", FIRST)
def test_sums_in_float32_and_reads_the_arrays_it_is_given(compiled_together, run, kernel):
    skip_without_mpp(run, kernel)
    x, w = probe.noise((70, 256), mx.bfloat16, seed=0), probe.noise((130, 256), mx.bfloat16, seed=1)
    y = run(lambda: metal.bind(kernel, mx.zeros_like(x), mx.zeros_like(w), FIRST[kernel])(x, w))
    exact = floats(x).astype(np.float64) @ floats(w).T
    # Half a step of bfloat16, and float32's error in a sum of this size.
    np.testing.assert_allclose(floats(y), exact, rtol=2.0**-8, atol=1e-4)


@emulated_and_on_device
@pytest.mark.parametrize("walk", [0, 8])
def test_walk_is_that_of_tile_at(run, walk):
    rows, columns = 19, 3
    header = Path(metal.__file__).with_name("tile.metal").read_text(encoding="utf-8")
    body = """
        const int index = thread_position_in_grid.x;
        const qsabench::Tile tile = qsabench::tile_at<16, 32, WALK>(index, size[0], size[1]);
        order[2 * index] = tile.row / 16;
        order[2 * index + 1] = tile.column / 32;
    """

    def visit():
        return mx.fast.metal_kernel("visit", ["size"], ["order"], body, header)(
            inputs=[mx.array([16 * rows - 5, 32 * columns - 5])],
            template=[("WALK", walk)],
            grid=(rows * columns, 1, 1),
            threadgroup=(32, 1, 1),
            output_shapes=[(rows * columns, 2)],
            output_dtypes=[mx.int32],
        )[0]

    assert run(visit).tolist() == [list(tile_at(i, rows, columns, walk)) for i in range(rows * columns)]


def test_sweep_has_24_and_36_configurations():
    assert [len(set(metal.configurations(depth)["mpp"])) for depth in (5376, 14336)] == [24, 36]


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs the reference run in ../shared")
def test_sweep_is_the_reference_runs():
    trials = [trial for trial in json.loads(REFERENCE.read_text())["trials"] if trial["group"] == "mpp"]
    assert [
        (t["operator"], TileConfig(tuple(t["tile"]), t["simdgroups"], t["walk"])) for t in trials
    ] == SWEEP


@pytest.mark.parametrize(("depth", "steps"), [(576, {128, 256}), (384, {128}), (1536, {128, 256, 512})])
def test_tile_k_divides_the_depth_where_any_does(depth, steps):
    assert {config.tile[2] for config in metal.configurations(depth)["mpp"]} == steps


X, W = mx.zeros((4, 64), mx.bfloat16), mx.zeros((6, 64), mx.bfloat16)


@pytest.mark.parametrize(
    ("kernel", "x", "weight", "config", "reason"),
    [
        ("mpp", X.astype(mx.int32), W, FIRST["mpp"], "do not take"),
        ("mpp", X, W.astype(mx.float16), FIRST["mpp"], "differ in dtype"),
        ("mpp", X, plain.QuantizedWeight.of(W.astype(mx.float32), 8), FIRST["mpp"], "differ in dtype"),
        ("mpp", X, W[:, :32], FIRST["mpp"], "not .M, K. and .N, K."),
        ("mpp", X[None], W, FIRST["mpp"], "not .M, K. and .N, K."),
        ("mpp", X[:, :1], W[:, :1], FIRST["mpp"], "fewer than 8 elements"),
        ("mpp", X, plain.QuantizedWeight.of(W, 6), FIRST["mpp"], "not 6"),
        ("mpp", X, W, TileConfig((64, 64, 48), 4), "multiple of 32"),
        ("mpp", X, W, TileConfig((64, 64, 0), 4), "must be positive"),
        ("mpp", X, W, TileConfig((64, 64, 64), 33), "1 to 32 simdgroups"),
        ("mpp", mx.zeros((2**20, 8)), mx.zeros((2**20, 8)), FIRST["mpp"], "more threads"),
        ("mpp_pieces", X, W, TileConfig((64, 128, 64), 4), "one 32 x 32 piece"),
        ("mpp_pieces", X, W, TileConfig((64, 64, 48), 4), "multiple of 32"),
        ("simdgroup", X, W, TileConfig((64, 64, 16), 1), "two abreast"),
        ("simdgroup", X, W, TileConfig((32, 32, 8), 4), "divide evenly"),
        ("simdgroup", X, W, TileConfig((64, 64, 64), 4), "32 KiB"),
    ],
)
def test_refusals_give_their_reason(kernel, x, weight, config, reason):
    with pytest.raises(ValueError, match=reason) as refusal:
        metal.bind(kernel, x, weight, config)
    assert metal.unsupported(kernel, x, weight, config) == str(refusal.value)
    assert metal.probe(kernel, x, weight, config) == str(refusal.value)


def test_unknown_kernel_is_an_error():
    with pytest.raises(ValueError, match="choose from mpp, mpp_pieces, mpp_layer, simdgroup"):
        metal.unsupported("wgmma", X, W, FIRST["mpp"])


@emulated_and_on_device
@pytest.mark.parametrize("kernel", FIRST)
@pytest.mark.parametrize(("depth", "bits"), [(5376, None), (577, None), (576, 8), (5376, 4)])
def test_probe_passes(compiled_together, run, kernel, depth, bits):
    skip_without_mpp(run, kernel)
    x = mx.zeros((2, depth), mx.bfloat16)
    weight = plain.QuantizedWeight.of(x, bits) if bits else x
    assert run(lambda: metal.probe(kernel, x, weight, FIRST[kernel])) is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (("if (row < rows &&", "if (row < rows - 1 &&"), probe.UNWRITTEN),
        (("slice<TILE_K, TILE_N>(k, 0)", "slice<TILE_K, TILE_N>(0, 0)"), probe.WRONG_VALUES),
    ],
)
def test_probe_notices(fault, cause):
    x = mx.zeros((2, 5376), mx.bfloat16)
    assert emulate(lambda: metal.probe("mpp", x, x, FIRST["mpp"]), fault) == cause


def test_probe_gives_one_text_for_one_cause():
    fault = ("sums.get_capacity()", "sums.capacity()")
    configs = SWEEP[0][1], SWEEP[-1][1]
    (text,) = emulate(lambda: {metal.probe("mpp", X, W, config) for config in configs}, fault)
    assert "no member named 'capacity'" in text


@pytest.fixture
def mac(monkeypatch):
    """Pretends to be a Mac of some release, whose probe gives `failure`."""

    def pretend(release, failure=None):
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
        monkeypatch.setattr(metal, "probe", lambda *_: failure)

    metal.mpp_unavailable.cache_clear()
    yield pretend
    metal.mpp_unavailable.cache_clear()


@pytest.mark.parametrize("release", ["15.7.3", "26", "26.1"])
def test_mpp_needs_a_recent_system(mac, release):
    mac(release)
    assert metal.mpp_unavailable() == f"MPP needs macOS 26.2 or later, and this is {release}"


@pytest.mark.parametrize("release", ["26.2", "26.10", "27.0.1", "16.0", "10.16", ""])
@pytest.mark.parametrize("failure", [None, "no such header"])
def test_the_probe_decides_on_other_systems(mac, release, failure):
    mac(release, failure)
    assert metal.mpp_unavailable() == (failure and "MPP does not work on this Mac: no such header")


def test_mpp_needs_metal(mac, monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert metal.mpp_unavailable() == "MPP needs an Apple GPU"


@needs_apple_gpu
def test_mpp_works_where_the_system_and_chip_have_it():
    # The other device tests skip when the probe fails, so without this one a broken kernel would pass.
    reason = metal.mpp_unavailable()
    if reason and ("needs macOS" in reason or "Paravirtual" in mx.device_info(mx.gpu)["device_name"]):
        pytest.skip(f"needs an Apple GPU with MPP: {reason}")
    assert reason is None
