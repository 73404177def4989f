"""Comparing QSA's Metal kernels with the plain operator, once for each set of compiled constants.

The expected values come from the CPU, because an M5 rounds float32 operands to TF32.
"""

from functools import cache, partial

import mlx.core as mx

from qsabench.kernels.probe import check, noise
from qsabench.kernels.qsa import plain, probes
from qsabench.kernels.qsa.metal import attention, rotate, selection
from qsabench.kernels.qsa.plain import Position
from qsabench.kernels.qsa.plans import run_once

# This leaves the last threadgroup of every kernel partly empty.
_BLOCKS = 43
_run_filled = partial(run_once, fill_outputs=True)
_TOP_BLOCKS = partial(_run_filled, selection.plan_top_blocks)

norm_rotate = partial(probes.norm_rotate, partial(_run_filled, rotate.plan_norm_rotate))
pool = partial(probes.pool, partial(_run_filled, rotate.plan_pool))
attend = partial(probes.attend, partial(_run_filled, attention.plan_attend), attention.TILE)


def clear_cache() -> None:
    """Drop the verdicts, so that the next probes run their kernels again."""
    probes.clear_cache()
    _try_scores.cache_clear()


def scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> str | None:
    return _try_scores(queries.dtype, queries.shape[1], queries.shape[2], ratio, tf32)


def top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    # This many blocks take two passes.
    return probes.top_blocks(_TOP_BLOCKS, topk, ratio, selection.segment_size(topk) + _BLOCKS)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return scores(queries, pooled, pos, ratio) or top_blocks(queries, topk, pos, ratio)


@cache
def _try_scores(dtype: mx.Dtype, heads: int, width: int, ratio: int, tf32: bool) -> str | None:
    with mx.stream(mx.cpu):
        pooled = noise((_BLOCKS, width), dtype, 0)
        # One row takes score_row.metal and several take score_tile.metal. Both must mask the last blocks.
        cases = [
            (noise((rows, heads, width), dtype, rows), pooled, (_BLOCKS - probes.ROWS) * ratio, ratio, tf32)
            for rows in (1, probes.ROWS)
        ]
        expected = [plain.scores(*args) for args in cases]
    return check(lambda: [_run_filled(selection.plan_scores, *args) for args in cases], expected)
