"""The definition of the modulated norm, in MLX operations."""

import mlx.core as mx


def modulated_norm(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x, weight, eps) * (1 + scale) + shift
