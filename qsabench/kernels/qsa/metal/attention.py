"""Sparse attention on Apple GPUs."""

from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.metal.launch import SIMDGROUP, launcher, power_of_two, scalar
from qsabench.kernels.qsa.plans import Plan

# A wider head would not leave a simdgroup's queries and sums in registers.
MAX_WIDTH = 256
# Keys are split until there are about this many threadgroups: two for each core of the largest GPUs.
BUSY_GROUPS = 160
# The slots of one step of attend.metal.
TILE = 16

# A shorter split would write more in partial sums than it reads in keys and values.
_LEAST_TILES = 2
_MOST_SIMDGROUPS = 4
_CHUNK = 32
_BAND = 8


def plan_attend(*args: Any, splits: int | None = None, fill_outputs: bool = False) -> Plan[mx.array]:
    """Plan attention. `splits` overrides the number of shares into which a row's tokens are divided."""
    q, keys, _values, ids, _valid, _pos, ratio, _scale = args
    (rows, heads, width), kept, whole = q.shape, ids.shape[1], (q.shape, q.dtype)
    if not rows:
        return lambda *_: mx.zeros(*whole)
    group = heads // keys.shape[0]
    bands = min(ceil_div(group, _BAND), 2)
    head_groups = keys.shape[0] * ceil_div(group, _BAND * bands)
    simdgroups = min(power_of_two(ceil_div(width, _CHUNK)), _MOST_SIMDGROUPS)

    tiles = ceil_div((max(kept, 1) + 1) * ratio - 1, TILE)
    wanted = splits or max(min(BUSY_GROUPS // (rows * head_groups), tiles // _LEAST_TILES), 1)
    tiles_per_split = ceil_div(tiles, wanted)
    splits = ceil_div(tiles, tiles_per_split)
    dtype = q.dtype if splits == 1 else mx.float32
    launch = launcher(
        "attend",
        ("q", "keys", "values", "ids", "valid", "pos", "scale", "splits", "slots_per_split"),
        {"parts": ((rows, heads, splits, width), dtype), "moments": ((rows, heads, splits, 2), mx.float32)},
        {
            "T": q.dtype,
            "U": dtype,
            "WIDTH": width,
            "GROUP": group,
            "RATIO": ratio,
            "BANDS": bands,
            "SIMDGROUPS": simdgroups,
            "CHUNKS": ceil_div(width, _CHUNK * simdgroups),
        },
        (rows, head_groups, splits),
        SIMDGROUP * simdgroups,
        fill_outputs=fill_outputs,
        strided=True,
    )
    merge = launcher(
        "merge",
        ("parts", "moments"),
        {"y": whole},
        {"T": q.dtype},
        (1, rows * heads, 1),
        width,
        fill_outputs=fill_outputs,
    )

    def attend(*args: Any) -> mx.array:
        q, keys, values, ids, valid, pos, _ratio, scale = args
        if not kept:
            # An empty array has no buffer to bind.
            ids, valid = mx.zeros((rows, 1), mx.int32), mx.zeros((rows, 1), mx.bool_)
        parts, moments = launch(
            q, keys, values, ids, valid, scalar(pos), float(scale), splits, TILE * tiles_per_split
        )
        return parts.reshape(q.shape) if splits == 1 else merge(parts, moments)[0]

    return attend
