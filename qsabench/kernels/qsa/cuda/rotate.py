"""Launching rotate.cu."""

import mlx.core as mx

from qsabench.kernels.qsa.cuda.launch import ceil_div, launch, program
from qsabench.kernels.qsa.plain import EPSILON, Rotation

WARPS = 8


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: int) -> mx.array:
    return _rotated(x, weight, rotation, x.shape, 1, x.shape[1], pos)


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: int) -> mx.array:
    return _rotated(raw, weight, rotation, (raw.shape[0] // ratio, raw.shape[1]), ratio, 1, first_block)


def _rotated(
    x: mx.array,
    weight: mx.array,
    rotation: Rotation,
    shape: tuple[int, ...],
    pooled: int,
    heads: int,
    first: int,
) -> mx.array:
    width, vectors = shape[-1], shape[0] * heads
    return launch(
        program("rotate", x.dtype, WIDTH=width, POOLED=pooled, WARPS=WARPS, EPSILON=f"{EPSILON}f"),
        [x, weight, rotation.frequencies],
        [(shape, x.dtype)],
        [vectors, heads, rotation.width // 2, first, float(rotation.amplitude)],
        (ceil_div(vectors, WARPS), 1, 1),
        32 * WARPS,
    )[0]
