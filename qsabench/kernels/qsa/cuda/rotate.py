"""Launching rotate.cu."""

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.cuda.launch import launcher, program
from qsabench.kernels.qsa.plain import EPSILON, Rotation
from qsabench.kernels.qsa.plans import Plan

WARPS = 8


def plan_norm_rotate(x: mx.array, *_: object) -> Plan[mx.array]:
    return _plan(x.shape, x.dtype, 1, x.shape[1])


def plan_pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, *_: object) -> Plan[mx.array]:
    rotated = _plan((raw.shape[0] // ratio, raw.shape[1]), raw.dtype, ratio, 1)
    return lambda raw, weight, rotation, _, first_block: rotated(raw, weight, rotation, first_block)


def _plan(shape: tuple[int, ...], dtype: mx.Dtype, pooled: int, heads: int) -> Plan[mx.array]:
    width, vectors = shape[-1], shape[0] * heads
    kernel = program("rotate.cu", dtype=dtype, WIDTH=width, POOLED=pooled, WARPS=WARPS, EPSILON=f"{EPSILON}f")
    launch = launcher(kernel, [(shape, dtype)], (ceil_div(vectors, WARPS), 1, 1), 32 * WARPS)

    def rotated(x: mx.array, weight: mx.array, rotation: Rotation, first: int) -> mx.array:
        scalars = [vectors, heads, rotation.width // 2, first, float(rotation.amplitude)]
        return launch(inputs=[x, weight, rotation.frequencies], scalars=scalars)[0]

    return rotated
