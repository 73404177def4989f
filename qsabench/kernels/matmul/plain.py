"""Y = X · Wᵀ in stock MLX operations: the controls, the epilogues, and the tiling that the kernels follow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.base.errors import InputError
from qsabench.kernels import int8
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul.config import TileConfig, tile_at
from qsabench.kernels.modulation import picked


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [N, K] weight in MLX's affine format, as `mx.quantize` returns it."""

    packed: mx.array
    scales: mx.array
    biases: mx.array
    bits: int
    group_size: int

    @classmethod
    def of(cls, weight: mx.array, bits: int, group_size: int = 64) -> "QuantizedWeight":
        packed, scales, biases = mx.quantize(weight, group_size=group_size, bits=bits)
        return cls(packed, scales, biases, bits, group_size)

    def decode(self) -> mx.array:
        return mx.dequantize(self.packed, self.scales, self.biases, self.group_size, self.bits)


Weight = mx.array | QuantizedWeight | Int8Weight
Activation = mx.array | Int8Activation


class Epilogue(Enum):
    """What is done to the product before it is stored. Each value names a function of linear.py."""

    NONE = "linear"
    SWIGLU = "swiglu"
    RESIDUAL = "gated_residual"

    @property
    def halves(self) -> int:
        """How many rows of W make one column of Y."""
        return 2 if self is Epilogue.SWIGLU else 1

    def apply(
        self,
        product: mx.array,
        *operands: mx.array,
        bias: mx.array | None = None,
        index: mx.array | None = None,
        value_first: bool = False,
    ) -> mx.array:
        """`operands` are the gate and the residual, for `RESIDUAL`. linear.py explains the keywords."""
        if bias is not None:
            product = product + bias
        if self is Epilogue.SWIGLU:
            first, second = mx.split(product, 2, axis=-1)
            return silu_times(second, first) if value_first else silu_times(first, second)
        if self is Epilogue.RESIDUAL:
            gate, residual = operands
            return residual + picked(gate, index) * product
        return product


@dataclass(frozen=True)
class Extras:
    """What a kernel must know of an epilogue's keywords. `gates` counts the rows that an index picks from."""

    bias: bool = False
    value_first: bool = False
    gates: int = 0

    @classmethod
    def of(cls, *operands: mx.array, **options: Any) -> "Extras":
        gates = len(operands[0]) if "index" in options else 0
        return cls("bias" in options, options.get("value_first", False), gates)


NO_EXTRAS = Extras()


def arrays_of(operand: Weight | Activation) -> tuple[mx.array, ...]:
    """The arrays that hold an operand. Each has one row for each of its rows."""
    if isinstance(operand, QuantizedWeight):
        return operand.packed, operand.scales, operand.biases
    return (operand,) if isinstance(operand, mx.array) else (operand.codes, operand.scales)


def each_array(change: Callable[[mx.array], mx.array], weight: Weight) -> Weight:
    if isinstance(weight, mx.array):
        return change(weight)
    fields: dict[str, Any] = {name: change(x) for name, x in vars(weight).items() if isinstance(x, mx.array)}
    return replace(weight, **fields)


def shape_of(weight: Weight) -> tuple[int, int]:
    """N and K."""
    if isinstance(weight, QuantizedWeight):
        return weight.scales.shape[0], weight.scales.shape[-1] * weight.group_size
    shape = arrays_of(weight)[0].shape
    return shape[0], shape[-1]


def kind_of(weight: Weight) -> str:
    """A weight's storage, as the tuned tables name it."""
    if isinstance(weight, QuantizedWeight):
        return f"q{weight.bits}"
    return "int8" if isinstance(weight, Int8Weight) else "dense"


def decoded(weight: Weight) -> mx.array:
    return weight if isinstance(weight, mx.array) else weight.decode()


def silu_times(gate: mx.array, value: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * value


def matmul(x: Activation, weight: Weight) -> mx.array:
    """MLX's own product of [M, K] and [N, K]."""
    if isinstance(weight, Int8Weight):
        rounded = x if isinstance(x, Int8Activation) else Int8Activation.of(x, weight.group)
        return int8.product(rounded, weight).astype(x.dtype)
    if isinstance(x, Int8Activation):
        raise InputError("An int8 input needs an Int8Weight. Make one with Int8Weight.of(weight).")
    if isinstance(weight, QuantizedWeight):
        return mx.quantized_matmul(
            x, weight.packed, weight.scales, weight.biases, True, weight.group_size, weight.bits
        )
    return x @ weight.T


def finished(
    epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> mx.array:
    """MLX's own product, and then the epilogue."""
    if "bias" in options and isinstance(x, mx.array) and isinstance(weight, mx.array):
        return epilogue.apply(mx.addmm(options.pop("bias"), x, weight.T), *operands, **options)
    return epilogue.apply(matmul(x, weight), *operands, **options)


def decoded_first(
    epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> mx.array:
    """`finished` on decoded weights, which all of MLX's transforms take. It suits a large product."""
    if not isinstance(weight, Int8Weight) or not isinstance(x, Int8Activation):
        return finished(epilogue, x, decoded(weight), *operands, **options)
    # The second term is zero, and carries the input's gradient.
    product = matmul(x, weight) + x.zeros @ mx.stop_gradient(weight.decode()).astype(x.dtype).T
    return epilogue.apply(product, *operands, **options)


def tiled_matmul(x: mx.array, weight: Weight, config: TileConfig) -> mx.array:
    """The same product one tile at a time, accumulated in float32 and rounded once."""
    w = decoded(weight)
    tile_m, tile_n, tile_k = config.tile
    rows, columns = ceil_div(x.shape[0], tile_m), ceil_div(w.shape[0], tile_n)
    left, right = x.astype(mx.float32), w.astype(mx.float32)
    y = mx.zeros((x.shape[0], w.shape[0]), x.dtype)
    for index in range(rows * columns):
        row, column = tile_at(index, rows, columns, config.walk)
        m, n = slice(row * tile_m, (row + 1) * tile_m), slice(column * tile_n, (column + 1) * tile_n)
        total = left[m, :tile_k] @ right[n, :tile_k].T
        for k in range(tile_k, x.shape[1], tile_k):
            total = mx.addmm(total, left[m, k : k + tile_k], right[n, k : k + tile_k].T)
        y[m, n] = total.astype(x.dtype)
    return y
