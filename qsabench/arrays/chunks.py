"""Walking large arrays in pieces, so that checking them takes bounded memory.

Arrays on a GPU stay there, where their library can compute on them. All others become NumPy arrays, piece
by piece.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qsabench.arrays import Array, adapter, dtype_name, library_of, to_numpy
from qsabench.arrays.library import Arithmetic

HOST_PIECE = 2**18
DEVICE_PIECE = 2**23
HOST = adapter("numpy")


def library_for(arrays: Sequence[Array]) -> Arithmetic:
    """The library to compute on `arrays` with."""
    library, *others = {library_of(array) for array in arrays}
    return library if not others and library.computes_on(arrays) else HOST


def pieces(arrays: Sequence[Array], library: Arithmetic = HOST) -> Iterator[tuple[int, list[Any]]]:
    """The same flat piece of each of `arrays`, which share a shape, and the index at which it starts.

    Floats narrower than 32 bits are widened, exactly. A complex number becomes two floats.
    """
    start, arrays = 0, _in_reach(arrays, library)
    for window in _windows(tuple(arrays[0].shape), HOST_PIECE if library is HOST else DEVICE_PIECE):
        parts = [_flat(_cut(array, window), library) for array in arrays]
        yield start, parts
        start += len(parts[0])


def blocks(
    arrays: Sequence[Array], library: Arithmetic, *, any_size: bool = False, whole_rows: bool = False
) -> Iterator[tuple[int, list[Any]]]:
    """Like `pieces`, but each keeps its axes, complex numbers stay whole, and all have one dtype.

    They are cut alike on every device, unless `any_size` says that the result does not depend on the cuts.
    """
    shape, start, arrays = tuple(arrays[0].shape), 0, _in_reach(arrays, library)
    limit = DEVICE_PIECE if any_size and library is not HOST else HOST_PIECE
    for window in _windows(shape, max(limit, shape[-1]) if whole_rows else limit):
        cut = (*(each.stop - each.start for each in window), *shape[len(window) :]) or (1,)
        parts = [_flat(_cut(array, window), library) for array in arrays]
        if "complex" in dtype_name(arrays[0]):
            parts = [part.view(np.result_type(part, np.complex64)) for part in parts]
        if len({part.dtype for part in parts}) > 1:
            wide = np.complex128 if "complex" in dtype_name(arrays[0]) else library.widest_float
            parts = [library.cast(part, wide) for part in parts]
        yield start, [part.reshape(cut) for part in parts]
        start += math.prod(cut)


def stacks(
    found: Iterable[tuple[int, list[Any]]], library: Arithmetic
) -> Iterator[tuple[list[int], list[Any]]]:
    """Blocks of one shape along a new first axis, and their starts. A GPU takes many at a time."""
    waiting = defaultdict[tuple[int, ...], list[tuple[int, list[Any]]]](list)

    def stacked(shape: tuple[int, ...]) -> tuple[list[int], list[Any]]:
        starts, parts = zip(*waiting.pop(shape), strict=True)
        return list(starts), [library.xp.stack(list(each)) for each in zip(*parts, strict=True)]

    for start, parts in found:
        waiting[shape := tuple(parts[0].shape)].append((start, parts))
        if library is HOST or len(waiting[shape]) * HOST_PIECE >= DEVICE_PIECE:
            yield stacked(shape)
    yield from map(stacked, list(waiting))


def _in_reach(arrays: Sequence[Array], library: Arithmetic) -> Sequence[Array]:
    """An array in the host's memory is read without a copy, and NumPy cuts it far quicker."""
    if library is not HOST:
        return arrays
    return [x if library_of(x).is_on_gpu(x) else library_of(x).read(x) for x in arrays]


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


def _cut(array: Array, window: tuple[slice, ...]) -> Array:
    with library_of(array).working_on(array):
        return array[window] if window else array


def _flat(piece: Array, library: Arithmetic) -> Any:
    if library is not HOST:
        is_single = "float" in dtype_name(piece) and piece.itemsize <= 4
        return (library.cast(piece, library.xp.float32) if is_single else piece).reshape(-1)
    values = np.ascontiguousarray(to_numpy(piece)).reshape(-1)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    # A long double has padding bytes that hold anything.
    if values.itemsize > 8 and values.dtype.kind == "f":
        return values.astype(np.float64)
    return values.astype(np.float32) if values.dtype == np.float16 else values
