"""Scoring and exact top-k on Apple GPUs."""

import math
from collections.abc import Callable

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.metal.launch import SIMDGROUP, launcher, power_of_two, scalar
from qsabench.kernels.qsa.parts import Blocks
from qsabench.kernels.qsa.plain import Position
from qsabench.kernels.qsa.plans import Plan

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


def plan_scores(
    queries: mx.array,
    pooled: mx.array,
    pos: Position,
    ratio: int,
    tf32: bool = False,
    *,
    fill_outputs: bool = False,
) -> Plan[mx.array]:
    rows, heads, width = queries.shape
    shape = (rows, pooled.shape[0])
    if not all(shape):
        return lambda *_: mx.zeros(shape, mx.float32)
    by_row = rows < TILE_FROM_ROWS and heads <= _ROW_HEADS
    name, tile = ("score_row", _ROW) if by_row else ("score_tile", _TILE)
    truncate = bool(tf32) and queries.dtype == mx.float32
    launch = launcher(
        name,
        ("queries", "pooled", "pos", "divisor"),
        {"scores": (shape, mx.float32)},
        {"T": queries.dtype, "HEADS": heads, "WIDTH": width, "RATIO": ratio, "TF32": truncate},
        (ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1]), 1),
        _SCORE_THREADS,
        fill_outputs=fill_outputs,
    )
    return lambda queries, pooled, pos, *_: launch(queries, pooled, scalar(pos), math.sqrt(width))[0]


def plan_top_blocks(
    scores: mx.array, topk: int, pos: Position, ratio: int, *, fill_outputs: bool = False
) -> Plan[Blocks]:
    rows, blocks = scores.shape
    if not (rows and blocks):
        shape = (rows, min(topk, blocks))
        return lambda *_: (mx.zeros(shape, mx.int32), mx.zeros(shape, mx.bool_))
    size = segment_size(topk)
    threads = size // _PER_THREAD
    passes: list[tuple[Callable[..., list[mx.array]], int, int]] = []
    segments, columns = 0, blocks
    while segments != 1:
        segments, columns = ceil_div(columns, size), _survivors(columns, topk)
        shape = (rows, columns)
        launch = launcher(
            "top",
            ("scores", "ids", "named", "survivors", "pos"),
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
        passes.append((launch, int(bool(passes)), columns))
    # The first pass reads no ids. Eight give the argument the address space that it has in later passes,
    # so that they all share one compiled kernel.
    no_ids = mx.array([0] * 8, mx.int32)

    def top_blocks(scores: mx.array, _: int, pos: Position, *__: object) -> Blocks:
        ids, at = no_ids, scalar(pos)
        for launch, named, survivors in passes:
            ids, valid, scores = launch(scores, ids, named, survivors, at)
        return ids, valid

    return top_blocks


def plan_select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> Plan[Blocks]:
    rows, blocks = queries.shape[0], pooled.shape[0]
    step = chunk_rows(blocks, topk)
    if rows <= step:
        score = plan_scores(queries, pooled, pos, ratio)
        top = plan_top_blocks(mx.zeros((rows, blocks)), topk, pos, ratio)
        return lambda queries, pooled, topk, pos, ratio: top(score(queries, pooled, pos), topk, pos)
    plans = {count: plan_select(queries[:count], pooled, topk, pos, ratio) for count in (step, rows % step)}

    def in_chunks(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> Blocks:
        chunks: list[Blocks] = []
        for start in range(0, rows, step):
            chunk = queries[start : start + step]
            chunks.append(plans[chunk.shape[0]](chunk, pooled, topk, pos + start, ratio))
            # MLX allocates when it encodes and frees when the GPU has finished, so a lazy graph could hold
            # the scores of every chunk. Waiting for the chunk before bounds them and keeps the GPU busy.
            mx.async_eval(chunks[-1])  # type: ignore[no-untyped-call, unused-ignore]
            mx.eval(chunks[-2:-1])
        ids, valid = zip(*chunks, strict=True)
        return mx.concatenate(list(ids)), mx.concatenate(list(valid))

    return in_chunks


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
