"""Calls of the QSA kernels, each with the check of its result."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from qsabench.kernels.probe import noise
from qsabench.kernels.qsa import metal, plain
from tests.metal_emulation.cases import floats

# Half the distance between neighbouring values, relative to the smaller.
ROUNDING = {mx.bfloat16: 2.0**-8, mx.float16: 2.0**-11, mx.float32: 2.0**-24}


class Case:
    """`operation` names the function, which takes `arguments()`."""

    def __call__(self):
        return getattr(metal, self.operation)(*self.arguments())

    def expected(self):
        # An M5 would round float32 operands to TF32.
        with mx.stream(mx.cpu):
            return getattr(plain, self.operation)(*self.arguments())


@dataclass(frozen=True)
class Rotated(Case):
    """Queries, or with a ratio, pooled keys."""

    rows: int = 7
    heads: int = 4
    ratio: int = 0
    width: int = 128
    rotated: int = 64
    pos: int = 37
    dtype: mx.Dtype = mx.bfloat16
    promoted: bool = False

    @property
    def operation(self):
        return "pool" if self.ratio else "norm_rotate"

    def arguments(self):
        weight = noise((self.width,), mx.float32 if self.promoted else self.dtype, 1)
        rotation = plain.Rotation(plain.Rotation.from_base(1e7, self.rotated).frequencies, 1.125)
        shape = (self.rows * self.ratio, self.width) if self.ratio else (self.rows, self.heads, self.width)
        # Small enough for the norm's epsilon to matter.
        x = noise(shape, self.dtype, 0) / 256
        return (x, weight, rotation, self.ratio, self.pos) if self.ratio else (x, weight, rotation, self.pos)

    def verify(self, y):
        expected = self.expected()
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        got, wanted = floats(y), floats(expected)
        limit = max(2 * ROUNDING[y.dtype], 1e-6) * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit)
        # The roundings are in the same places, and the order of a sum seldom moves a 16-bit result.
        assert y.dtype == mx.float32 or np.mean(got == wanted) > 0.99


@dataclass(frozen=True)
class Scored(Case):
    rows: int = 11
    blocks: int = 37
    heads: int = 4
    width: int = 32
    ratio: int = 4
    dtype: mx.Dtype = mx.bfloat16
    tf32: bool = False
    pos: int | None = None
    operation = "scores"

    def arguments(self):
        queries = noise((self.rows, self.heads, self.width), self.dtype, 0)
        pos = max(self.blocks * self.ratio - self.rows - 1, 0) if self.pos is None else self.pos
        return queries, noise((self.blocks, self.width), self.dtype, 1), pos, self.ratio, self.tf32

    def verify(self, scores):
        assert scores.dtype == mx.float32
        got, wanted = np.array(scores), np.array(self.expected())
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5, strict=True)
        # Where every head is clearly negative, only the tie term is left, and it must be exact.
        queries, pooled = map(floats, self.arguments()[:2])
        silent = (queries @ pooled.T).max(axis=1) < -0.1
        np.testing.assert_array_equal(got[silent], wanted[silent])


def _drawn(*values):
    return lambda rng, shape: rng.choice(np.array(values, np.float32), shape)


SCORES = {
    "distinct": lambda rng, shape: rng.standard_normal(shape),
    "ties": lambda rng, shape: np.round(rng.standard_normal(shape)),
    "equal": _drawn(1.5),
    "zeros": _drawn(0.0, -0.0, -1.0),
    "last bit": _drawn(1.0, 1.0 + 2.0**-23, 1.0 - 2.0**-24),
    "extremes": _drawn(np.inf, -np.inf, 3e38, -3e38, 2e-38, -2e-38, 0.0),
    "nan": _drawn(np.nan, -np.nan, np.inf, *range(40)),
    "tie term": lambda rng, shape: (rng.random(shape) < 0.004) - np.arange(shape[1]) * 1e-12,
}


@dataclass(frozen=True)
class Top(Case):
    kind: str = "ties"
    rows: int = 2
    blocks: int = 300
    topk: int = 16
    # With a position, the blocks that a row cannot see are masked. Without, a tenth of them are fillers.
    pos: int | None = None
    operation = "top_blocks"

    def arguments(self):
        scores = mx.array(SCORES[self.kind](np.random.default_rng(0), (self.rows, self.blocks)), mx.float32)
        if self.pos is None:
            return scores, self.topk, self.blocks * 36 // 10, 4
        seen = mx.arange(self.blocks) < plain.complete_blocks(self.rows, self.pos, 4)
        return mx.where(seen, scores, -mx.inf), self.topk, self.pos, 4

    def verify(self, selection):
        for got, wanted in zip(selection, self.expected(), strict=True):
            np.testing.assert_array_equal(np.array(got), np.array(wanted), strict=True)


@dataclass(frozen=True)
class Attended(Case):
    rows: int = 2
    heads: tuple[int, int] = (6, 2)
    width: int = 32
    topk: int = 9
    ratio: int = 4
    pos: int = 61
    dtype: mx.Dtype = mx.bfloat16
    layout: str = "sliced"
    sharpness: float = 1.0
    operation = "attend"

    def arguments(self):
        tokens = self.pos + self.rows
        with mx.stream(mx.cpu):
            q = noise((self.heads[0], self.rows, self.width), self.dtype, 0).swapaxes(0, 1)
            seen = plain.complete_blocks(self.rows, self.pos, self.ratio)
            scores = noise((self.rows, tokens // self.ratio), mx.float32, 3)
            scores = mx.where(mx.arange(scores.shape[1]) < seen, scores, -mx.inf)
            if scores.size:
                ids, valid = plain.top_blocks(scores, self.topk, self.pos, self.ratio)
            else:
                ids, valid = scores.astype(mx.int32), scores.astype(mx.bool_)
            keys, values = (self._cache(tokens, seed) for seed in (1, 2))
        return q, keys, values, ids, valid, self.pos, self.ratio, self.sharpness * self.width**-0.5

    def _cache(self, tokens, seed):
        x = noise((self.heads[1], tokens, self.width), self.dtype, seed)
        if self.layout == "sliced":
            # The spare capacity differs between keys and values, and must never be read.
            return mx.pad(x, [(0, 0), (0, 3 * seed), (seed, 0)], constant_values=np.nan)[:, :tokens, seed:]
        order = {"whole": (0, 1, 2), "token-major": (1, 0, 2), "transposed": (0, 2, 1)}[self.layout]
        return mx.contiguous(x.transpose(order)).transpose(order)

    def reference(self):
        """In float64, and straight from the definition of the visible set."""
        q, keys, values, ids, valid, pos, ratio, scale = self.arguments()
        q, keys, values = (floats(x).astype(np.float64) for x in (q, keys, values))
        result = np.empty_like(q)
        for row, head in np.ndindex(q.shape[:2]):
            blocks = {*np.array(ids)[row][np.array(valid)[row]], (pos + row + 1) // ratio}
            tokens = [token for token in range(pos + row + 1) if token // ratio in blocks]
            kv = head // (self.heads[0] // self.heads[1])
            logits = keys[kv, tokens] @ q[row, head] * scale
            weights = np.exp(logits - logits.max())
            result[row, head] = weights @ values[kv, tokens] / weights.sum()
        return result

    def verify(self, y):
        assert (y.shape, y.dtype) == ((self.rows, self.heads[0], self.width), self.dtype)
        # One rounding of the result, and float32's error in the logits and sums.
        atol = 2e-6 * self.sharpness
        np.testing.assert_allclose(floats(y), self.reference(), rtol=ROUNDING[self.dtype], atol=atol)
