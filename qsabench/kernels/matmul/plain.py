"""Y = X · Wᵀ in stock MLX operations: the controls, and the tiling that the kernels follow."""

from dataclasses import dataclass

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


def matmul(x: mx.array, weight: Weight) -> mx.array:
    """MLX's own product of [M, K] and [N, K]."""
    if isinstance(weight, QuantizedWeight):
        return mx.quantized_matmul(
            x, weight.packed, weight.scales, weight.biases, True, weight.group_size, weight.bits
        )
    return x @ weight.T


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
