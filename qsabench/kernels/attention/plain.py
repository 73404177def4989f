"""Attention in 8-bit integers, in stock MLX operations. This is the definition that the kernel follows.

Both products multiply whole numbers, and everything between them is float32. docs/kernels/attention.md has
the reason for each step, and the errors. Gradients pass through as if nothing had been rounded.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from qsabench.capture.preparation import OPERANDS, Preparation
from qsabench.kernels.prepare import launch

# The evenly spaced tokens that stand for all, and the neighbouring keys that share a scale.
SAMPLE, KEY_GROUP = 32, 32
# The neighbouring keys whose softmax weights, in one row, share a scale.
KEY_TILE = 128
# The most channels that are rotated together, in a query or a key, and in a value.
SCORE_ROTATION, VALUE_ROTATION = 256, 4
# A gain is a byte, of which this stands for 1.
UNIT_GAIN = 32
# The most that the queries' centre and a gain may add to a product of codes. The kernel has room for these.
CENTRE_ROOM, GAIN_ROOM = 3 * 2**19, 2**19
# The part of the mean spread that is added to each channel's, so that a zero in the sample is harmless.
DAMPING = 0.25
# The least scale, so that zeros are not divided by zero.
TINY = 1e-30
# Queries are taken in chunks with about this many scores, so that memory does not grow with length squared.
_CHUNK_SCORES = 2**26


@dataclass(frozen=True)
class ScoreCodes:
    """q and k as codes from -127 to 127. A score is a product of codes, times both scales, plus a bias.

    Arrays are [key heads, query heads of each or 1, tokens, width or 1]. No query's scale is under
    `least_scale`.
    """

    q_codes: mx.array
    q_scales: mx.array
    k_codes: mx.array
    k_scales: mx.array
    biases: mx.array
    least_scale: mx.array


@dataclass(frozen=True)
class ValueCodes:
    """Rotated values as codes from -127 to 127: one is `centre + code * step / gain`.

    A channel has a centre and a step, and a token has a gain, which is high where its values are small.
    `unusable` marks the tokens that hold a NaN or an infinity which no step shows.
    """

    codes: mx.array
    gains: mx.array
    centres: mx.array
    steps: mx.array
    unusable: mx.array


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


def _attend(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    """The operands and the result are [heads, tokens, width]."""
    (heads, rows, _), (key_heads, tokens, _) = q.shape, k.shape
    scorer = _scorer(mx.unflatten(q, 0, (key_heads, -1)), k[:, None], scale)
    values = _values(v[:, None], GAIN_ROOM * scorer.least_scale * scorer.k_scales, causal)
    # Dividing a weight by its gain undoes the gain. The weight of a small value then sets no tile's scale.
    k_codes, k_scales, biases, gains = (
        x.swapaxes(2, 3)
        for x in (
            scorer.k_codes,
            mx.where(_largest_in_group(values.unusable, KEY_GROUP), math.nan, scorer.k_scales),
            scorer.biases - mx.log(values.gains),
            values.gains,
        )
    )

    chunks: list[mx.array] = []
    chunk_rows = max(1, _CHUNK_SCORES // (heads * tokens))
    for first in range(0, rows, chunk_rows):
        chunk = slice(first, first + chunk_rows)
        codes = scorer.q_codes[:, :, chunk]
        if chunks:
            # This only waits for the chunk before. MLX would otherwise hold the scores of many at once.
            codes = mx.where(True, codes, mx.stop_gradient(chunks[-1][:, :, :1, :1]))
        scores = (codes @ k_codes) * (scorer.q_scales[:, :, chunk] * k_scales) + biases
        if causal:
            last_seen = mx.arange(tokens - rows, tokens)[chunk, None]
            scores = mx.where(mx.arange(tokens) <= last_seen, scores, -math.inf)
        weights = _rounded_weights(scores)
        chunks.append(weights @ values.codes / (weights * gains).sum(axis=-1, keepdims=True))
    rotated = mx.concatenate(chunks, axis=2) * values.steps + values.centres
    return (_rotated(rotated, VALUE_ROTATION) / math.gcd(v.shape[-1], VALUE_ROTATION)).flatten(0, 1)


def _scorer(q: mx.array, k: mx.array, scale: float) -> ScoreCodes:
    """Centre, balance, rotate and round.

    A shift of all keys changes no softmax. A shift of all queries is given back as each key's bias.
    """
    (q_centre, q_spread), (k_centre, k_spread) = _centre_and_spread(q), _centre_and_spread(k)
    balance = mx.sqrt(k_spread / q_spread)
    q, k, shift = (q - q_centre) * balance, (k - k_centre) / balance, q_centre * balance * scale

    largest = mx.maximum(mx.abs(shift).max(axis=-1, keepdims=True), TINY)
    least_scale = mx.linalg.norm(shift / largest, axis=-1, keepdims=True) * largest * (127 / CENTRE_ROOM)
    size = math.gcd(q.shape[-1], SCORE_ROTATION)
    return ScoreCodes(
        *_codes(_rotated(q, SCORE_ROTATION) * (scale / size), 1, mx.maximum(least_scale, TINY)),
        *_codes(_rotated(k, SCORE_ROTATION), KEY_GROUP, TINY),
        (k * shift).sum(axis=-1, keepdims=True),
        least_scale,
    )


def _centre_and_spread(x: mx.array) -> tuple[mx.array, mx.array]:
    """Each channel's mean over a sample, and its mean distance from that, relative to the other channels'."""
    _, heads, tokens, _ = x.shape
    sampled = mx.array([(2 * i + 1) * tokens // (2 * SAMPLE) for i in range(SAMPLE)])
    sample = _finite(mx.stop_gradient(x)[:, mx.arange(SAMPLE) % heads, sampled][:, None])
    # One outlying token must not move the centre of all the others.
    ordered = mx.sort(sample, axis=2)
    sample = mx.clip(sample, ordered[:, :, 1:2], ordered[:, :, -2:-1])
    centre = sample.mean(axis=2, keepdims=True)
    spread = mx.abs(sample - centre).mean(axis=2, keepdims=True)
    return centre, spread / mx.maximum(spread.mean(axis=-1, keepdims=True), TINY) + DAMPING


def _codes(x: mx.array, group: int, least_scale: mx.array | float) -> tuple[mx.array, mx.array]:
    """Codes, and each token's scale, from the largest magnitude in its `group` of tokens."""
    largest = _largest_in_group(mx.abs(mx.stop_gradient(x)).max(axis=-1, keepdims=True), group)
    scales = mx.maximum(largest / 127, least_scale)
    return _rounded(x / scales), scales


def _values(v: mx.array, room: mx.array, causal: bool) -> ValueCodes:
    """`room` is the most that the logarithm of each token's gain may be."""
    v = _rotated(v, VALUE_ROTATION)
    fixed = mx.stop_gradient(v)
    # A channel's step carries a NaN or an infinity to all queries, which is right only if all see it.
    skipped = ~mx.isfinite(fixed) & causal
    low = mx.where(skipped, math.inf, fixed).min(axis=2, keepdims=True)
    high = mx.where(skipped, -math.inf, fixed).max(axis=2, keepdims=True)
    centres = mx.minimum(mx.maximum(low, 0), high)
    reach = mx.maximum(high - centres, centres - low)
    parts = _finite((v - centres) / mx.maximum(reach, TINY))

    largest = mx.abs(mx.stop_gradient(parts)).max(axis=-1, keepdims=True)
    most = mx.minimum(1 / largest, mx.exp(_finite(room)))
    # The small term keeps a last bit from deciding a simple ratio, such as a half.
    gains = mx.minimum(mx.floor(UNIT_GAIN * most + 2**-7), 255) / UNIT_GAIN
    unusable = skipped.any(axis=-1, keepdims=True)
    return ValueCodes(_rounded(parts * (127 * gains)), gains, centres, reach / 127, unusable)


def _rounded_weights(scores: mx.array) -> mx.array:
    """The softmax's numerators, each rounded to 255ths of the largest in its tile."""
    tokens = scores.shape[-1]
    tiles = _in_groups(scores, KEY_TILE, -math.inf)
    # A tile that is wholly masked needs a finite top.
    tops = mx.maximum(mx.stop_gradient(tiles.max(axis=-1, keepdims=True)), mx.finfo(mx.float32).min)
    codes = _rounded(255 * mx.exp(tiles - tops))
    return (codes * mx.exp(tops - tops.max(axis=-2, keepdims=True))).flatten(-2)[..., :tokens]


def _rounded(x: mx.array) -> mx.array:
    return x + mx.stop_gradient(mx.round(x) - x)


def _finite(x: mx.array) -> mx.array:
    return mx.where(mx.isfinite(x), x, 0)


def _rotated(x: mx.array, most: int) -> mx.array:
    """Runs of at most so many channels times a Hadamard matrix of ones and minus ones, to spread outliers."""
    size = math.gcd(x.shape[-1], most)
    return mx.hadamard_transform(x.reshape(-1, size), scale=1.0).reshape(x.shape) if size > 1 else x


def _largest_in_group(x: mx.array, group: int) -> mx.array:
    """For each token of [..., tokens, 1], the largest among its `group` neighbours."""
    largest = _in_groups(x[..., 0], group, 0).max(axis=-1)
    return mx.repeat(largest, group, axis=-1)[..., : x.shape[-2], None]


def _in_groups(x: mx.array, size: int, fill: float) -> mx.array:
    """The last axis cut into groups, of which the last is filled up."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return mx.unflatten(mx.pad(x, padding, constant_values=fill), -1, (-1, size))
