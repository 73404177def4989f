"""Sparse attention on Apple GPUs."""

import mlx.core as mx

from qsabench.kernels.qsa.metal.launch import SIMDGROUP, ceil_div, launch, power_of_two, scalar
from qsabench.kernels.qsa.plain import Position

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


def attend(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    ids: mx.array,
    valid: mx.array,
    pos: Position,
    ratio: int,
    scale: float,
    *,
    splits: int | None = None,
    fill_outputs: bool = False,
) -> mx.array:
    """`splits` overrides the number of shares into which a row's tokens are divided."""
    rows, heads, width = q.shape
    if not rows:
        return mx.zeros_like(q)
    if not ids.shape[1]:
        # An empty array has no buffer to bind.
        ids, valid = mx.zeros((rows, 1), mx.int32), mx.zeros((rows, 1), mx.bool_)
    group = heads // keys.shape[0]
    bands = min(ceil_div(group, _BAND), 2)
    head_groups = keys.shape[0] * ceil_div(group, _BAND * bands)
    simdgroups = min(power_of_two(ceil_div(width, _CHUNK)), _MOST_SIMDGROUPS)

    tiles = ceil_div((ids.shape[1] + 1) * ratio - 1, TILE)
    wanted = splits or max(min(BUSY_GROUPS // (rows * head_groups), tiles // _LEAST_TILES), 1)
    tiles_per_split = ceil_div(tiles, wanted)
    splits = ceil_div(tiles, tiles_per_split)
    dtype = q.dtype if splits == 1 else mx.float32
    parts, moments = launch(
        "attend",
        {
            "q": q,
            "keys": keys,
            "values": values,
            "ids": ids,
            "valid": valid,
            "pos": scalar(pos),
            "scale": float(scale),
            "splits": splits,
            "slots_per_split": TILE * tiles_per_split,
        },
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
    if splits == 1:
        return parts.reshape(q.shape)
    inputs = {"parts": parts, "moments": moments}
    groups = (1, rows * heads, 1)
    return launch(
        "merge", inputs, {"y": (q.shape, q.dtype)}, {"T": q.dtype}, groups, width, fill_outputs=fill_outputs
    )[0]
