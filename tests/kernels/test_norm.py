"""The modulated norm: its kernels against its definition, and its fallback."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from qsabench import InputError
from qsabench.kernels import probe
from qsabench.kernels.norm import fast, launch, metal
from tests.kernels.test_matmul_cuda import needs_gpu, strided, unaligned
from tests.metal_emulation import emulate, emulated_and_on_device, precompile
from tests.metal_emulation.cases import floats

EPS = 1e-3
CASES = [((3, 5376), mx.bfloat16), ((2, 2, 301), mx.float16), ((8,), mx.float32), ((1, 14340), mx.bfloat16)]


def arrays(shape, dtype):
    # Rows of unlike size show a norm over the wrong values, and tiny ones a wrong epsilon.
    sizes = mx.array(10.0 ** np.random.default_rng(0).uniform(-2, 1, (*shape[:-1], 1)), mx.float32)
    x = (probe.noise(shape, mx.float32, seed=0) * sizes).astype(dtype)
    return x, *(probe.noise(shape[-1:], dtype, seed) for seed in (1, 2, 3))


def assert_follows_definition(y, given, steps=0.51):
    x, weight, scale, shift = (floats(each).astype(np.float64) for each in given)
    scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight * (1 + scale)
    assert (y.shape, y.dtype) == (x.shape, given[0].dtype)
    limit = steps * mx.finfo(y.dtype).eps * (np.abs(scaled) + np.abs(shift)) + 1e-5
    assert (np.abs(floats(y) - scaled - shift) <= limit).all()


def on_metal(*given):
    return metal.KERNELS.norm.bind(*given, EPS)(*given)


@pytest.fixture(scope="module")
def compiled_together():
    precompile([partial(on_metal, *arrays(*case)) for case in CASES])


@emulated_and_on_device
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_metal_kernel(run, case, compiled_together):
    given = arrays(*case)
    assert_follows_definition(run(lambda: on_metal(*given)), given)
    assert run(lambda: metal.probe(*given, EPS)) is None


def test_the_probe_notices_unwritten_output():
    fault = ("(channel < WIDTH) y", "(channel < WIDTH - 1) y")
    assert emulate(lambda: metal.probe(*arrays(*CASES[2]), EPS), fault) == probe.UNWRITTEN


@needs_gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cuda_kernel_under_compile(case):
    given = arrays(*case)
    assert fast.choose(*given, EPS).implementation == "CUDA kernel"
    assert_follows_definition(mx.compile(partial(fast.modulated_norm, eps=EPS))(*given), given)


@needs_gpu
@pytest.mark.parametrize("view", [strided, unaligned])
def test_views_on_cuda(view):
    given = arrays(*CASES[0])
    for place in range(len(given)):
        viewed = [view(each) if at == place else each for at, each in enumerate(given)]
        assert_follows_definition(fast.modulated_norm(*viewed, EPS), given)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_fallback(case):
    given = arrays(*case)
    assert_follows_definition(fast.MODULATED_NORM.fallback(*given, EPS).function(*given), given, steps=4)


@pytest.mark.parametrize("run", [emulate, pytest.param(None, marks=needs_gpu)], ids=["metal", "cuda"])
@pytest.mark.parametrize(
    ("table", "index"),
    [((2, 1, 16), None), ((3, 16), None), ((4, 16), [3, 0, -2]), ((4, 16), [[1], [2]])],
    ids=str,
)
def test_a_modulation_for_each_sequence_or_token(table, index, run):
    x, weight, *_ = arrays((2, 3, 16), mx.float32)
    given, index = (
        (x, weight, *(probe.noise(table, x.dtype, seed) for seed in (4, 5))),
        index and mx.array(index),
    )
    picked = given if index is None else (x, weight, given[2][index], given[3][index])
    assert launch.unsupported(*given, EPS, index) is None
    assert_follows_definition(fast.modulated_norm(*given, EPS, index=index), picked, steps=4)
    if run:
        y = run(lambda: metal.KERNELS.norm.bind(*given, EPS, index=index)(*given, index=index))
        assert_follows_definition(y, picked, steps=4)


def test_a_modulation_that_is_not_by_channel_falls_back():
    x, weight, *_ = arrays((2, 3, 16), mx.float32)
    assert "for every array" in launch.unsupported(x, None, 0.0, weight, EPS)
    given = x, weight, *(probe.noise((2, 3, 1), x.dtype, seed) for seed in (4, 5))
    assert "for each channel" in launch.unsupported(*given, EPS)
    assert fast.choose(*given, EPS).implementation == "plain MLX"
    assert_follows_definition(fast.modulated_norm(*given, EPS), given, steps=4)


@pytest.mark.parametrize(
    ("shape", "reason"), [((0, 16), "no rows"), ((2, 4), "width of 4"), ((1, 40_000), "width of 40,000")]
)
def test_limits_are_explained(shape, reason):
    x, weight = mx.zeros(shape, mx.bfloat16), mx.zeros(shape[-1], mx.bfloat16)
    assert reason in launch.unsupported(x, weight, weight, weight, EPS)
    assert "the same for every array" in launch.unsupported(x, weight.astype(mx.float32), weight, weight, EPS)


def test_a_launch_builds_its_source_once():
    built = []

    def kernel(inputs, **_):
        built.append(1)
        return [inputs[0], inputs[0]]

    given = arrays(*CASES[2])
    norm = launch.bind_norm(kernel, *given, EPS)
    assert [norm(given[0] + step, *given[1:])[0].item() for step in (0, 1)] == (
        given[0][0] + mx.arange(2)
    ).tolist()
    assert built == [1]


@pytest.mark.parametrize(
    ("table", "index", "words"),
    [
        ((2, 16), [0, 1], "whole numbers"),
        ((2, 16), mx.zeros(2), "whole numbers"),
        ((16,), mx.arange(2), "matrix"),
    ],
)
def test_an_index_that_picks_no_rows_is_named(table, index, words):
    with pytest.raises(InputError, match=words):
        fast.modulated_norm(mx.ones((2, 16)), mx.ones(16), mx.ones(table), mx.ones(table), index=index)
