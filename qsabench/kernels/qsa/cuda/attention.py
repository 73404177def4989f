"""Launching attend.cu and combine.cu."""

from functools import cache

import mlx.core as mx

from qsabench.kernels import nvrtc
from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Output,
    ceil_div,
    launch,
    multiprocessors,
    program,
)

WIDTH = 256
RATIO = 4
BLOCK_ROWS = 4
THREADS = 256
# The bitmap of blocks must fit in shared memory.
MOST_TOKENS = 2**21
# When rows are few, a selection is split among blocks of threads, but never into less than a tile each.
MOST_SPLITS = ceil_div((MOST_KEPT + 1) * RATIO, TILE)
SHARED_BYTES = 6 * TILE * WIDTH * 2 + 4 * (BLOCK_ROWS * MOST_KEPT + TILE // RATIO) + 64 + 5 * 16


def attend(
    q: mx.array, keys: mx.array, values: mx.array, ids: mx.array, valid: mx.array, pos: int, scale: float
) -> mx.array:
    rows, heads, _ = q.shape
    key_heads, kept, row_blocks = keys.shape[0], ids.shape[1], ceil_div(rows, BLOCK_ROWS)
    splits = max(min(multiprocessors() // (row_blocks * key_heads), ceil_div((kept + 1) * RATIO, TILE)), 1)
    whole: list[Output] = [(q.shape, q.dtype)]
    partial: list[Output] = [((rows * heads, splits, width), mx.float32) for width in (WIDTH, 2)]
    outputs = launch(
        _program(q.dtype, key_heads, splits > 1),
        [q, ids, valid, *(x[head : head + 1] for head in range(key_heads) for x in (keys, values))],
        partial if splits > 1 else whole,
        [rows, heads // key_heads, kept, pos, float(scale)],
        (row_blocks, key_heads, splits),
        THREADS,
        SHARED_BYTES,
    )
    if splits == 1:
        return outputs[0]
    combine = program("combine", q.dtype, MOST_SPLITS=MOST_SPLITS)
    return launch(combine, outputs, whole, [splits], (rows * heads, 1, 1), WIDTH)[0]


@cache
def _program(dtype: mx.Dtype, key_heads: int, split: bool) -> nvrtc.Program:
    each = {"EACH_KEY_HEAD(apply)": " ".join(f"apply({head})" for head in range(key_heads))}
    return program(
        "attend",
        dtype,
        SPLIT=split,
        MOST_KEPT=MOST_KEPT,
        MOST_TOKENS=MOST_TOKENS,
        SHARED_BYTES=SHARED_BYTES,
        **each,
    )
