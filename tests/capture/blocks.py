"""Attention blocks written in the ways that ports of diffusion models write them."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.core.fast import rms_norm

TOKENS, DIMS, WIDTH, EPS = 53, 48, 32, 1e-4


def angles(pairs):
    """Three position axes, each with frequencies down to one that bfloat16 cannot see."""
    token = mx.arange(TOKENS)
    position = mx.stack([token // 20, token // 5 % 4 * 1.5, token % 5], axis=1)
    return (position[:, :, None] * 1e5 ** -mx.linspace(0, 1, pairs // 3)).reshape(TOKENS, -1)


# Each takes the channels that turn, and tables with a column for each pair, shaped to broadcast.
def halves(x, cos, sin):
    a, b = mx.split(x, 2, -1)
    return mx.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def neighbours(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return mx.stack([cos * a - sin * b, sin * a + cos * b], -1).flatten(-2)


def rotate_half(x, cos, sin):
    a, b = mx.split(x, 2, -1)
    return x * mx.concatenate([cos, cos], -1) + mx.concatenate([-b, a], -1) * mx.concatenate([sin, sin], -1)


def repeated_neighbours(x, cos, sin):
    partner = mx.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return mx.multiply(x, mx.repeat(cos, 2, -1)) + mx.multiply(partner, mx.repeat(sin, 2, -1))


@mx.compile
def matrices(x, cos, sin):
    matrix = mx.stack([cos, -sin, sin, cos], -1).reshape(*cos.shape, 2, 2)
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (matrix[..., 0] * pairs[..., 0] + matrix[..., 1] * pairs[..., 1]).flatten(-2)


def axis_by_axis(x, cos, sin, turn=neighbours):
    parts = zip(*(mx.split(each, 3, -1) for each in (x, cos, sin)), strict=True)
    return mx.concatenate([turn(*part) for part in parts], -1)


def in_place(x, cos, sin):
    a, b = mx.split(x, 2, -1)
    partner = mx.concatenate([-b, a], -1)
    partner *= mx.concatenate([sin, sin], -1)
    x *= mx.concatenate([cos, cos], -1)
    x += partner
    return x


def as_complex(x, cos, sin):
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * (cos + 1j * sin)
    return mx.stack([turned.real, turned.imag], -1).flatten(-2)


def hidden_tables(x, cos, sin):
    """No multiplication is seen, as with a custom kernel."""
    a, b = mx.split(x, 2, -1)
    return mx.concatenate([a / (1 / cos) - b / (1 / sin), a / (1 / sin) + b / (1 / cos)], -1)


def by_hand(x, gain):
    wide = x.astype(mx.float32)
    return (wide * mx.rsqrt(mx.mean(wide * wide, -1, keepdims=True) + EPS)).astype(x.dtype) * gain


def _enclosed(function):
    return lambda x, gain: function(x, gain, EPS)


class _Holder:
    function = mx.fast.rms_norm


NORMS = {
    "none": lambda x, gain: x,
    "called": lambda x, gain: mx.fast.rms_norm(x, gain, EPS),
    "imported": lambda x, gain: rms_norm(x, weight=gain, eps=EPS),
    "enclosed": _enclosed(mx.fast.rms_norm),
    "partial": partial(mx.fast.rms_norm, eps=EPS),
    "class attribute": lambda x, gain: _Holder().function(x, gain, EPS),
    "no weight": lambda x, gain: mx.fast.rms_norm(x, None, EPS),
    "weight apart": lambda x, gain: mx.fast.rms_norm(x, None, EPS) * (1 + gain),
    "by hand": by_hand,
    "by hand in bfloat16": lambda x, gain: gain * x / mx.sqrt(x.square().mean(-1, keepdims=True) + EPS),
    "in float32": lambda x, gain: mx.fast.rms_norm(x.astype(mx.float32), gain, EPS).astype(x.dtype),
    "layer": lambda x, gain: mx.fast.layer_norm(x, gain, None, EPS),
}


class Block(nn.Module):
    """AdaLN, attention and SwiGLU. `_attended` keeps what the attention gave."""

    def __init__(
        self, turn=halves, rotated=24, precision=None, norm="called", layout="thirds", heads=(4, 4),
        tables="arguments", batch=False, heads_first=False, bias=False, repeat=False, cast=True,
        dtype=mx.bfloat16,
    ):  # fmt: skip
        super().__init__()
        mx.random.seed(0)
        self.turn, self.rotated, self.precision, self.cast = turn, rotated, precision or dtype, cast
        self.norm, self.layout, self.heads, self.tables = NORMS[norm], layout, heads, tables
        self.batch, self.heads_first, self.repeat, self.dtype = batch, heads_first, repeat, dtype
        self.sizes = [count * WIDTH for count in (*heads, heads[1])]
        self.modulation, self.gate = nn.Linear(8, 2 * DIMS, bias), nn.Linear(8, DIMS, bias)
        if layout == "apart":
            self.wq, self.wk, self.wv = (nn.Linear(DIMS, size, bias) for size in self.sizes)
        else:
            self.mix = nn.Linear(DIMS, sum(self.sizes), bias)
        self.back = nn.Linear(self.sizes[0], DIMS, bias)
        self.up, self.down = nn.Linear(DIMS, 80, bias), nn.Linear(40, DIMS, bias)
        self.gains = [1 + mx.random.normal((WIDTH,)) / 5 for _ in "qk"]
        self.set_dtype(dtype)
        self.cos, self.sin = self.made_tables()

    def made_tables(self):
        return [f(angles(self.rotated // 2)).astype(self.precision) for f in (mx.cos, mx.sin)]

    def inputs(self):
        x = mx.random.normal((1,) * self.batch + (TOKENS, DIMS), key=mx.random.key(1)).astype(self.dtype)
        time = mx.sin(mx.arange(8)).astype(self.dtype)[None]
        return (x, time, *(self.made_tables() if self.tables == "arguments" else ()))

    def projected(self, x):
        if self.layout == "apart":
            v, k, q = self.wv(x), self.wk(x), self.wq(x)
        else:
            groups = self.heads[1] if self.layout == "interleaved" else 1
            cuts = [self.sizes[0] // groups, sum(self.sizes[:2]) // groups]
            q, k, v = mx.split(self.mix(x).reshape(*x.shape[:-1], groups, -1), cuts, -1)
        return [each.reshape(*x.shape[:-1], -1, WIDTH) for each in (q, k, v)]

    def prepared(self, x, gain, cos, sin):
        x = self.norm(x, gain)
        if self.turn is None:
            return x
        tables = (cos, sin) if self.heads_first else (cos[:, None], sin[:, None])
        turned = self.turn(x[..., : self.rotated].astype(self.precision), *tables)
        return mx.concatenate([turned.astype(x.dtype) if self.cast else turned, x[..., self.rotated :]], -1)

    def __call__(self, x, time, *tables):
        tables = tables or ((self.cos, self.sin) if self.tables == "attributes" else self.made_tables())
        scale, shift = mx.split(self.modulation(time), 2, -1)
        q, k, v = self.projected(mx.fast.rms_norm(x, None, 1e-6) * (1 + scale) + shift)
        if self.heads_first:
            q, k, v = (each.swapaxes(-2, -3) for each in (q, k, v))
        q, k = (self.prepared(each, gain, *tables) for each, gain in zip((q, k), self.gains, strict=True))
        q, k, v = (each if self.heads_first else each.swapaxes(-2, -3) for each in (q, k, v))
        if self.repeat:
            k, v = (mx.repeat(each, self.heads[0] // self.heads[1], -3) for each in (k, v))
        operands = (each if self.batch else each[None] for each in (q, k, v))
        self._attended = mx.fast.scaled_dot_product_attention(*operands, scale=0.2)
        x = x + self.gate(time) * self.back(self._attended.swapaxes(1, 2).reshape(*x.shape[:-1], -1))
        gate, value = mx.split(self.up(x), 2, -1)
        return x + self.down(nn.silu(gate) * value)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.spare = [Block(), Block(neighbours)], Block()

    def __call__(self, x, *rest):
        for block in self.blocks:
            x = block(x, *rest)
        return x
