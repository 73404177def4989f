"""A preparation taken apart, for calls that choose a kernel once for a shape."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from qsabench.capture.preparation import Angles, Preparation, Rope


class Steps(NamedTuple):
    """All of a `Preparation` but its arrays. `angles` is whether its RoPE stands for `mx.fast.rope`."""

    normed: tuple[str, ...]
    eps: float
    interleaved: bool
    angles: bool
    dtype: mx.Dtype

    @classmethod
    def of(cls, preparation: Preparation) -> "Steps":
        rope = preparation.rope
        form = (rope.interleaved, bool(rope.angles), rope.dtype) if rope else (False, False, mx.float32)
        return cls(tuple(preparation.norms), preparation.eps, *form)

    def preparation(self, arrays: Sequence[mx.array]) -> Preparation:
        """The preparation with these norms and tables, in the order of `arrays_of`."""
        norms, tables = dict(zip(self.normed, arrays, strict=False)), arrays[len(self.normed) :]
        angles = Angles(None) if self.angles else None
        rope = Rope(tables[0], tables[1], self.interleaved, angles, self.dtype) if tables else None
        return Preparation(norms, self.eps, rope)


def arrays_of(preparation: Preparation) -> list[mx.array]:
    """The norms' weights, and then RoPE's tables."""
    rope = preparation.rope
    return [*preparation.norms.values(), *((rope.cos, rope.sin) if rope else ())]
