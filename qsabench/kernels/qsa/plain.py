"""The arithmetic of QSA in stock MLX operations: its definition.

A call handles S rows from position `pos`; row s is at p = pos + s and sees (p + 1) // ratio complete
blocks. Its tail is the tokens from there to p. There is no batch axis. Everything is computed in float32,
and each `astype` to a narrower dtype is a rounding that belongs to the definition.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from qsabench.machine.backend import active_backend

EPSILON = 1e-6
# Taken off a score for each step of block id, so that among scores of exactly 0 the lower id wins.
TIE_STEP = 1e-12
# The bits of a float32 that TF32 keeps.
TF32_BITS = 0xFFFFE000
# Attention takes as many rows at a time as keep their gathered keys, or their logits, within this.
SCRATCH_BYTES = 2**30

# An array is an int32 scalar, which lets one compiled graph serve every position.
Position = int | mx.array


@dataclass(frozen=True, eq=False)
class Rotation:
    """Partial RoPE: entry i pairs with i + R/2, and the entries from R on pass through, unscaled.

    `frequencies` is float32 [R/2]. `amplitude` scales the cosines and sines, as YaRN does.
    """

    frequencies: mx.array
    amplitude: float = 1.0

    @classmethod
    def from_base(cls, base: float, width: int) -> "Rotation":
        """The usual frequencies, base ** (-2i / width), for a head's first `width` entries."""
        if width <= 0 or width % 2:
            raise ValueError(f"the rotated width must be even and positive, not {width}")
        return cls(mx.array([base ** (-i / width) for i in range(0, width, 2)], mx.float32))

    @property
    def width(self) -> int:
        return 2 * self.frequencies.shape[0]


def norm(x: mx.array, weight: mx.array) -> mx.array:
    """RMSNorm of the last axis, rounded before and after the weight. A wider weight widens the result."""
    dtype = mx.result_type(x, weight)
    wide = x.astype(mx.float32)
    # A GPU's sum and reciprocal root are all but correctly rounded. The CPU's are so only in float64.
    careful = mx.float64 if active_backend() == "cpu" else mx.float32
    mean = mx.mean(mx.square(wide).astype(careful), axis=-1, keepdims=True).astype(mx.float32)
    return (wide * mx.rsqrt((mean + EPSILON).astype(careful)).astype(mx.float32)).astype(dtype) * weight


def rotate(x: mx.array, rotation: Rotation, positions: mx.array) -> mx.array:
    """Rotate [S, H, D], row s by the angles of `positions[s]`."""
    half = rotation.width // 2
    angles = positions.astype(mx.float32)[:, None, None] * rotation.frequencies
    cos, sin = rotation.amplitude * mx.cos(angles), rotation.amplitude * mx.sin(angles)
    a, b = x[..., :half].astype(mx.float32), x[..., half : 2 * half].astype(mx.float32)
    turned = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    return mx.concatenate([*turned, x[..., 2 * half :]], axis=-1)


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> mx.array:
    """Norm [S, H, D] head by head, then rotate row s at `pos + s`."""
    return rotate(norm(x, weight), rotation, pos + mx.arange(x.shape[0]))


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: Position) -> mx.array:
    """[n, D] block keys from [n * ratio, D] raw keys: the mean, normed, rotated at its first token."""
    blocks = raw.shape[0] // ratio
    means = mx.mean(raw.reshape(blocks, 1, ratio, raw.shape[1]).astype(mx.float32), axis=2).astype(raw.dtype)
    return rotate(norm(means, weight), rotation, (first_block + mx.arange(blocks)) * ratio)[:, 0]


def complete_blocks(rows: int, pos: Position, ratio: int) -> mx.array:
    """int32 [S, 1]: how many complete blocks each row sees."""
    return (pos + mx.arange(1, rows + 1)[:, None]) // ratio


def causal_mask(rows: int, tokens: int, pos: Position) -> mx.array:
    """bool [S, tokens]: each row's own token and those before it."""
    return mx.arange(tokens) <= pos + mx.arange(rows)[:, None]


def scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> mx.array:
    """float32 [S, N] from queries [S, H, D] and block keys [N, D]. Blocks that a row cannot see get -inf."""
    rows, heads, width = queries.shape
    blocks = mx.arange(pooled.shape[0])
    dots = _operand(queries, tf32).reshape(rows * heads, width) @ _operand(pooled, tf32).T
    total = mx.sum(mx.maximum(dots, 0).reshape(rows, heads, blocks.size), axis=1) / math.sqrt(width)
    masked = mx.where(blocks < complete_blocks(rows, pos, ratio), total, -mx.inf)
    return masked - blocks.astype(mx.float32) * TIE_STEP


def ranked_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> tuple[mx.array, mx.array]:
    """Each row's best k = min(topk, N) blocks, lowest score first, and which of them are not fillers."""
    rows, blocks = scores.shape
    # Among equal scores the higher id wins, which takes a stable sort. `mx.argpartition` is not one
    # on every back end.
    ids = mx.argsort(scores, axis=-1)[:, max(blocks - topk, 0) :].astype(mx.int32)
    return ids, ids < complete_blocks(rows, pos, ratio)


def top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> tuple[mx.array, mx.array]:
    """int32 ids and bool valid, both [S, min(topk, N)]: ids ascending, then the fillers, which hold 0."""
    # A filler's id is above that of every block which its row sees.
    ids = mx.sort(ranked_blocks(scores, topk, pos, ratio)[0], axis=-1)
    valid = ids < complete_blocks(scores.shape[0], pos, ratio)
    return mx.where(valid, ids, 0), valid


def select(
    queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int
) -> tuple[mx.array, mx.array]:
    """`top_blocks` of `scores`. It is an operation of its own because a kernel need not hold all scores."""
    return top_blocks(scores(queries, pooled, pos, ratio), topk, pos, ratio)


def visible_tokens(ids: mx.array, valid: mx.array, pos: Position, ratio: int) -> tuple[mx.array, mx.array]:
    """Tokens and valid, both [S, (k + 1) * ratio]: the blocks in the order given, then the tail."""
    rows, kept = ids.shape
    blocks = mx.concatenate([ids, complete_blocks(rows, pos, ratio)], axis=1)
    tokens = blocks[..., None] * ratio + mx.arange(ratio)
    wanted = mx.concatenate([valid, mx.ones((rows, 1), mx.bool_)], axis=1)[..., None]
    visible = wanted & (tokens <= pos + mx.arange(rows)[:, None, None])
    shape = (rows, (kept + 1) * ratio)
    return mx.where(visible, tokens, 0).reshape(shape), visible.reshape(shape)


def attend(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    ids: mx.array,
    valid: mx.array,
    pos: int,
    ratio: int,
    scale: float,
) -> mx.array:
    """[S, Hq, Dh] attention over each row's blocks and its tail. Keys and values are [Hkv, T, Dh].

    A row's ids are a set: a repeated one counts once, and one that the row cannot see is ignored.
    """
    valid = valid & (ids >= 0) & (ids < complete_blocks(q.shape[0], pos, ratio))
    valid = valid & ~_repeats(mx.where(valid, ids, -1))
    return attend_tokens(q, keys, values, *visible_tokens(ids, valid, pos, ratio), scale)


def attend_tokens(
    q: mx.array, keys: mx.array, values: mx.array, tokens: mx.array, valid: mx.array, scale: float
) -> mx.array:
    """[S, Hq, Dh] attention of row s over `tokens[s]`, where `valid[s]`."""
    rows, heads, width = q.shape
    groups = keys.shape[0]
    grouped = q.astype(mx.float32).reshape(rows, groups, heads // groups, width).swapaxes(0, 1)
    step = max(1, SCRATCH_BYTES // (4 * groups * tokens.shape[1] * width))
    parts = []
    for start in range(0, rows, step):
        part = slice(start, start + step)
        k, v = (mx.take(x, tokens[part], axis=1).astype(mx.float32) for x in (keys, values))
        logits = mx.where(valid[part, None], grouped[:, part] @ k.swapaxes(-1, -2) * scale, -mx.inf)
        parts.append(mx.softmax(logits, axis=-1) @ v)
    return mx.concatenate(parts, axis=1).swapaxes(0, 1).reshape(rows, heads, -1).astype(q.dtype)


def attend_mask(q: mx.array, keys: mx.array, values: mx.array, mask: mx.array, scale: float) -> mx.array:
    """[S, Hq, Dh] attention of row s over the tokens where `mask[s]`, which is bool [S, T]."""
    rows, heads, _ = q.shape
    wide, k, v = (x[None].astype(mx.float32) for x in (q.swapaxes(0, 1), keys, values))
    step = max(1, SCRATCH_BYTES // (4 * heads * keys.shape[1]))
    parts = [
        mx.fast.scaled_dot_product_attention(wide[:, :, part], k, v, scale=scale, mask=mask[part])
        for part in (slice(start, start + step) for start in range(0, rows, step))
    ]
    return mx.concatenate(parts, axis=2)[0].swapaxes(0, 1).astype(q.dtype)


def _repeats(ids: mx.array) -> mx.array:
    """bool [S, k]: the slots whose id also stands in an earlier slot of their row."""
    repeats = mx.zeros(ids.shape, mx.bool_)
    if not ids[:, 1:].size:
        return repeats
    order = mx.argsort(ids, axis=1)
    ascending = mx.take_along_axis(ids, order, axis=1)
    return mx.put_along_axis(repeats, order[:, 1:], ascending[:, 1:] == ascending[:, :-1], axis=1)


def _operand(x: mx.array, tf32: bool) -> mx.array:
    if tf32 and x.dtype == mx.float32:
        return (x.view(mx.uint32) & mx.array(TF32_BITS, mx.uint32)).view(mx.float32)
    return x.astype(mx.float32)
