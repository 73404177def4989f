"""Walking large arrays in pieces, so that checking them takes bounded memory.

Arrays on a GPU stay there: reading one of MLX's from the host would move it to slower managed memory. All
others become NumPy arrays, piece by piece.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import Array, dtype_name, is_torch, to_numpy
from qsabench.machine.backend import active_backend

HOST_PIECE = 2**18
DEVICE_PIECE = 2**23
# torch has too little unsigned arithmetic for integers.
_TORCH_DTYPES = {"float32", "float16", "bfloat16"}


def library_for(arrays: Sequence[Array]) -> Any:
    """The module to compute on `arrays` with: `mlx.core` or `torch` on their GPU, else `numpy`."""
    names = {dtype_name(array) for array in arrays}
    if active_backend() != "cpu" and all(isinstance(array, mx.array) for array in arrays):
        return np if names & {"float64", "complex64"} else mx
    if all(is_torch(array) and array.is_cuda for array in arrays) and names <= _TORCH_DTYPES:
        return sys.modules["torch"]
    return np


def pieces(arrays: Sequence[Array], xp: Any = np) -> Iterator[tuple[int, list[Any]]]:
    """The same flat piece of each of `arrays`, which share a shape, and the index at which it starts.

    Floats narrower than 32 bits are widened, exactly. A complex number becomes two floats.
    """
    start = 0
    for window in _windows(tuple(arrays[0].shape), HOST_PIECE if xp is np else DEVICE_PIECE):
        parts = [_flat(array[window] if window else array, xp) for array in arrays]
        yield start, parts
        start += len(parts[0])


def cast(piece: Any, dtype: Any) -> Any:
    return piece.detach().to(dtype) if is_torch(piece) else piece.astype(dtype)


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


def _flat(piece: Array, xp: Any) -> Any:
    if xp is not np:
        return (cast(piece, xp.float32) if "float" in dtype_name(piece) else piece).reshape(-1)
    values = np.ascontiguousarray(to_numpy(piece)).reshape(-1)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    # A long double has padding bytes that hold anything.
    if values.itemsize > 8 and values.dtype.kind == "f":
        return values.astype(np.float64)
    return values.astype(np.float32) if values.dtype == np.float16 else values
