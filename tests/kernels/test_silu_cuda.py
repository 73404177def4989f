"""The CUDA `silu_mul_fp8`: its arithmetic on the host anywhere, and its results where there is a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import pytest

from qsabench.kernels.silu_mul_fp8 import cuda, kernel, plain, tiling
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SiluConfig, space
from tests.kernels.cuda_sources import sources_of
from tests.kernels.silu_cases import (
    CONFIGS,
    DTYPES,
    SCALE,
    SHAPES,
    assert_close,
    every_value,
    operands,
    reference_configs,
)

needs_gpu = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")


def run(x, config, scale=SCALE):
    return kernel.bind(x, scale, config)(x, scale)


def check_all(configs, dtype, shapes):
    """Each run has its own input, so that a recycled buffer never holds the right answer already."""
    distinct = list({cuda.program(config, dtype): config for config in configs}.values())
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(kernel.precompile, dtype=dtype), distinct))
    for config in distinct:
        for shape in shapes:
            x = operands(shape, dtype, config)
            assert_close(run(x, config), x)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 512, 2880, 4181, 14336, 2**30 - 1, 2**30])
def test_division_is_exact(divisor):
    multiplier, shift = cuda.division(divisor)
    assert 2**31 <= multiplier < 2**32
    last = (2**31 - 1) // divisor * divisor
    for n in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert (2 * n * multiplier >> 32) >> shift == n // divisor


def test_one_program_serves_every_shape(monkeypatch):
    monkeypatch.setattr(cuda, "_capability", lambda: (9, 0))
    inputs = [operands(shape, mx.bfloat16) for shape in SHAPES]
    assert len(set(sources_of(lambda: [cuda.bind(x, DEFAULT)(x, SCALE) for x in inputs]))) == 1


def test_the_space_has_no_two_alike():
    assert len({cuda.program(config, mx.bfloat16) for config in space("cuda")}) == len(space("cuda"))


def test_flattened_configs_of_one_area_share_a_program():
    one, other = SiluConfig((32, 64), (True,), l2_groupings=(2,)), SiluConfig((1, 2048), (True,))
    assert cuda.program(one, mx.float16) == cuda.program(other, mx.float16)


def test_an_old_card_is_unsupported(monkeypatch):
    monkeypatch.setattr(cuda, "_capability", lambda: (8, 0))
    assert "8.9" in cuda.unsupported(operands((2, 8), mx.float16), DEFAULT)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_configs_match_the_reference(dtype):
    check_all([*CONFIGS.values(), *space("cuda")], dtype, [*SHAPES, (37, 2880)])


@needs_gpu
def test_every_config_of_the_vllm_table_runs():
    check_all(reference_configs(), mx.bfloat16, [(139, 520), (21, 131)])


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("partner", "as_gate"), [(1.3, True), (1.3, False), (0.0, False)])
def test_every_value(dtype, partner, as_gate):
    x = every_value(dtype, partner, as_gate)
    assert_close(run(x, DEFAULT), x)
    assert_close(plain.silu_mul_fp8(x, SCALE), x)


@needs_gpu
def test_slices_need_no_alignment():
    whole = operands((41, 256), mx.bfloat16)
    for x in (whole.reshape(-1)[3 : 3 + 40 * 512].reshape(40, 512), whole[::2], whole[:, 16:48]):
        assert_close(run(x, DEFAULT), x)


@needs_gpu
def test_follows_the_scale_it_is_given():
    x = operands((9, 256), mx.float16)
    bound = kernel.bind(x, 1.0, DEFAULT)
    for scale in (0.5, 3.0, -0.01):
        assert_close(bound(x, mx.array([scale])), x, scale)
        assert_close(mx.compile(kernel.silu_mul_fp8)(x, mx.array([scale])), x, scale)


@needs_gpu
def test_a_large_input_takes_several_launches(monkeypatch):
    monkeypatch.setattr(tiling, "MOST_ELEMENTS", 1000)
    x = operands((3, 7, 136), mx.bfloat16)
    assert_close(run(x, DEFAULT), x)


@needs_gpu
def test_agrees_with_plain_at_full_size():
    x = mx.random.normal((4181, 2 * 14336), key=mx.random.key(0)).astype(mx.bfloat16)
    assert plain.agree(kernel.silu_mul_fp8(x, SCALE), plain.silu_mul_fp8(x, SCALE))
