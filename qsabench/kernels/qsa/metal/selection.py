"""Scoring and exact top-k on Apple GPUs."""

import math

import mlx.core as mx

from qsabench.kernels.qsa.metal.launch import SIMDGROUP, ceil_div, launch, power_of_two, scalar
from qsabench.kernels.qsa.plain import Position

# score_row.metal repeats its work for each row, so from this many rows on score_tile.metal is used.
TILE_FROM_ROWS = 3
# The scratch arrays of one chunk of rows. Two chunks are in flight, and a third may not be freed yet.
CHUNK_BYTES = 64 * 2**20

# The rows and blocks of a threadgroup, as the two scoring kernels fix them.
_TILE = (16, 64)
_ROW = (1, 128)
_ROW_HEADS = 8
_SCORE_THREADS = 128

_PER_THREAD = 32
# An M1 or M2 allows a pipeline fewer threads the more registers it uses. This many always fit.
_MOST_THREADS = 256
# A pass keeps a sixteenth of its input where the threads allow, and must keep no more than half.
_SHRINK = 16
MAX_TOPK = _MOST_THREADS * _PER_THREAD // 2
# A survivor is a block that one pass of top.metal keeps for the next. It has an id, a flag and a score.
_SURVIVOR_BYTES = 9


def scores(
    queries: mx.array,
    pooled: mx.array,
    pos: Position,
    ratio: int,
    tf32: bool = False,
    *,
    fill_outputs: bool = False,
) -> mx.array:
    rows, heads, width = queries.shape
    shape = (rows, pooled.shape[0])
    if not all(shape):
        return mx.zeros(shape, mx.float32)
    by_row = rows < TILE_FROM_ROWS and heads <= _ROW_HEADS
    name, tile = ("score_row", _ROW) if by_row else ("score_tile", _TILE)
    truncate = bool(tf32) and queries.dtype == mx.float32
    return launch(
        name,
        {"queries": queries, "pooled": pooled, "pos": scalar(pos), "divisor": math.sqrt(width)},
        {"scores": (shape, mx.float32)},
        {"T": queries.dtype, "HEADS": heads, "WIDTH": width, "RATIO": ratio, "TF32": truncate},
        (ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1]), 1),
        _SCORE_THREADS,
        fill_outputs=fill_outputs,
    )[0]


def top_blocks(
    scores: mx.array, topk: int, pos: Position, ratio: int, *, fill_outputs: bool = False
) -> tuple[mx.array, mx.array]:
    rows, blocks = scores.shape
    if not (rows and blocks):
        shape = (rows, min(topk, blocks))
        return mx.zeros(shape, mx.int32), mx.zeros(shape, mx.bool_)
    size = segment_size(topk)
    threads = size // _PER_THREAD
    # The first pass reads no ids. Eight give the argument the address space that it has in later passes,
    # so that they all share one compiled kernel.
    ids, named = mx.array([0] * 8, mx.int32), 0
    while True:
        segments = ceil_div(scores.shape[1], size)
        shape = (rows, _survivors(scores.shape[1], topk))
        ids, valid, scores = launch(
            "top",
            {"scores": scores, "ids": ids, "named": named, "survivors": shape[1], "pos": scalar(pos)},
            {
                "kept_ids": (shape, mx.int32),
                "kept_valid": (shape, mx.bool_),
                "kept_scores": (shape, mx.float32),
            },
            {"TOPK": topk, "RATIO": ratio, "SIMDGROUPS": threads // SIMDGROUP, "PER_THREAD": _PER_THREAD},
            (segments, rows, 1),
            threads,
            fill_outputs=fill_outputs,
        )
        if segments == 1:
            return ids, valid
        named = 1


def select(
    queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int
) -> tuple[mx.array, mx.array]:
    rows = queries.shape[0]
    step = chunk_rows(pooled.shape[0], topk)
    if rows <= step:
        return top_blocks(scores(queries, pooled, pos, ratio), topk, pos, ratio)
    chunks: list[tuple[mx.array, mx.array]] = []
    for start in range(0, rows, step):
        chunks.append(select(queries[start : start + step], pooled, topk, pos + start, ratio))
        # MLX allocates when it encodes and frees when the GPU has finished, so a lazy graph could hold the
        # scores of every chunk. Waiting for the chunk before this one bounds them and keeps the GPU busy.
        mx.async_eval(chunks[-1])  # type: ignore[no-untyped-call, unused-ignore]
        mx.eval(chunks[-2:-1])
    ids, valid = zip(*chunks, strict=True)
    return mx.concatenate(list(ids)), mx.concatenate(list(valid))


def segment_size(topk: int) -> int:
    """How many scores one threadgroup of top.metal takes."""
    threads = power_of_two(ceil_div(_SHRINK * topk, _PER_THREAD))
    return min(max(threads, SIMDGROUP), _MOST_THREADS) * _PER_THREAD


def chunk_rows(blocks: int, topk: int) -> int:
    """How many rows `select` scores at a time: whole tiles, unless not even one fits."""
    # Each pass at least halves what it is given, so all the survivors are about twice the first.
    row_bytes = 4 * blocks + 2 * _SURVIVOR_BYTES * _survivors(blocks, topk)
    rows = max(CHUNK_BYTES // max(row_bytes, 1), 1)
    return rows // _TILE[0] * _TILE[0] or rows


def _survivors(columns: int, topk: int) -> int:
    whole, rest = divmod(columns, segment_size(topk))
    return whole * topk + min(rest, topk)
