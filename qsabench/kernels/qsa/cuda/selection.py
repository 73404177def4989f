"""Launching scores.cu, maxima.cu and top.cu."""

import mlx.core as mx

from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Output,
    ceil_div,
    launch,
    multiprocessors,
    program,
)
from qsabench.kernels.qsa.plain import TIE_STEP

# What `select` may hold of scores and maxima.
WORKSPACE_BYTES = 160 * 2**20
# One maximum is kept for each group of this many scores.
GROUP = 8
BLOCK_ROWS = 96
SCORE_THREADS = 4 * BLOCK_ROWS + 128
SCORE_SHARED_BYTES = 6 * (TILE * 256 + 16) + BLOCK_ROWS * 1040
MAXIMA_THREADS = 256

# An output that holds nothing. A later launch takes it as an input, which makes MLX run the two in order.
# It has 16 bytes because MLX keeps an array of 8 or fewer in slower, host-visible memory.
_ORDERING_OUTPUT: Output = ((16,), mx.uint8)


def scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int) -> mx.array:
    return _score(queries, pooled, pos, ratio, queries, [])[0][:, : pooled.shape[0]]


def top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> tuple[mx.array, mx.array]:
    rows, blocks = scores.shape
    groups = ceil_div(blocks, GROUP)
    (maxima,) = launch(
        program("maxima"),
        [scores],
        [((rows, groups), mx.float32)],
        [blocks, groups],
        (rows, ceil_div(groups, MAXIMA_THREADS), 1),
        MAXIMA_THREADS,
    )
    return _top([scores, maxima, maxima], rows, blocks, topk, pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> tuple[mx.array, mx.array]:
    """Score and select a chunk of rows at a time, in one workspace.

    MLX frees a graph's temporaries only when the graph ends, so new arrays for each chunk would add up.
    Instead, later chunks take the first chunk's scores as inputs and overwrite them. That is safe because
    nothing else holds those arrays, and each launch takes an output of the one before, which orders them.
    """
    blocks = pooled.shape[0]
    step = chunk_rows(blocks)
    parts: list[tuple[mx.array, mx.array]] = []
    workspace: list[mx.array] = []
    after = queries
    for start in range(0, queries.shape[0], step):
        chunk = queries[start : start + step]
        *workspace, done = _score(chunk, pooled, pos + start, ratio, after, workspace)
        parts.append(_top([*workspace, done], chunk.shape[0], blocks, topk, pos + start, ratio))
        after = parts[-1][0]
    ids, valid = zip(*parts, strict=True)
    return mx.concatenate(list(ids)), mx.concatenate(list(valid))


def chunk_rows(blocks: int) -> int:
    """The rows that fit the workspace, cut down to a count that occupies the most multiprocessors."""
    fitting = WORKSPACE_BYTES // (4 * (_pitch(blocks) + _pitch(blocks) // GROUP))
    if fitting < BLOCK_ROWS:
        return fitting
    units, most = multiprocessors(), min(fitting // BLOCK_ROWS, multiprocessors())
    return BLOCK_ROWS * max(range(most, most * 3 // 4, -1), key=lambda count: units // count * count)


def _pitch(blocks: int) -> int:
    return ceil_div(blocks, TILE) * TILE


def _score(
    queries: mx.array, pooled: mx.array, pos: int, ratio: int, after: mx.array, workspace: list[mx.array]
) -> list[mx.array]:
    """Scores, maxima and the ordering output. The first two overwrite `workspace`, if it is given."""
    rows, blocks = queries.shape[0], pooled.shape[0]
    pitch, row_blocks = _pitch(blocks), ceil_div(rows, BLOCK_ROWS)
    new: list[Output] = [((rows, pitch), mx.float32), ((rows, pitch // GROUP), mx.float32)]
    runs = min(max(multiprocessors() // row_blocks, 1), pitch // TILE)
    return workspace + launch(
        program(
            "scores", queries.dtype, ROWS=BLOCK_ROWS, SHARED_BYTES=SCORE_SHARED_BYTES, TIE_STEP=f"{TIE_STEP}f"
        ),
        [queries, pooled, after, *workspace],
        [_ORDERING_OUTPUT] if workspace else [*new, _ORDERING_OUTPUT],
        [rows, blocks, pitch, pos, ratio],
        (row_blocks, runs, 1),
        SCORE_THREADS,
        SCORE_SHARED_BYTES,
    )


def _top(
    inputs: list[mx.array], rows: int, blocks: int, topk: int, pos: int, ratio: int
) -> tuple[mx.array, mx.array]:
    kept = min(topk, blocks)
    ids, valid = launch(
        program("top", THREADS=MOST_KEPT),
        inputs,
        [((rows, kept), mx.int32), ((rows, kept), mx.bool_)],
        [blocks, inputs[0].shape[1], inputs[1].shape[1], kept, pos, ratio],
        (rows, 1, 1),
        MOST_KEPT,
    )
    return ids, valid
