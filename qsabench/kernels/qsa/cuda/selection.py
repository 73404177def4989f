"""Launching scores.cu, maxima.cu and top.cu."""

from collections.abc import Callable

import mlx.core as mx

from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Launcher,
    Output,
    ceil_div,
    launcher,
    multiprocessors,
    program,
)
from qsabench.kernels.qsa.cuda.replay import replayed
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


def plan_scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, *_: object) -> Plan[mx.array]:
    rows, blocks = queries.shape[0], pooled.shape[0]
    score = _score_launcher(rows, blocks, queries.dtype, ratio)
    scores = replayed(lambda *inputs: score(inputs=list(inputs))[0][:, :blocks])
    return lambda queries, pooled, pos, *_: scores(pos, queries, pooled)


def plan_top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> Plan[Blocks]:
    rows, blocks = scores.shape
    groups = ceil_div(blocks, GROUP)
    grid = (rows, ceil_div(groups, MAXIMA_THREADS), 1)
    find_maxima = launcher(
        program("maxima.cu"), [((rows, groups), mx.float32)], grid, MAXIMA_THREADS, scalars=[blocks, groups]
    )
    top = _top_launcher(rows, blocks, blocks, topk, ratio)
    top_blocks = replayed(lambda pos, scores: tuple(top(inputs=[pos, scores, *find_maxima(inputs=[scores])])))
    return lambda scores, _, pos, __: top_blocks(pos, scores)


def plan_select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Plan[Blocks]:
    rows, blocks = queries.shape[0], pooled.shape[0]
    select = replayed(
        (_at_once if rows <= chunk_rows(blocks) else _in_chunks)(rows, blocks, queries.dtype, topk, ratio)
    )
    return lambda queries, pooled, _, pos, __: select(pos, queries, pooled)


def chunk_rows(blocks: int) -> int:
    """The rows that fit the workspace, cut down to a count that occupies the most multiprocessors."""
    fitting = WORKSPACE_BYTES // (4 * (_pitch(blocks) + _pitch(blocks) // GROUP))
    if fitting < BLOCK_ROWS:
        return fitting
    units, most = multiprocessors(), min(fitting // BLOCK_ROWS, multiprocessors())
    return BLOCK_ROWS * max(range(most, most * 3 // 4, -1), key=lambda count: units // count * count)


def _pitch(blocks: int) -> int:
    return ceil_div(blocks, TILE) * TILE


def _at_once(rows: int, blocks: int, dtype: mx.Dtype, topk: int, ratio: int) -> Callable[..., Blocks]:
    score, top = (
        _score_launcher(rows, blocks, dtype, ratio),
        _top_launcher(rows, blocks, _pitch(blocks), topk, ratio),
    )

    def select(pos: mx.array, queries: mx.array, pooled: mx.array) -> Blocks:
        ids, valid = top(inputs=[pos, *score(inputs=[pos, queries, pooled])])
        return ids, valid

    return select


def _in_chunks(rows: int, blocks: int, dtype: mx.Dtype, topk: int, ratio: int) -> Callable[..., Blocks]:
    """Score and select a chunk of rows at a time, in one workspace.

    MLX frees a graph's temporaries only when the graph ends, so new arrays for each chunk would add up.
    Instead, later chunks take the first chunk's scores as inputs and overwrite them. That is safe because
    nothing else holds those arrays, and each launch takes an output of the one before, which orders them.
    """
    step = chunk_rows(blocks)

    def select(pos: mx.array, queries: mx.array, pooled: mx.array) -> Blocks:
        parts: list[list[mx.array]] = []
        workspace: list[mx.array] = []
        for start in range(0, rows, step):
            count, after = min(step, rows - start), parts[-1][0] if parts else queries
            score = _score_launcher(count, blocks, dtype, ratio, start)
            top = _top_launcher(count, blocks, _pitch(blocks), topk, ratio, start)
            *new, done = score(inputs=[pos, queries[start : start + count], pooled, after, *workspace])
            workspace += new
            parts.append(top(inputs=[pos, *workspace, done]))
        ids, valid = zip(*parts, strict=True)
        return mx.concatenate(list(ids)), mx.concatenate(list(valid))

    return select


def _score_launcher(
    rows: int, blocks: int, dtype: mx.Dtype, ratio: int, start: int | None = None
) -> Launcher:
    """It gives scores and maxima. A chunk, which has a `start`, also gives the ordering output.

    Each chunk after the first takes the scores and maxima as inputs instead.
    """
    pitch, row_blocks, chunked = _pitch(blocks), ceil_div(rows, BLOCK_ROWS), start is not None
    new: list[Output] = [] if start else [((rows, pitch), mx.float32), ((rows, pitch // GROUP), mx.float32)]
    runs = min(max(multiprocessors() // row_blocks, 1), pitch // TILE)
    return launcher(
        program(
            "scores.cu",
            dtype=dtype,
            CHUNKED=chunked,
            ROWS=BLOCK_ROWS,
            SHARED_BYTES=SCORE_SHARED_BYTES,
            TIE_STEP=f"{TIE_STEP}f",
        ),
        [*new, _ORDERING_OUTPUT] if chunked else new,
        (row_blocks, runs, 1),
        SCORE_THREADS,
        SCORE_SHARED_BYTES,
        scalars=[rows, blocks, pitch, start or 0, ratio],
    )


def _top_launcher(
    rows: int, blocks: int, pitch: int, topk: int, ratio: int, start: int | None = None
) -> Launcher:
    kept = min(topk, blocks)
    return launcher(
        program("top.cu", CHUNKED=start is not None, THREADS=MOST_KEPT),
        [((rows, kept), mx.int32), ((rows, kept), mx.bool_)],
        (rows, 1, 1),
        MOST_KEPT,
        scalars=[blocks, pitch, ceil_div(pitch, GROUP), kept, start or 0, ratio],
    )
