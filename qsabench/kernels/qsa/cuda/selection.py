"""Launching scores.cu, maxima.cu and top.cu."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Launcher,
    Output,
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
# The scores behind one piece of maxima in workspace.cuh. It is a whole number of tiles.
PITCH_STEP = 32 * GROUP
BLOCK_ROWS = 96
# The rows of a warp of scores.cu.
INTERLEAVED = 8
SCORE_THREADS = 4 * BLOCK_ROWS + 128
SCORE_SHARED_BYTES = 6 * (TILE * 256 + 16) + BLOCK_ROWS * 1040
MAXIMA_THREADS = 256

# An output that holds nothing. A later launch takes it as an input, which makes MLX run the two in order.
# It has 16 bytes because MLX keeps an array of 8 or fewer in slower, host-visible memory.
_ORDERING_OUTPUT: Output = ((16,), mx.uint8)


@dataclass(frozen=True)
class _Workspace:
    """The scores of `rows` rows against `blocks` blocks, and their maxima, as workspace.cuh lays them out."""

    rows: int
    blocks: int
    pitch: int
    interleaved: int = 1
    chunked: bool = False

    def outputs(self) -> list[Output]:
        rows = ceil_div(self.rows, self.interleaved) * self.interleaved
        return [((rows, width), mx.float32) for width in (self.pitch, ceil_div(self.pitch, GROUP))]

    def macros(self) -> dict[str, Any]:
        return {"INTERLEAVED": self.interleaved, "CHUNKED": self.chunked}


def plan_scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, *_: object) -> Plan[mx.array]:
    rows, blocks = queries.shape[0], pooled.shape[0]
    score = _scorer(_Workspace(rows, blocks, _pitch(blocks)), queries.dtype, ratio, rows)
    scores = replayed(lambda *inputs: score(inputs=list(inputs))[0][:, :blocks])
    return lambda queries, pooled, pos, *_: scores(pos, queries, pooled)


def plan_top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> Plan[Blocks]:
    rows, blocks = scores.shape
    workspace, groups = _Workspace(rows, blocks, blocks), ceil_div(blocks, GROUP)
    grid = (rows, ceil_div(groups, MAXIMA_THREADS), 1)
    maxima = launcher(
        program("maxima.cu"), workspace.outputs()[1:], grid, MAXIMA_THREADS, scalars=[blocks, groups]
    )
    top = _picker(workspace, topk, ratio, rows)
    top_blocks = replayed(lambda pos, scores: tuple(top(inputs=[pos, scores, *maxima(inputs=[scores])])))
    return lambda scores, _, pos, __: top_blocks(pos, scores)


def plan_select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Plan[Blocks]:
    """Score and select a chunk of rows at a time, in one workspace.

    MLX frees a graph's temporaries only when the graph ends, so new arrays for each chunk would add up.
    Instead, later chunks take the first chunk's scores as inputs and overwrite them. That is safe because
    nothing else holds those arrays, and each launch takes an output of the one before, which orders them.
    """
    rows, blocks, dtype = queries.shape[0], pooled.shape[0], queries.dtype
    step = min(chunk_rows(blocks), rows)
    workspace = _Workspace(
        step, blocks, _pitch(blocks), INTERLEAVED if step >= BLOCK_ROWS else 1, step < rows
    )

    def at_once(pos: mx.array, queries: mx.array, pooled: mx.array) -> tuple[mx.array, ...]:
        held = _scorer(workspace, dtype, ratio, rows)(inputs=[pos, queries, pooled])
        return tuple(_picker(workspace, topk, ratio, rows)(inputs=[pos, *held]))

    def in_chunks(pos: mx.array, queries: mx.array, pooled: mx.array) -> tuple[mx.array, ...]:
        parts: list[list[mx.array]] = []
        held: list[mx.array] = []
        for start in range(0, rows, step):
            count, after = min(step, rows - start), parts[-1][0] if parts else queries
            score = _scorer(workspace, dtype, ratio, count, start)
            *new, done = score(inputs=[pos, queries[start : start + count], pooled, after, *held])
            held += new
            is_last = start + count == rows
            earlier = [mx.concatenate(list(x)) for x in zip(*parts, strict=True)] if is_last else [done, done]
            top = _picker(workspace, topk, ratio, count, start, start if is_last else 0)
            parts.append(top(inputs=[pos, *held, done, *earlier]))
        return tuple(parts[-1])

    select = replayed(in_chunks if workspace.chunked else at_once)
    return lambda queries, pooled, _, pos, __: select(pos, queries, pooled)


def chunk_rows(blocks: int) -> int:
    """The rows that fit the workspace, cut down to a count that occupies the most multiprocessors."""
    fitting = WORKSPACE_BYTES // (4 * (_pitch(blocks) + _pitch(blocks) // GROUP))
    if fitting < BLOCK_ROWS:
        return fitting
    units, most = multiprocessors(), min(fitting // BLOCK_ROWS, multiprocessors())
    return BLOCK_ROWS * max(range(most, most * 3 // 4, -1), key=lambda count: units // count * count)


def _pitch(blocks: int) -> int:
    return ceil_div(blocks, PITCH_STEP) * PITCH_STEP


def _scorer(workspace: _Workspace, dtype: mx.Dtype, ratio: int, rows: int, start: int = 0) -> Launcher:
    """The launch of scores.cu. The first rows make the workspace, and later ones take it as inputs."""
    row_blocks = ceil_div(rows, BLOCK_ROWS)
    runs = min(max(multiprocessors() // row_blocks, 1), workspace.pitch // TILE)
    macros = {"ROWS": BLOCK_ROWS, "SHARED_BYTES": SCORE_SHARED_BYTES, "TIE_STEP": f"{TIE_STEP}f"}
    return launcher(
        program("workspace.cuh", "scores.cu", dtype=dtype, **workspace.macros() | macros),
        ([] if start else workspace.outputs()) + ([_ORDERING_OUTPUT] if workspace.chunked else []),
        (row_blocks, runs, 1),
        SCORE_THREADS,
        SCORE_SHARED_BYTES,
        scalars=[rows, workspace.blocks, workspace.pitch, start, ratio],
    )


def _picker(
    workspace: _Workspace, topk: int, ratio: int, rows: int, start: int = 0, earlier: int = 0
) -> Launcher:
    """The launch of top.cu. Its result begins with a copy of `earlier` rows from other chunks."""
    blocks, pitch, kept = workspace.blocks, workspace.pitch, min(topk, workspace.blocks)
    scalars = [blocks, pitch, ceil_div(pitch, GROUP), kept, start, ratio]
    return launcher(
        program("workspace.cuh", "top.cu", THREADS=MOST_KEPT, **workspace.macros()),
        [((earlier + rows, kept), dtype) for dtype in (mx.int32, mx.bool_)],
        (earlier + rows, 1, 1),
        MOST_KEPT,
        scalars=[earlier, *scalars] if workspace.chunked else scalars,
    )
