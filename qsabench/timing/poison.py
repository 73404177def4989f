"""Making sure that output which a kernel never writes cannot look right."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import Array, is_array, is_float, is_torch
from qsabench.timing.calls import finish
from qsabench.timing.inputs import CANNOT_WRITE, snapshot, try_assign

# All bits set is NaN in every float format, and -1 or the largest value in an integer.
_POISON = 0xFF
_COPIES = 3
_LARGE_BYTES = 2**28


def poison_free_buffers(like: Iterable[Any]) -> None:
    """Fill the buffers that the allocators will hand out next for arrays `like` these.

    A freed buffer often holds the control's correct answer, which a candidate that skips a tile would
    inherit.
    """
    arrays = [leaf for leaf in like if is_array(leaf)]
    if any(isinstance(array, mx.array) for array in arrays):
        mx.synchronize()
        mx.clear_cache()
    held = [_filled(array) for array in arrays for _ in range(1 if array.nbytes > _LARGE_BYTES else _COPIES)]
    mx.eval([array for array in held if isinstance(array, mx.array)])
    mx.synchronize()


@contextmanager
def poisoned(arrays: Sequence[Array]) -> Iterator[None]:
    """Make every element of `arrays` wrong, in place, until the block ends."""
    saved = [snapshot(array) for array in arrays]
    try:
        for array, values in zip(arrays, saved, strict=True):
            # Some dtypes have no arithmetic.
            with suppress(*CANNOT_WRITE), np.errstate(invalid="ignore"):
                try_assign(array, values * math.nan if is_float(array) else ~values)
        finish(arrays)
        yield
    finally:
        for array, values in zip(arrays, saved, strict=True):
            try_assign(array, values)


def share_memory(first: Any, second: Any) -> bool:
    """Whether writing to one array can change the other."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.may_share_memory(first, second))
    if is_torch(first) and is_torch(second):
        return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())
    return is_array(first) and first is second


def _filled(like: Any) -> Any:
    if isinstance(like, mx.array):
        # Two axes, because one cannot reach 2**31 elements.
        return mx.contiguous(mx.full((like.itemsize, like.size), _POISON, mx.uint8))
    if is_torch(like):
        torch = sys.modules["torch"]
        return torch.full((like.nbytes,), _POISON, dtype=torch.uint8, device=like.device)
    return np.full(like.nbytes, _POISON, np.uint8)
