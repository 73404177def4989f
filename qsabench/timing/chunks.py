"""Walking large arrays in pieces, so that checking them takes bounded memory.

MLX arrays on a GPU stay there: reading one from the host moves it to slower managed memory. All others
become NumPy arrays, piece by piece. Either way a piece has a dtype that both libraries can compute in.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.base.arrays import Array, dtype_name, to_numpy
from qsabench.kernels.backend import active_backend

HOST_PIECE = 2**18
DEVICE_PIECE = 2**23


def stays_on_device(arrays: Sequence[Array]) -> bool:
    return active_backend() != "cpu" and all(
        isinstance(array, mx.array) and array.dtype not in (mx.float64, mx.complex64) for array in arrays
    )


def pieces(arrays: Sequence[Array], on_device: bool) -> Iterator[tuple[int, list[Any]]]:
    """The same flat piece of each of `arrays`, which share a shape, and the index at which it starts.

    Floats narrower than 32 bits are widened, exactly. A complex number becomes two floats.
    """
    start = 0
    for window in _windows(tuple(arrays[0].shape), DEVICE_PIECE if on_device else HOST_PIECE):
        parts = [_flat(array[window] if window else array, on_device) for array in arrays]
        yield start, parts
        start += parts[0].size


def _windows(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices in row-major order. Flattening first would copy the whole of a strided array."""
    if math.prod(shape) <= limit:
        if math.prod(shape):
            yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(first, min(first + step, shape[axis])))


def _flat(piece: Array, on_device: bool) -> Any:
    if on_device:
        return (piece.astype(mx.float32) if "float" in dtype_name(piece) else piece).reshape(-1)
    values = np.ascontiguousarray(to_numpy(piece)).reshape(-1)
    if values.dtype.kind == "c":
        return values.view(values.real.dtype)
    return values.astype(np.float32) if values.dtype == np.float16 else values
