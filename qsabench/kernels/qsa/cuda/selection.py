"""Launching scores.cu, maxima.cu and top.cu."""

import mlx.core as mx

from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Output,
    ceil_div,
    launcher,
    multiprocessors,
    program,
)
from qsabench.kernels.qsa.parts import Blocks
from qsabench.kernels.qsa.plain import TIE_STEP
from qsabench.kernels.qsa.plans import Plan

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


def plan_scores(queries: mx.array, pooled: mx.array, *_: object) -> Plan[mx.array]:
    blocks = pooled.shape[0]
    score = _plan_score(queries.shape[0], blocks, queries.dtype)
    return lambda queries, pooled, pos, ratio, *_: score([queries, pooled, queries], pos, ratio)[0][
        :, :blocks
    ]


def plan_top_blocks(scores: mx.array, topk: int, *_: object) -> Plan[Blocks]:
    rows, blocks = scores.shape
    groups = ceil_div(blocks, GROUP)
    grid = (rows, ceil_div(groups, MAXIMA_THREADS), 1)
    find_maxima = launcher(program("maxima.cu"), [((rows, groups), mx.float32)], grid, MAXIMA_THREADS)
    top = _plan_top(rows, blocks, blocks, topk)

    def top_blocks(scores: mx.array, _: int, pos: int, ratio: int) -> Blocks:
        (maxima,) = find_maxima(inputs=[scores], scalars=[blocks, groups])
        return top([scores, maxima, maxima], pos, ratio)

    return top_blocks


def plan_select(queries: mx.array, pooled: mx.array, topk: int, *_: object) -> Plan[Blocks]:
    """Score and select a chunk of rows at a time, in one workspace.

    MLX frees a graph's temporaries only when the graph ends, so new arrays for each chunk would add up.
    Instead, later chunks take the first chunk's scores as inputs and overwrite them. That is safe because
    nothing else holds those arrays, and each launch takes an output of the one before, which orders them.
    """
    rows, blocks = queries.shape[0], pooled.shape[0]
    step = chunk_rows(blocks)
    counts = {start: min(step, rows - start) for start in range(0, rows, step)}
    chunks = [
        (
            start,
            _plan_score(count, blocks, queries.dtype, start > 0),
            _plan_top(count, blocks, _pitch(blocks), topk),
        )
        for start, count in counts.items()
    ]
    _, score_all, top_all = chunks[0]

    def at_once(queries: mx.array, pooled: mx.array, _: int, pos: int, ratio: int) -> Blocks:
        return top_all(score_all([queries, pooled, queries], pos, ratio), pos, ratio)

    def in_chunks(queries: mx.array, pooled: mx.array, _: int, pos: int, ratio: int) -> Blocks:
        parts: list[Blocks] = []
        workspace: list[mx.array] = []
        after = queries
        for start, score, top in chunks:
            *new, done = score([queries[start : start + step], pooled, after, *workspace], pos + start, ratio)
            workspace += new
            parts.append(top([*workspace, done], pos + start, ratio))
            after = parts[-1][0]
        ids, valid = zip(*parts, strict=True)
        return mx.concatenate(list(ids)), mx.concatenate(list(valid))

    return at_once if rows <= step else in_chunks


def chunk_rows(blocks: int) -> int:
    """The rows that fit the workspace, cut down to a count that occupies the most multiprocessors."""
    fitting = WORKSPACE_BYTES // (4 * (_pitch(blocks) + _pitch(blocks) // GROUP))
    if fitting < BLOCK_ROWS:
        return fitting
    units, most = multiprocessors(), min(fitting // BLOCK_ROWS, multiprocessors())
    return BLOCK_ROWS * max(range(most, most * 3 // 4, -1), key=lambda count: units // count * count)


def _pitch(blocks: int) -> int:
    return ceil_div(blocks, TILE) * TILE


def _plan_score(rows: int, blocks: int, dtype: mx.Dtype, overwrites: bool = False) -> Plan[list[mx.array]]:
    """It gives scores, maxima and the ordering output. If it overwrites, the first two are inputs instead."""
    pitch, row_blocks = _pitch(blocks), ceil_div(rows, BLOCK_ROWS)
    new: list[Output] = [((rows, pitch), mx.float32), ((rows, pitch // GROUP), mx.float32)]
    runs = min(max(multiprocessors() // row_blocks, 1), pitch // TILE)
    launch = launcher(
        program(
            "scores.cu",
            dtype=dtype,
            ROWS=BLOCK_ROWS,
            SHARED_BYTES=SCORE_SHARED_BYTES,
            TIE_STEP=f"{TIE_STEP}f",
        ),
        [_ORDERING_OUTPUT] if overwrites else [*new, _ORDERING_OUTPUT],
        (row_blocks, runs, 1),
        SCORE_THREADS,
        SCORE_SHARED_BYTES,
    )
    return lambda inputs, pos, ratio: launch(inputs=inputs, scalars=[rows, blocks, pitch, pos, ratio])


def _plan_top(rows: int, blocks: int, pitch: int, topk: int) -> Plan[Blocks]:
    kept, groups = min(topk, blocks), ceil_div(pitch, GROUP)
    outputs: list[Output] = [((rows, kept), mx.int32), ((rows, kept), mx.bool_)]
    launch = launcher(program("top.cu", THREADS=MOST_KEPT), outputs, (rows, 1, 1), MOST_KEPT)

    def top(inputs: list[mx.array], pos: int, ratio: int) -> Blocks:
        ids, valid = launch(inputs=inputs, scalars=[blocks, pitch, groups, kept, pos, ratio])
        return ids, valid

    return top
