"""Y = X · Wᵀ in stock MLX operations: the controls, the epilogues, and the tiling that the kernels follow."""

from dataclasses import dataclass
from enum import Enum

import mlx.core as mx

from qsabench.kernels.matmul.config import TileConfig, tile_at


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


Weight = mx.array | QuantizedWeight


class Epilogue(Enum):
    """What is done to the product before it is stored. Each value names a function of linear.py."""

    NONE = "linear"
    SWIGLU = "swiglu"
    RESIDUAL = "gated_residual"

    @property
    def halves(self) -> int:
        """How many rows of W make one column of Y."""
        return 2 if self is Epilogue.SWIGLU else 1

    def apply(self, product: mx.array, *operands: mx.array) -> mx.array:
        """`operands` are the gate and the residual, for `RESIDUAL`. SwiGLU's gates are the first half."""
        if self is Epilogue.SWIGLU:
            return silu_times(*mx.split(product, 2, axis=-1))
        if self is Epilogue.RESIDUAL:
            gate, residual = operands
            return residual + gate * product
        return product


def arrays_of(weight: Weight) -> tuple[mx.array, ...]:
    """The arrays that hold a weight. Each has one row for each of its outputs."""
    return (weight.packed, weight.scales, weight.biases) if isinstance(weight, QuantizedWeight) else (weight,)


def silu_times(gate: mx.array, value: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * value


def matmul(x: mx.array, weight: Weight) -> mx.array:
    """MLX's own product of [M, K] and [N, K]."""
    if isinstance(weight, QuantizedWeight):
        return mx.quantized_matmul(
            x, weight.packed, weight.scales, weight.biases, True, weight.group_size, weight.bits
        )
    return x @ weight.T


def finished(epilogue: Epilogue, x: mx.array, weight: Weight, *operands: mx.array) -> mx.array:
    """MLX's own product, and then the epilogue."""
    return epilogue.apply(matmul(x, weight), *operands)


def tiled_matmul(x: mx.array, weight: Weight, config: TileConfig) -> mx.array:
    """The same product one tile at a time, accumulated in float32 and rounded once."""
    w = weight.decode() if isinstance(weight, QuantizedWeight) else weight
    tile_m, tile_n, tile_k = config.tile
    rows, columns = -(-x.shape[0] // tile_m), -(-w.shape[0] // tile_n)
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
