"""The definition of `silu_mul_fp8`, in MLX operations."""

import mlx.core as mx

NAN_CODE = 0x7F
# The share of codes in which a kernel may differ from this version, each by one step. GPUs approximate
# the exponential, which now and then tips the first rounding.
MOST_DIFFERING = 0.001

Scale = mx.array | float


def silu_mul_fp8(x: mx.array, scale: Scale) -> mx.array:
    """[..., 2 * width], gate half first, to the float8 e4m3 codes of silu(gate) * up / scale, as uint8.

    Values beyond ±448, infinities included, saturate. NaN gives the code 0x7F, which decodes to NaN.
    """
    gate, up = mx.split(x, 2, axis=-1)
    return quantised(gate, up, reciprocal(scale))


def quantised(gate: mx.array, up: mx.array, factor: mx.array) -> mx.array:
    """The activation and the product each round to the input's type, as they do in an unfused model."""
    wide = gate.astype(mx.float32)
    activation = (wide / (1 + mx.exp(-wide))).astype(gate.dtype)
    scaled = (activation * up).astype(mx.float32) * factor
    # By itself, `to_fp8` would pass NaN off as ±448.
    return mx.where(mx.isnan(scaled), NAN_CODE, mx.to_fp8(scaled))


def reciprocal(scale: Scale) -> mx.array:
    return 1 / as_array(scale).reshape(())


def as_array(scale: Scale) -> mx.array:
    return scale.astype(mx.float32) if isinstance(scale, mx.array) else mx.array(float(scale))


def steps(codes: mx.array) -> mx.array:
    """Codes as signed counts of steps from zero, so that neighbouring values differ by one."""
    size = (codes & 0x7F).astype(mx.int16)
    return mx.where(codes > 0x7F, -size, size)


def agree(codes: mx.array, expected: mx.array) -> bool:
    """Whether a kernel's codes are as close to this version's as they must be."""
    if (codes.shape, codes.dtype) != (expected.shape, expected.dtype):
        return False
    near = mx.all(mx.abs(steps(codes) - steps(expected)) <= 1)
    return bool(near) and int(mx.sum(mx.not_equal(codes, expected))) <= MOST_DIFFERING * expected.size


def snapped(codes: mx.array, expected: mx.array) -> mx.array:
    """`expected` if `codes` agree with it, and else `codes`, for a check that compares integers exactly."""
    return expected if agree(codes, expected) else codes
