"""Norm, RoPE and pooling in one pass on Apple GPUs."""

import mlx.core as mx

from qsabench.kernels.qsa.metal.launch import SIMDGROUP, ceil_div, launch, scalar
from qsabench.kernels.qsa.plain import EPSILON, Position, Rotation

_SIMDGROUPS = 4


def norm_rotate(
    x: mx.array, weight: mx.array, rotation: Rotation, pos: Position, *, fill_outputs: bool = False
) -> mx.array:
    return _rotate(x, weight, rotation, pos, x.shape, x.shape[1], 1, fill_outputs)


def pool(
    raw: mx.array,
    weight: mx.array,
    rotation: Rotation,
    ratio: int,
    first_block: Position,
    *,
    fill_outputs: bool = False,
) -> mx.array:
    return _rotate(
        raw, weight, rotation, first_block, (raw.shape[0] // ratio, raw.shape[1]), 1, ratio, fill_outputs
    )


def _rotate(
    x: mx.array,
    weight: mx.array,
    rotation: Rotation,
    pos: Position,
    shape: tuple[int, ...],
    heads: int,
    ratio: int,
    fill_outputs: bool,
) -> mx.array:
    dtype = mx.result_type(x, weight)
    count = shape[0] * heads
    if not count:
        return mx.zeros(shape, dtype)
    inputs: dict[str, mx.array | int | float] = {
        "x": x,
        "weight": weight,
        "frequencies": rotation.frequencies,
        "amplitude": float(rotation.amplitude),
        "eps": EPSILON,
        "pos": scalar(pos),
        "count": count,
    }
    constants: dict[str, mx.Dtype | int] = {
        "T": x.dtype,
        "U": dtype,
        "WIDTH": shape[-1],
        "PAIRS": rotation.width // 2,
        "HEADS": heads,
        "RATIO": ratio,
        "SIMDGROUPS": _SIMDGROUPS,
    }
    groups = (ceil_div(count, _SIMDGROUPS), 1, 1)
    threads = SIMDGROUP * _SIMDGROUPS
    return launch(
        "rotate", inputs, {"y": (shape, dtype)}, constants, groups, threads, fill_outputs=fill_outputs
    )[0]
