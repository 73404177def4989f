"""Norm, RoPE and layout of q, k and v in stock MLX operations. Fused kernels are checked against these."""

from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from qsabench.base.errors import InputError

OPERANDS = ("q", "k", "v")


@dataclass(frozen=True, eq=False)
class Angles:
    """Rotation angles that grow linearly with the position: the arguments of `mx.fast.rope`."""

    base: float | None
    freqs: mx.array | None = None
    scale: float = 1.0
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotation of each head's first `width` channels. The tables are float32 [tokens, width / 2].

    Channel i pairs with i + width / 2, or 2i with 2i + 1 when `interleaved`. Without `angles`, each product
    and sum is rounded to `dtype`. A fused kernel may keep float32 throughout.
    """

    cos: mx.array
    sin: mx.array
    interleaved: bool = False
    angles: Angles | None = None
    dtype: mx.Dtype = mx.float32

    def __post_init__(self) -> None:
        shape = self.cos.shape
        if shape != self.sin.shape or len(shape) < 2 or sum(size != 1 for size in shape[:-1]) > 1:
            raise InputError(
                f"RoPE's tables should both be [tokens, width / 2], not {shape} and {self.sin.shape}. "
                "Further axes may only have length 1."
            )
        # Ports keep such axes to broadcast over the batch and the heads.
        if len(shape) > 2:
            object.__setattr__(self, "cos", self.cos.flatten(0, -2))
            object.__setattr__(self, "sin", self.sin.flatten(0, -2))

    @property
    def width(self) -> int:
        return 2 * self.cos.shape[1]

    @cached_property
    def signed_sin(self) -> mx.array:
        """-sin for each pair's first channel and sin for its second."""
        return mx.stack([-self.sin, self.sin], axis=2 if self.interleaved else 1)

    @cached_property
    def factors(self) -> tuple[mx.array, mx.array]:
        """`cos` and `signed_sin` in `dtype`."""
        return self.cos.astype(self.dtype), self.signed_sin.astype(self.dtype)

    @classmethod
    def from_angles(cls, angles: Angles, tokens: int, width: int, interleaved: bool = False) -> "Rope":
        # Rotating (1, 0) gives the very cosines and sines that MLX uses on this device. Tables computed
        # any other way are off by many float32 steps at late positions.
        half = (1, 1, tokens, width // 2)
        unit = mx.concatenate([mx.ones(half), mx.zeros(half)], axis=-1)
        cos, sin = mx.split(_stock_rope(unit, angles, width, interleaved=False)[0, 0], 2, axis=-1)
        return cls(mx.contiguous(cos), mx.contiguous(sin), interleaved, angles)


@dataclass(frozen=True, eq=False)
class Preparation:
    """What a block does between its projections and its attention. v is only laid out.

    `norms` maps "q" or "k" to an RMSNorm weight, [head width], in the operands' dtype.
    """

    norms: dict[str, mx.array] = field(default_factory=dict)
    eps: float = 1e-5
    rope: Rope | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(self.norms.keys() - set(OPERANDS)):
            raise InputError(f"The keys of `norms` are the operands 'q' and 'k', not {unknown[0]!r}.")

    def arrays(self) -> list[mx.array]:
        """The constants that a kernel reads, to be evaluated before any timing."""
        tables = [self.rope.cos, self.rope.sin, self.rope.signed_sin, *self.rope.factors] if self.rope else []
        return [*self.norms.values(), *tables]

    def summary(self) -> str:
        """The steps in words, for a user to hold against their block."""
        norm = f"RMSNorm of {' and '.join(self.norms)} (eps {self.eps:g})" if self.norms else "no norm"
        if not (rope := self.rope):
            return f"{norm}, and no RoPE"
        pairing = "interleaved" if rope.interleaved else "half"
        how = "by mx.fast.rope" if rope.angles else f"from tables in {str(rope.dtype).rpartition('.')[2]}"
        return f"{norm}, and RoPE on {rope.width} channels ({pairing} pairing) {how}"


def prepare(name: str, x: mx.array, preparation: Preparation) -> mx.array:
    """Turn operand `name` from [tokens, heads, width] into [1, heads, tokens, width], copying no more
    than the arithmetic needs: the result may be a strided view."""
    if name in preparation.norms:
        x = mx.fast.rms_norm(x, preparation.norms[name], preparation.eps)
    rope = preparation.rope
    if rope is None or name == "v":
        return head_major(x)
    if rope.angles is None:
        return head_major(_table_rope(x, rope))
    return _stock_rope(head_major(x), rope.angles, rope.width, rope.interleaved)


def head_major(x: mx.array) -> mx.array:
    """A [1, heads, tokens, width] view of [tokens, heads, width]."""
    return x[None].transpose(0, 2, 1, 3)


def attend(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    """Attention over prepared operands."""
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal" if causal else None)


def _stock_rope(x: mx.array, angles: Angles, width: int, interleaved: bool) -> mx.array:
    return mx.fast.rope(x, width, traditional=interleaved, **vars(angles))


def _table_rope(x: mx.array, rope: Rope) -> mx.array:
    # Each pair lies along an axis of length 2, so that a reversed view holds every channel's partner and
    # the rotation is one elementwise expression, which `mx.compile` makes one kernel.
    turned, (cos, signed_sin) = x[..., : rope.width], rope.factors
    if rope.interleaved:
        pairs = turned.reshape(*x.shape[:2], -1, 2)
        partners, cos = pairs[..., ::-1], cos[:, None, :, None]
    else:
        pairs = turned.reshape(*x.shape[:2], 2, -1)
        partners, cos = pairs[..., ::-1, :], cos[:, None, None]
    turned = (pairs * cos + partners * signed_sin[:, None]).astype(x.dtype).reshape(turned.shape)
    return turned if rope.width == x.shape[-1] else mx.concatenate([turned, x[..., rope.width :]], axis=-1)
