"""QSA as fast as stock MLX operations make it: the controls that the kernels are measured against.

Unlike plain.py, these promise no order of ids and no tie rule, and attention keeps its operands' dtype.
Elementwise steps are compiled, with their constants built in: on CUDA a scalar array is slow to read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.qsa import plain

# Rows are taken as many at a time as keep one temporary within this.
TILE_BYTES = 2**31
# Matmul libraries want rows of whole 16-byte groups.
_TOKEN_MULTIPLE = 8

# From q [B, H, S, Dh], keys and values [B, Hkv, T, Dh], a mask that broadcasts to [B, 1, S, T], and a scale.
AttentionForm = Callable[[mx.array, mx.array, mx.array, mx.array | None, float], mx.array]


def select(queries: mx.array, mirror: mx.array, topk: int, pos: int, ratio: int) -> tuple[mx.array, mx.array]:
    """Ids and valid, in any order. `mirror` is the block keys in float32, which a cache would keep.

    A 16-bit matmul would round the scores, and so select other blocks.
    """
    (rows, heads, width), blocks = queries.shape, mirror.shape[0]
    first = max(blocks - topk, 0)

    def tile(part: slice) -> tuple[mx.array, ...]:
        dots = queries[part].swapaxes(0, 1).astype(mx.float32).reshape(-1, width) @ mirror.T
        ends = None
        if (pos + part.start + 1) // ratio < blocks:
            ends = mx.arange(pos + part.start + 1, pos + part.stop + 1)[:, None]
        scores = _scores(list(mx.split(dots, heads)), mx.arange(blocks), ends, width, ratio)
        ids = mx.argpartition(scores, first, axis=1)[:, first:].view(mx.int32)
        return ids, mx.broadcast_to(mx.array(True), ids.shape) if ends is None else _sees(ids, ends, ratio)

    ids, valid = zip(*map(tile, _tiles(rows, 4 * heads * blocks)), strict=True)
    return mx.concatenate(list(ids)), mx.concatenate(list(valid))


def by_sdpa(q: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None, scale: float) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, keys, values, scale=scale, mask=mask)


def by_matmul(q: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None, scale: float) -> mx.array:
    """Attention by two products. A group's heads are rows of one, so that its keys are read once."""
    batch, heads, rows, width = q.shape
    logits = q.reshape(batch, keys.shape[1], -1, width) @ keys.swapaxes(-1, -2)
    weights = mx.softmax(_logits(logits.reshape(batch, heads, rows, -1), mask, scale), axis=-1, precise=True)
    return (weights.reshape(logits.shape) @ values).reshape(q.shape)


FORMS: dict[str, AttentionForm] = {
    "mx.fast.scaled_dot_product_attention": by_sdpa,
    "matmul and softmax": by_matmul,
}


@dataclass(frozen=True, eq=False)
class Tokens:
    """Each row's tokens, [S, n], and which of them count. None stands for all."""

    ids: mx.array
    valid: mx.array | None

    @classmethod
    def of(cls, ids: mx.array, valid: mx.array, pos: int, ratio: int) -> "Tokens":
        """The tokens of a selection. This waits for it, to see whether they need a mask."""
        tokens, visible = plain.visible_tokens(ids, valid, pos, ratio)
        count = int(visible.sum(axis=1).max())
        if visible[:, :count].all():
            return cls(mx.contiguous(tokens[:, :count]), None)
        padding = [(0, 0), (0, -tokens.shape[1] % _TOKEN_MULTIPLE)]
        return cls(mx.pad(tokens, padding), mx.pad(visible, padding))


def attend_gathered(
    form: AttentionForm, q: mx.array, keys: mx.array, values: mx.array, tokens: Tokens, scale: float
) -> mx.array:
    """Copy each row's keys and values, and make every row and key head a batch entry."""
    (rows, heads, width), groups, count = q.shape, keys.shape[0], tokens.ids.shape[1]

    def tile(part: slice) -> mx.array:
        k, v = (_take_rows(x, tokens.ids[part]).reshape(-1, 1, count, width) for x in (keys, values))
        grouped = q[part].reshape(-1, groups, heads // groups, width).swapaxes(0, 1)
        mask = None if tokens.valid is None else mx.tile(tokens.valid[part], (groups, 1))[:, None, None]
        out = form(grouped.reshape(k.shape[0], 1, -1, width), k, v, mask, scale)
        return out.reshape(grouped.shape).swapaxes(0, 1).reshape(-1, heads, width)

    return mx.concatenate([tile(part) for part in _tiles(rows, groups * count * width * keys.itemsize)])


def mask_of(ids: mx.array, valid: mx.array, pos: int, ratio: int) -> mx.array:
    """bool [S, pos + S]: the tokens that each row reads."""
    rows, end = ids.shape[0], pos + ids.shape[0]
    tokens, visible = plain.visible_tokens(ids, valid, pos, ratio)
    # Invalid slots mark a spare column.
    marks = mx.zeros((rows, end + 1), mx.bool_)
    marks = mx.put_along_axis(marks, mx.where(visible, tokens, end), mx.array(True), axis=1)
    return mx.contiguous(marks[:, :end])


def attend_masked(
    form: AttentionForm, q: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None, scale: float
) -> mx.array:
    """Attention over the whole cache, where the bool [S, T] `mask` allows."""
    rows, heads, _ = q.shape

    def tile(part: slice) -> mx.array:
        allowed = None if mask is None else mask[None, None, part]
        return form(q[part].swapaxes(0, 1)[None], keys[None], values[None], allowed, scale)[0].swapaxes(0, 1)

    return mx.concatenate([tile(part) for part in _tiles(rows, heads * keys.shape[1] * q.itemsize)])


def _tiles(rows: int, row_bytes: int) -> list[slice]:
    step = 1 << (max(TILE_BYTES // row_bytes, 1).bit_length() - 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _take_rows(cache: mx.array, tokens: mx.array) -> mx.array:
    """The cache's rows at `tokens`. A gather computes an index for each element, so they get 64 bits."""
    return mx.take(cache.view(mx.uint64), tokens, axis=1).view(cache.dtype)


@mx.compile
def _scores(
    heads: list[mx.array], blocks: mx.array, ends: mx.array | None, width: int, ratio: int
) -> mx.array:
    total = sum((mx.maximum(dots, 0) for dots in heads[1:]), mx.maximum(heads[0], 0)) / math.sqrt(width)
    scores = total - blocks.astype(mx.float32) * plain.TIE_STEP
    return scores if ends is None else mx.where((blocks + 1) * ratio <= ends, scores, -mx.inf)


@mx.compile
def _sees(ids: mx.array, ends: mx.array, ratio: int) -> mx.array:
    return (ids + 1) * ratio <= ends


@mx.compile
def _logits(dots: mx.array, mask: mx.array | None, scale: float) -> mx.array:
    return dots * scale if mask is None else mx.where(mask, dots * scale, -mx.inf)
