"""A scale, shift or gate that differs between tokens: in MLX operations, and as the kernels take it."""

import math

import mlx.core as mx

from qsabench.base.errors import InputError


def picked(table: mx.array, index: mx.array | None) -> mx.array:
    """Each token's row of a [rows, width] table. Without an index, the array is broadcast as it is."""
    if index is None:
        return table
    if not isinstance(index, mx.array) or not mx.issubdtype(index.dtype, mx.integer):
        raise InputError("`index` should be an MLX array of whole numbers.")
    if table.ndim != 2:
        raise InputError(f"`index` picks the rows of a matrix, not of an array of shape {table.shape}.")
    return mx.take(table, index, axis=0)


def is_by_row(table: object, index: mx.array | None, shape: tuple[int, ...]) -> bool:
    """Whether `picked` gives one whole row for each row of an array of this shape, once broadcast."""
    if not isinstance(table, mx.array) or not table.size or table.shape[-1:] != shape[-1:]:
        return False
    lead = table.shape[:-1] if index is None else index.shape
    return mx.broadcast_shapes(lead, shape[:-1]) == shape[:-1]


def as_table(
    table: mx.array, index: mx.array | None, shape: tuple[int, ...]
) -> tuple[mx.array, mx.array | None]:
    """A vector and no index, or a matrix and an int32 index for each row. `is_by_row` must hold."""
    rows = math.prod(table.shape[:-1])
    if rows == 1:
        return table.reshape(-1), None
    if index is None:
        index = mx.arange(rows).reshape(table.shape[:-1])
    return table.reshape(rows, -1), mx.broadcast_to(index.astype(mx.int32), shape[:-1]).reshape(-1)
