"""The definition of `silu_mul_fp8`, against answers worked out without MLX."""

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels.silu_mul_fp8 import plain
from tests.kernels.silu_cases import (
    DTYPES,
    SCALE,
    SHAPES,
    assert_close,
    every_value,
    expected_codes,
    operands,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [*SHAPES, (64, 2880)])
def test_matches_numpy(dtype, shape):
    x = operands(shape, dtype)
    assert_close(plain.silu_mul_fp8(x, mx.array([SCALE])), x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("partner", "as_gate"), [(1.3, True), (1.3, False), (0.0, False)])
def test_every_value(dtype, partner, as_gate):
    x = every_value(dtype, partner, as_gate)
    assert_close(plain.silu_mul_fp8(x, SCALE), x)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_the_numpy_answer_matches_torch(name):
    torch = pytest.importorskip("torch")
    x = operands((64, 1024), getattr(mx, name))
    gate, up = torch.tensor(np.array(x.astype(mx.float32))).to(getattr(torch, name)).chunk(2, dim=-1)
    scaled = (torch.nn.functional.silu(gate) * up).float() * torch.tensor(0.01).reciprocal()
    codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert np.mean(codes == expected_codes(x, 0.01)) > 0.9999


def test_the_middle_roundings_matter():
    x = operands((64, 1024), mx.bfloat16)
    assert not plain.agree(plain.silu_mul_fp8(x.astype(mx.float32), SCALE), plain.silu_mul_fp8(x, SCALE))


def test_infinity_saturates_and_nan_stays():
    x = mx.array([100, 100, mx.inf, mx.nan, -mx.inf, 1, 100, -100, 1, 1, 1, -mx.nan], mx.bfloat16)
    assert plain.silu_mul_fp8(x, 1).tolist() == [0x7E, 0xFE, 0x7E, 0x7F, 0x7F, 0x7F]


def test_agreement_is_few_codes_and_one_step():
    expected = mx.full((2000,), 0x20, mx.uint8)

    def changed(count, code):
        return mx.where(mx.arange(2000) < count, code, expected)

    assert plain.agree(changed(2, 0x21), expected)
    assert not any(plain.agree(changed(*change), expected) for change in [(3, 0x21), (1, 0x22), (1, 0xA0)])
    assert not plain.agree(expected[:5], expected)
