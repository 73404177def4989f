"""Rotated int8 in MLX operations: the definition that every back end computes.

Each group of channels is multiplied by an orthogonal Hadamard matrix, which spreads outliers and leaves a
product of two such operands unchanged. Each row is then rounded to int8 by its largest magnitude. The matrix
and the scales are those of ComfyUI's ConvRot, so its checkpoints' arrays make an `Int8Weight`.
"""

from dataclasses import dataclass, replace
from functools import cache, reduce

import mlx.core as mx
import numpy as np

from qsabench.base.errors import InputError

GROUPS = (256, 64, 16)
LARGEST_CODE = 127
# A row of zeros must not be divided by zero.
SMALLEST_SCALE = 1e-30
# A longer sum of products could overflow int32.
LONGEST_SUM = 2**17 - 1


@dataclass(frozen=True, eq=False)
class Int8Weight:
    """An [N, K] weight: int8 `codes`, rotated in groups of `group` channels, and float32 [N, 1] `scales`."""

    codes: mx.array
    scales: mx.array
    group: int

    def __post_init__(self) -> None:
        if self.codes.dtype != mx.int8 or self.codes.ndim != 2:
            raise InputError(
                f"The codes should be an int8 matrix, not {self.codes.dtype} {self.codes.shape}."
            )
        if (self.scales.dtype, self.scales.shape) != (mx.float32, (len(self.codes), 1)):
            raise InputError(
                f"The scales should be float32 {(len(self.codes), 1)}, "
                f"not {self.scales.dtype} {self.scales.shape}."
            )
        group_for(self.codes.shape[1], self.group)

    @classmethod
    def of(cls, weight: mx.array, group: int | None = None) -> "Int8Weight":
        group = group_for(weight.shape[-1], group)
        return cls(*_rounded(weight, group), group)

    def decode(self) -> mx.array:
        """The float32 weight that the codes stand for."""
        return rotate(self.codes * self.scales, self.group)


@dataclass(frozen=True, eq=False)
class Int8Activation:
    """A [..., K] input of int8 layers, with `codes` and `scales` like a weight's.

    `zeros` has the shape and dtype of the values that were rounded. Gradients reach those through it, as if
    nothing had been rounded.
    """

    codes: mx.array
    scales: mx.array
    group: int
    zeros: mx.array

    @classmethod
    def of(cls, x: mx.array, group: int | None = None) -> "Int8Activation":
        if not mx.issubdtype(x.dtype, mx.floating):
            raise InputError(f"int8 layers take floating-point inputs, not {x.dtype}.")
        group = group_for(x.shape[-1], group)
        return cls(*_rounded(x, group), group, x - mx.stop_gradient(x))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def dtype(self) -> mx.Dtype:
        return self.zeros.dtype

    def reshape(self, *shape: int) -> "Int8Activation":
        """The same rows under other leading axes."""
        codes, zeros = self.codes.reshape(shape), self.zeros.reshape(shape)
        return replace(self, codes=codes, scales=self.scales.reshape(*shape[:-1], 1), zeros=zeros)

    def decode(self) -> mx.array:
        """The float32 values that the codes stand for."""
        return rotate(self.codes * self.scales, self.group)


def group_for(width: int, wanted: int | None = None) -> int:
    """The largest group that divides a width, or the one that is wanted if it does."""
    fitting = [group for group in GROUPS if width and width % group == 0]
    if not fitting:
        raise InputError(f"int8 needs a width that is a multiple of {GROUPS[-1]}, not {width:,}.")
    if wanted is not None and wanted not in fitting:
        raise InputError(
            f"A width of {width:,} takes a group of {' or '.join(map(str, fitting))}, not {wanted}."
        )
    return wanted or fitting[0]


def rotate(x: mx.array, group: int) -> mx.array:
    """The rotation in float32. Its matrix is symmetric, so it is also its own inverse."""
    groups = x.astype(mx.float32).reshape(x.size // group, group)
    return (groups @ mx.array(_hadamard(group))).reshape(x.shape)


def product(x: Int8Activation, weight: Int8Weight) -> mx.array:
    """x @ weight.T, in float32."""
    if x.group != weight.group:
        raise InputError(
            f"The input is rotated in groups of {x.group}, and the weight in groups of {weight.group}. "
            "Give the layer the unrounded input."
        )
    sums = x.codes.astype(mx.float32) @ weight.codes.astype(mx.float32).T
    return sums * x.scales * weight.scales.reshape(-1)


def unlike_int8(x: object, weight: object) -> str | None:
    """Why no int8 kernel can multiply these operands, if none can."""
    if not isinstance(x, Int8Activation) or not isinstance(weight, Int8Weight):
        return "an int8 product needs both operands in int8"
    if (x.shape[1:], x.group) != (weight.codes.shape[1:], weight.group):
        return "the weights differ from X in width or group"
    if x.shape[1] > LONGEST_SUM:
        return f"the kernel sums at most {LONGEST_SUM:,} products"
    return None


def _rounded(x: mx.array, group: int) -> tuple[mx.array, mx.array]:
    rotated = rotate(mx.stop_gradient(x), group)
    scales = mx.maximum(mx.abs(rotated).max(axis=-1, keepdims=True) / LARGEST_CODE, SMALLEST_SCALE)
    return mx.round(rotated / scales).astype(mx.int8), scales


@cache
def _hadamard(size: int) -> np.ndarray:
    """A Kronecker power of the 4 x 4 matrix of halves whose antidiagonal is negative."""
    four = 0.5 - np.eye(4, dtype=np.float32)[::-1]
    return reduce(np.kron, [four] * (size.bit_length() // 2))
