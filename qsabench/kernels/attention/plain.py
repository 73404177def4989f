"""Attention in 8-bit integers, in stock MLX operations. This is the definition that the kernel follows.

Both products multiply whole numbers, and everything between them is float32. docs/kernels/attention.md has
the reason for each step, and the errors. Gradients pass through as if nothing had been rounded.
"""

import math

import mlx.core as mx

from qsabench.capture.preparation import OPERANDS, Preparation
from qsabench.kernels.prepare import launch

# The keys whose mean is taken from all of them, and the neighbours that share a scale.
CENTRE_KEYS, KEY_GROUP = 32, 32
# The neighbouring keys whose softmax weights, in one row, share a scale.
KEY_TILE = 128
# The least scale, so that zeros are not divided by zero.
TINY = 1e-30
# Queries are taken in chunks with about this many scores, so that memory does not grow with length squared.
_CHUNK_SCORES = 2**26


def attention(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation, scale: float, causal: bool
) -> mx.array:
    """Attention of [batch, tokens, heads, width] operands after their preparation, in q's shape and dtype."""
    outputs = []
    for operands in zip(q, k, v, strict=True):
        prepared = launch.plain(dict(zip(OPERANDS, operands, strict=True)), preparation)
        queries, keys, values = (x[0].astype(mx.float32) for x in prepared.values())
        outputs.append(_attend(queries, keys, values, scale, causal).swapaxes(0, 1))
    return mx.stack(outputs).astype(q.dtype)


def _quantised_queries(q: mx.array, scale: float) -> tuple[mx.array, mx.array]:
    """Codes from -127 to 127, and a scale for each query, which includes the softmax's."""
    return _signed_codes(_rotated(q) * (scale / _rotation_size(q)), 1)


def _quantised_keys(k: mx.array) -> tuple[mx.array, mx.array]:
    """The same for centred keys. A shift of every key by one vector does not change the softmax."""
    tokens = k.shape[1]
    sampled = mx.array([(2 * i + 1) * tokens // (2 * CENTRE_KEYS) for i in range(CENTRE_KEYS)])
    return _signed_codes(_rotated(k - k[:, sampled].mean(axis=1, keepdims=True)), KEY_GROUP)


def _quantised_values(v: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Codes from 0 to 255, and each channel's step and offset: a value is (code + offset) * step.

    The offset is a whole number, so a zero stays exact.
    """
    low, high = (mx.stop_gradient(end(v, axis=1, keepdims=True)) for end in (mx.min, mx.max))
    # The second term keeps the offset of a constant channel within float32's whole numbers.
    step = mx.maximum((high - low) / 254, mx.maximum(mx.abs(low) * 2.0**-20, TINY))
    offset = mx.floor(low / step)
    return _rounded(v / step - offset), step, offset


def _attend(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    """The operands and the result are [heads, tokens, width]."""
    (heads, rows, _), (key_heads, tokens, _) = q.shape, k.shape
    q_codes, q_scales = (mx.unflatten(x, 0, (key_heads, -1)) for x in _quantised_queries(q, scale))
    k_codes, k_scales = (x[:, None].swapaxes(2, 3) for x in _quantised_keys(k))
    v_codes, step, offset = (x[:, None] for x in _quantised_values(v))
    # Codes about zero keep the precision of a long float32 sum.
    v_codes, offset = v_codes - 128, offset + 128

    chunks: list[mx.array] = []
    chunk_rows = max(1, _CHUNK_SCORES // (heads * tokens))
    for first in range(0, rows, chunk_rows):
        chunk = slice(first, first + chunk_rows)
        codes = q_codes[:, :, chunk]
        if chunks:
            # This only waits for the chunk before. MLX would otherwise hold the scores of many at once.
            codes = mx.where(True, codes, mx.stop_gradient(chunks[-1][:, :, :1, :1]))
        scores = (codes @ k_codes) * (q_scales[:, :, chunk] * k_scales)
        if causal:
            last_seen = mx.arange(tokens - rows, tokens)[chunk, None]
            scores = mx.where(mx.arange(tokens) <= last_seen, scores, -math.inf)
        weights = _rounded_weights(scores)
        chunks.append((weights @ v_codes / weights.sum(axis=-1, keepdims=True) + offset) * step)
    return mx.concatenate(chunks, axis=2).flatten(0, 1)


def _rounded_weights(scores: mx.array) -> mx.array:
    """The softmax's numerators, each rounded to 255ths of the largest in its tile."""
    tokens = scores.shape[-1]
    tiles = _in_groups(scores, KEY_TILE, -math.inf)
    # A tile that is wholly masked needs a finite top.
    tops = mx.maximum(mx.stop_gradient(tiles.max(axis=-1, keepdims=True)), mx.finfo(mx.float32).min)
    codes = _rounded(255 * mx.exp(tiles - tops))
    return (codes * mx.exp(tops - tops.max(axis=-2, keepdims=True))).flatten(-2)[..., :tokens]


def _signed_codes(x: mx.array, group: int) -> tuple[mx.array, mx.array]:
    """Codes and scales, [heads, tokens, 1], from the largest magnitude in each `group` of tokens."""
    largest = _in_groups(mx.abs(mx.stop_gradient(x)).max(axis=-1), group, 0.0).max(axis=-1)
    scales = mx.repeat(mx.maximum(largest / 127, TINY), group, axis=1)[:, : x.shape[1], None]
    return _rounded(x / scales), scales


def _rounded(x: mx.array) -> mx.array:
    return x + mx.stop_gradient(mx.round(x) - x)


def _rotated(x: mx.array) -> mx.array:
    """Each head times a Hadamard matrix of ones and minus ones, which spreads its outliers."""
    size = _rotation_size(x)
    return mx.hadamard_transform(x.reshape(-1, size), scale=1.0).reshape(x.shape) if size > 1 else x


def _rotation_size(x: mx.array) -> int:
    """The channels that are rotated together: the whole head, if its width is a power of two."""
    return math.gcd(x.shape[-1], 256)


def _in_groups(x: mx.array, size: int, fill: float) -> mx.array:
    """The last axis cut into groups, of which the last is filled up."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return mx.unflatten(mx.pad(x, padding, constant_values=fill), -1, (-1, size))
