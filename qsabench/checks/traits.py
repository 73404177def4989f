"""What is special about an input array, so that other values for it can keep that."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import Array, dtype_name, is_float, to_numpy
from qsabench.arrays.chunks import HOST, library_for
from qsabench.arrays.library import Arithmetic
from qsabench.checks.precision import precision_of

# Order, sums and whole numbers are looked for in the first rows, up to this many elements.
_SAMPLE = 2**14
# A value is a mask from this size on, if it is also this many times the usual one.
_MASK, _MASK_OVER_USUAL = 1e4, 1e3
# With this share of zeros, their places may mean something, as in a triangular or a padded array.
_MANY_ZEROS = 0.01


@dataclass(frozen=True)
class Traits:
    """`low`, `high` and `rms` leave out masks: the values that are not finite, or at least `mask_from`.

    `is_mask` is for an array that holds nothing but two states, such as 0 and 1, or 0 and -inf. One that
    `has_places` holds masks, padding or many zeros. In a `normalised` one, rows have a sum or a norm of one.
    One that `is_range` counts up or down in ones. `sorted_axes` has 0 for the first axis and -1 for the last.
    One that `is_doubled` has each column twice, as a RoPE table does, and one that `is_broadcast` is the
    same all along its first axis.
    """

    low: float
    high: float
    rms: float
    mask_from: float
    is_float: bool
    is_constant: bool
    is_whole: bool
    is_mask: bool
    has_places: bool
    has_many_zeros: bool
    is_normalised: bool
    is_symmetric: bool
    is_range: bool
    is_doubled: bool
    is_broadcast: bool
    sorted_axes: tuple[int, ...]


def working_values(array: Array) -> tuple[Any, Arithmetic]:
    """The values of `array` to compute with, in at least 32 bits and without axes of length one."""
    library, shape = library_for([array]), [length for length in array.shape if length != 1] or [1]
    values = to_numpy(array) if library is HOST else array
    if is_float(array) and values.itemsize <= 4:
        values = library.cast(values, library.xp.float32)
    return values.reshape(shape), library


def noise_like(x: Any, library: Arithmetic, random: np.random.Generator) -> Any:
    """Values from 0 to 1 in the shape of `x`. Only one line along each axis comes from the host."""
    example = library.cast(library.xp.abs(x.reshape(-1)[:1]), library.xp.float32)
    total: Any = 0
    for axis, length in enumerate(x.shape):
        total = total + library.like(example, random.random((length, *[1] * (x.ndim - axis - 1)), np.float32))
    return total - library.xp.floor(total)


def traits_of(array: Array) -> Traits:
    x, library = working_values(array)
    xp, width = library.xp, x.shape[-1]
    if "complex" in dtype_name(array):
        x = x.real
    elif dtype_name(array) == "bool":
        x = library.cast(x, xp.int8)
    # Reading the array itself would move it to slower memory on CUDA.
    rows = to_numpy(x.reshape(-1, width)[: max(2, _SAMPLE // width)] * 1).astype(np.float64)
    is_constant, mask_from, masks = bool(x.min() == x.max()), math.inf, 0
    if is_float(array):
        mask_from = _mask_from(rows)
        if masks := int((is_masked := ~(xp.abs(x) < mask_from)).sum()):
            x = xp.where(is_masked, 0, x)
    low, high = float(x.min().item()), float(x.max().item())
    peak, count = max(-low, high) or 1.0, math.prod(x.shape)
    is_whole = not is_float(array) or (_are_whole(rows) and not (xp.floor(x) != x).any())
    has_many_zeros = not is_whole and int((x == 0).sum()) - masks > _MANY_ZEROS * count
    squares = library.total(xp.square(x / peak).reshape(-1)) if is_float(array) else count
    return Traits(
        low=low,
        high=high,
        rms=peak * math.sqrt(squares / max(1, count - masks)),
        mask_from=mask_from,
        is_float=is_float(array),
        is_constant=is_constant,
        is_whole=bool(is_whole),
        is_mask=not is_constant and bool(is_whole) and low == 0 and high <= 1,
        has_places=bool(masks) or has_many_zeros or (bool(is_whole) and low in (-1, -100)),
        has_many_zeros=has_many_zeros,
        is_normalised=(not is_whole or (high == 1 and not is_constant))
        and _is_normalised(x, rows, low, precision_of(array).step),
        is_range=bool(is_whole) and count > 2 and high - low + 1 == count and _is_sorted(rows.reshape(1, -1)),
        is_doubled=not is_constant and _is_doubled(rows),
        is_broadcast=x.ndim > 1 and not is_constant and bool((x == x[:1]).all()),
        is_symmetric=x.ndim > 1 and x.shape[-2] == width and _is_symmetric(rows),
        sorted_axes=tuple(
            axis for axis in (0, -1) if _is_sorted(rows.T if x.ndim > 1 and not axis else rows)
        ),
    )


def _mask_from(rows: NDArray[np.float64]) -> float:
    sizes = np.abs(rows)
    if not (ordinary := sizes[sizes < _MASK]).size:
        return math.inf
    return max(_MASK, _MASK_OVER_USUAL * float(np.median(ordinary)))


def _are_whole(rows: NDArray[np.float64]) -> bool:
    return bool((np.floor(rows) == rows)[np.isfinite(rows)].all())


def _is_sorted(rows: NDArray[np.float64]) -> bool:
    before, after = rows[:, :-1], rows[:, 1:]
    return bool((before <= after).all() or (before >= after).all())


def _is_symmetric(rows: NDArray[np.float64]) -> bool:
    side = min(rows.shape)
    return bool(np.allclose(rows[:side, :side], rows[:side, :side].T))


def _is_doubled(rows: NDArray[np.float64]) -> bool:
    half = rows.shape[1] // 2
    return np.array_equal(rows[:, :half], rows[:, half:]) or np.array_equal(rows[:, ::2], rows[:, 1::2])


def _is_normalised(x: Any, rows: NDArray[np.float64], low: float, step: float) -> bool:
    totals = [np.square(rows).sum(-1), np.exp(rows).sum(-1)]
    if low >= 0:
        sums = [x.sum(), *(x.sum(axis) for axis in range(x.ndim))]
        totals += [to_numpy(each.reshape(-1)[:_SAMPLE]) for each in sums]
    return any(np.allclose(each, 1, rtol=max(4 * step, 1e-4), atol=0) for each in totals)
