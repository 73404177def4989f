"""Comparing QSA's Metal kernels with the plain operator, once for each set of compiled constants.

The expected values come from the CPU, because an M5 rounds float32 operands to TF32.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from qsabench.kernels.probe import check, noise
from qsabench.kernels.qsa import plain, probes
from qsabench.kernels.qsa.metal import attention, rotate, selection
from qsabench.kernels.qsa.metal.limits import unsupported
from qsabench.kernels.qsa.plain import Position

# This leaves the last threadgroup of every kernel partly empty.
_BLOCKS = 43
_TOP_BLOCKS = partial(selection.top_blocks, fill_outputs=True)


def probe(operation: str, *args: Any) -> str | None:
    """Why this operation fails on a small input like these arguments, if it does."""
    return unsupported(operation, *args) or _PROBES[operation](*args)


def clear_cache() -> None:
    """Drop the verdicts, so that the next probes run their kernels again."""
    probes.clear_cache()
    for verdicts in (_try_scores, _try_attend):
        verdicts.cache_clear()


def _scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> str | None:
    return _try_scores(queries.dtype, queries.shape[1], queries.shape[2], ratio, tf32)


def _top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    # This many blocks take two passes.
    return probes.top_blocks(_TOP_BLOCKS, topk, ratio, selection.segment_size(topk) + _BLOCKS)


def _select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return _scores(queries, pooled, pos, ratio) or _top_blocks(queries, topk, pos, ratio)


def _attend(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    ids: mx.array,
    valid: mx.array,
    pos: Position,
    ratio: int,
    scale: float,
) -> str | None:
    return _try_attend(q.dtype, q.shape[1] // keys.shape[0], q.shape[2], ratio)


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
    return check(lambda: [selection.scores(*args, fill_outputs=True) for args in cases], expected)


@cache
def _try_attend(dtype: mx.Dtype, group: int, width: int, ratio: int) -> str | None:
    # The row reads more than one tile, from the odd-numbered blocks of a strided cache. One of its slots is
    # invalid, and its tail is as long as a tail can be.
    kept = max(attention.TILE // ratio + 1, 8)
    tokens = (2 * kept + 1) * ratio
    with mx.stream(mx.cpu):
        q = noise((1, 2 * group, width), dtype, 0)
        keys, values = (noise((2, tokens + seed, width), dtype, seed)[:, :tokens] for seed in (1, 2))
        slots = mx.arange(kept)[None]
        args = (q, keys, values, 2 * slots + 1, slots < kept - 1, tokens - 2, ratio, width**-0.5)
        expected = plain.attend(*args)
    return check(
        lambda: [attention.attend(*args, splits=n, fill_outputs=True) for n in (1, 2)], [expected] * 2
    )


_PROBES: dict[str, Callable[..., str | None]] = {
    "norm_rotate": partial(probes.norm_rotate, partial(rotate.norm_rotate, fill_outputs=True)),
    "pool": partial(probes.pool, partial(rotate.pool, fill_outputs=True)),
    "scores": _scores,
    "top_blocks": _top_blocks,
    "select": _select,
    "attend": _attend,
}
