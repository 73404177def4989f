"""Norm, RoPE and pooling in one pass on Apple GPUs."""

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.metal.launch import SIMDGROUP, launcher, scalar
from qsabench.kernels.qsa.plain import EPSILON, Position, Rotation
from qsabench.kernels.qsa.plans import Plan

_SIMDGROUPS = 4


def plan_norm_rotate(
    x: mx.array, weight: mx.array, rotation: Rotation, *_: object, fill_outputs: bool = False
) -> Plan[mx.array]:
    return _plan(x, weight, rotation, x.shape, x.shape[1], 1, fill_outputs)


def plan_pool(
    raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, *_: object, fill_outputs: bool = False
) -> Plan[mx.array]:
    rotated = _plan(raw, weight, rotation, (raw.shape[0] // ratio, raw.shape[1]), 1, ratio, fill_outputs)
    return lambda raw, weight, rotation, _, first_block: rotated(raw, weight, rotation, first_block)


def _plan(
    x: mx.array,
    weight: mx.array,
    rotation: Rotation,
    shape: tuple[int, ...],
    heads: int,
    ratio: int,
    fill_outputs: bool,
) -> Plan[mx.array]:
    dtype = mx.result_type(x, weight)
    count = shape[0] * heads
    if not count:
        return lambda *_: mx.zeros(shape, dtype)
    constants: dict[str, mx.Dtype | int] = {
        "T": x.dtype,
        "U": dtype,
        "WIDTH": shape[-1],
        "PAIRS": rotation.width // 2,
        "HEADS": heads,
        "RATIO": ratio,
        "SIMDGROUPS": _SIMDGROUPS,
    }
    launch = launcher(
        "rotate",
        ("x", "weight", "frequencies", "amplitude", "eps", "pos", "count"),
        {"y": (shape, dtype)},
        constants,
        (ceil_div(count, _SIMDGROUPS), 1, 1),
        SIMDGROUP * _SIMDGROUPS,
        fill_outputs=fill_outputs,
    )

    def rotated(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> mx.array:
        return launch(
            x, weight, rotation.frequencies, float(rotation.amplitude), EPSILON, scalar(pos), count
        )[0]

    return rotated
