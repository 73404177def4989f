"""Seeded inputs for `silu_mul_fp8`, an answer that owes nothing to MLX, and the configs to try."""

import json
import zlib

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SiluConfig
from tests.conftest import SHARED

DTYPES = [pytest.param(mx.bfloat16, id="bfloat16"), pytest.param(mx.float16, id="float16")]
REFERENCE = SHARED / "reference" / "silu_mul_fp8_configs.json"
SCALE = 0.37

# Between them, these take every branch of the tiling.
CONFIGS = {
    "default": DEFAULT,
    "long runs": SiluConfig((32, 128), (True,), num_warps=1),
    "down the columns": SiluConfig((8, 32), (True,), ((1, 0),), num_warps=2),
    "idle threads": SiluConfig((1, 4), num_warps=2),
    "pairs": SiluConfig((2, 32), num_warps=1),
    "narrow": SiluConfig((64, 4), loop_orders=((1, 0),), num_warps=1),
    "bands of tokens": SiluConfig((4, 64), l2_groupings=(4,), num_warps=1),
    "bands of columns": SiluConfig((8, 32), loop_orders=((1, 0),), l2_groupings=(3,), num_warps=1),
}
# Of the output: whole vectors but partial tiles, an odd width, leading dimensions, and one element.
SHAPES = [(19, 200), (21, 131), (2, 3, 72), (1,)]

_CODES = np.arange(127)
_VALUES = np.where(_CODES < 8, _CODES / 512, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))


def operands(shape, dtype, seed=0):
    """An input for an output of `shape`."""
    rng = np.random.default_rng([zlib.crc32(repr(seed).encode()), *shape])
    return mx.array(2 * rng.standard_normal((*shape[:-1], 2 * shape[-1]), np.float32)).astype(dtype)


def every_value(dtype, partner, as_gate):
    """Each of the 65,536 bit patterns as the gate, or as the up value, beside one `partner`."""
    patterns = mx.arange(2**16).astype(mx.uint16).view(dtype).reshape(256, 256)
    halves = [patterns, mx.full(patterns.shape, partner, dtype)]
    return mx.concatenate(halves if as_gate else halves[::-1], axis=-1)


def expected_codes(x, scale):
    gate, up = np.split(np.array(x.astype(mx.float32)), 2, axis=-1)
    with np.errstate(all="ignore"):
        activation = _rounded(gate / (1 + np.exp(-gate)), x.dtype)
        scaled = _rounded(activation * up, x.dtype) * (np.float32(1) / np.float32(scale))
        size = np.minimum(np.abs(np.nan_to_num(scaled)).astype(np.float64), _VALUES[-1])
    middles = (_VALUES[1:] + _VALUES[:-1]) / 2
    below, above = (np.searchsorted(middles, size, side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) + 128 * np.signbit(scaled)
    return np.where(np.isnan(scaled), 0x7F, codes).astype(np.uint8)


def assert_close(codes, x, scale=SCALE):
    """At most 0.1% of the codes differ, each by one."""
    expected = expected_codes(x, scale)
    assert (codes.shape, codes.dtype) == (expected.shape, mx.uint8)
    got = np.array(codes)
    assert np.array_equal(got & 0x7F == 0x7F, expected == 0x7F), "NaN on one side alone"
    assert np.abs(got.astype(int) - expected).max() <= 1
    assert np.mean(got != expected) <= 0.001


def reference_configs():
    """The config of each entry of vLLM's table."""
    if not REFERENCE.exists():
        pytest.skip("needs vLLM's table in ../shared")
    platforms = json.loads(REFERENCE.read_text(encoding="utf-8"))
    return [SiluConfig.from_fields(fields) for configs in platforms.values() for fields in configs.values()]


def _rounded(values, dtype):
    if dtype == mx.float16:
        return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(values), values, nearest)
