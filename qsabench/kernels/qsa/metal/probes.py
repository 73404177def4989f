"""Comparing QSA's Metal kernels with the plain operator, once for each set of compiled constants.

The expected values come from the CPU, because an M5 rounds float32 operands to TF32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx

from qsabench.kernels.probe import check, noise
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.metal import attention, rotate, selection
from qsabench.kernels.qsa.metal.limits import unsupported
from qsabench.kernels.qsa.plain import Position, Rotation

# These sizes leave the last threadgroup of every kernel partly empty.
_ROWS = 5
_BLOCKS = 43


def probe(operation: str, *args: Any) -> str | None:
    """Why this operation fails on a small input like these arguments, if it does."""
    return unsupported(operation, *args) or _PROBES[operation](*args)


def clear_cache() -> None:
    """Drop the verdicts, so that the next probes run their kernels again."""
    for verdicts in (_try_norm_rotate, _try_pool, _try_scores, _try_top_blocks, _try_attend):
        verdicts.cache_clear()


def _norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> str | None:
    return _try_norm_rotate(x.dtype, weight.dtype, x.shape[1], x.shape[2], rotation.width)


def _pool(
    raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: Position
) -> str | None:
    return _try_pool(raw.dtype, weight.dtype, ratio, raw.shape[1], rotation.width)


def _scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> str | None:
    return _try_scores(queries.dtype, queries.shape[1], queries.shape[2], ratio, tf32)


def _top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return _try_top_blocks(topk, ratio)


def _select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return _scores(queries, pooled, pos, ratio) or _try_top_blocks(topk, ratio)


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
def _try_norm_rotate(
    dtype: mx.Dtype, weight_dtype: mx.Dtype, heads: int, width: int, rotated: int
) -> str | None:
    with mx.stream(mx.cpu):
        args = (
            noise((_ROWS, heads, width), dtype, 0),
            noise((width,), weight_dtype, 1),
            _rotation(rotated),
            3,
        )
        expected = plain.norm_rotate(*args)
    return check(lambda: [rotate.norm_rotate(*args, fill_outputs=True)], [expected])


@cache
def _try_pool(dtype: mx.Dtype, weight_dtype: mx.Dtype, ratio: int, width: int, rotated: int) -> str | None:
    with mx.stream(mx.cpu):
        # Sums of sixteenths are exact in any order, so both sides round the same mean.
        raw = (mx.round(16 * noise((_ROWS * ratio, width), mx.float32, 0)) / 16).astype(dtype)
        args = (raw, noise((width,), weight_dtype, 1), _rotation(rotated), ratio, 3)
        expected = plain.pool(*args)
    return check(lambda: [rotate.pool(*args, fill_outputs=True)], [expected])


@cache
def _try_scores(dtype: mx.Dtype, heads: int, width: int, ratio: int, tf32: bool) -> str | None:
    with mx.stream(mx.cpu):
        pooled = noise((_BLOCKS, width), dtype, 0)
        # One row takes score_row.metal and several take score_tile.metal. Both must mask the last blocks.
        cases = [
            (noise((rows, heads, width), dtype, rows), pooled, (_BLOCKS - _ROWS) * ratio, ratio, tf32)
            for rows in (1, _ROWS)
        ]
        expected = [plain.scores(*args) for args in cases]
    return check(lambda: [selection.scores(*args, fill_outputs=True) for args in cases], expected)


@cache
def _try_top_blocks(topk: int, ratio: int) -> str | None:
    # This input takes two passes. It has ties at the last place kept, and blocks that the row cannot see.
    blocks = selection.segment_size(topk) + _BLOCKS
    with mx.stream(mx.cpu):
        args = (mx.round(noise((1, blocks), mx.float32, 0)), topk, blocks * 7 // 8 * ratio, ratio)
        expected = plain.top_blocks(*args)
    return check(lambda: selection.top_blocks(*args, fill_outputs=True), expected)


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


def _rotation(width: int) -> Rotation:
    return Rotation(Rotation.from_base(100.0, width).frequencies, 1.125)


_PROBES: dict[str, Callable[..., str | None]] = {
    "norm_rotate": _norm_rotate,
    "pool": _pool,
    "scores": _scores,
    "top_blocks": _top_blocks,
    "select": _select,
    "attend": _attend,
}
