"""The definition of the modulated norm, in MLX operations."""

import mlx.core as mx

from qsabench.kernels.int8 import Int8Activation
from qsabench.kernels.modulation import picked


def modulated_norm(
    x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float, index: mx.array | None = None
) -> mx.array:
    return mx.fast.rms_norm(x, weight, eps) * (1 + picked(scale, index)) + picked(shift, index)


def modulated_norm_int8(
    x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float, index: mx.array | None = None
) -> Int8Activation:
    return Int8Activation.of(modulated_norm(x, weight, scale, shift, eps, index))
