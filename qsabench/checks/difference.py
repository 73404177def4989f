"""How far one array is from another, in bounded memory.

The arithmetic is in float64 where the device has it. On MLX's GPUs it is in float32, so norms are good to
about six digits, and of two float errors that agree to seven either may count as the worst.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qsabench.arrays import Array, dtype_name, is_float
from qsabench.arrays.chunks import HOST, blocks, library_for
from qsabench.arrays.library import Arithmetic
from qsabench.case.tolerance import Tolerance


@dataclass
class _Norm:
    """A Euclidean norm as `peak` * sqrt(`squares`), which can neither overflow nor vanish."""

    peak: float = 0.0
    squares: float = 0.0

    def add(self, peak: float, squares: float) -> None:
        if top := max(self.peak, peak):
            self.squares = self.squares * (self.peak / top) ** 2 + squares * (peak / top) ** 2
            self.peak = top


@dataclass
class Difference:
    """Totals over two arrays. Errors and norms leave out the elements that are NaN or infinite."""

    count: int = 0
    equal: int = 0
    equal_bits: int = 0
    stray_non_finite: int = 0
    error: _Norm = field(default_factory=_Norm)
    control: _Norm = field(default_factory=_Norm)
    worst_at: int | None = None
    worst_values: tuple[Any, Any] = (0.0, 0.0)

    @property
    def max_abs(self) -> float:
        return self.error.peak

    @property
    def largest(self) -> float:
        """The control's largest magnitude."""
        return self.control.peak

    @property
    def relative_rmse(self) -> float:
        if not self.max_abs:
            return 0.0
        if not self.largest or math.isinf(self.max_abs):
            return math.inf
        return self.max_abs / self.largest * math.sqrt(self.error.squares / self.control.squares)


@dataclass(frozen=True)
class Extent:
    """The size of one array's finite values."""

    count: int
    finite: int
    largest: float
    mean: float
    is_float: bool

    @property
    def is_blank(self) -> bool:
        """One zero, or integers that are all zero, is often the answer: a difference, a count, a flag."""
        return not self.finite or (self.is_float and self.count > 1 and not self.largest)


def extent(array: Array) -> Extent:
    """Only floats are measured."""
    count, library = math.prod(array.shape), library_for([array])
    if not is_float(array):
        return Extent(count, count, float(bool(count and (array != 0).any())), 0.0, is_float=False)
    xp, finite, largest, total = library.xp, 0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for _, (piece,) in blocks([array], library, any_size=True):
            sizes = xp.abs(piece).reshape(-1)
            finite += len(sizes)
            if not math.isfinite(peak := float(sizes.max())):
                finite -= int((~xp.isfinite(sizes)).sum())
                peak = float((sizes := xp.where(xp.isfinite(sizes), sizes, 0)).max())
            largest, total = max(largest, peak), total + library.total(sizes)
    return Extent(count, finite, largest, min(largest, total / max(1, finite)), is_float=True)


def count_not_close(control: Array, candidate: Array, tolerance: Tolerance) -> int:
    """How many elements are further apart than atol + rtol * |control|."""
    library, count = library_for([control, candidate]), 0
    with np.errstate(all="ignore"):
        for _, sides in blocks([control, candidate], library, any_size=True):
            a, b = (side if is_float(side) else library.cast(side, library.widest_float) for side in sides)
            limit = (tolerance.atol or 0) + (tolerance.rtol or 0) * library.xp.abs(a)
            count += int((library.xp.abs(a - b) > limit).sum())
    return count


def difference(control: Array, candidate: Array, library: Arithmetic | None = None) -> Difference:
    """Compare arrays of one shape. The worst element is a stray NaN or infinity, if any."""
    library = library or library_for([control, candidate])
    total = Difference()
    with np.errstate(all="ignore"):
        for start, (a, b) in blocks([control, candidate], library, any_size=True):
            _add_piece(total, start, a.reshape(-1), b.reshape(-1), library)
    return total


def _add_piece(total: Difference, start: int, a: Any, b: Any, library: Arithmetic) -> None:
    xp, cast = library.xp, library.cast

    def highest(scores: Any) -> tuple[int, tuple[Any, Any]]:
        at = library.first_highest(scores)
        return start + at, (a[at : at + 1].item(), b[at : at + 1].item())

    is_complex = "complex" in dtype_name(a)
    if library is HOST and a.dtype.kind == "f" and _add_equal_piece(total, a, b):
        return
    wide = xp.complex128 if is_complex else library.widest_float
    equal = equal_bits = a == b
    factor = 1.0
    if is_float(a):
        bits = xp.int32 if a.itemsize == 4 else xp.int64
        equal, equal_bits = equal | (xp.isnan(a) & xp.isnan(b)), a.view(bits) == b.view(bits)
        if is_complex:
            equal_bits = equal_bits.reshape(len(a), -1).all(axis=1)
        finite = xp.isfinite(a) & xp.isfinite(b)
        stray = ~finite & ~equal
        if (strays := int(stray.sum())) and not total.stray_non_finite:
            total.worst_at, total.worst_values = highest(cast(stray, xp.float32))
        total.stray_non_finite += strays
        reference, other = (cast(xp.where(finite, side, 0), wide) for side in (a, b))
        error = xp.abs(reference - other)
        if math.isinf(float(error.max())):
            error, factor = xp.abs(reference / 2 - other / 2), 2.0
        gaps = error
    else:
        # The gap between two integers always fits in 64 unsigned bits, and no float holds them all.
        reference = a.astype(wide)
        high, low = (pick(a, b).astype(xp.int64).view(xp.uint64) for pick in (xp.maximum, xp.minimum))
        gaps = high - low
        error = gaps.astype(wide)

    total.count += len(a)
    total.equal += int(equal.sum())
    total.equal_bits += int(equal_bits.sum())
    worst, squares = _peak_and_squares(error, library)
    if worst:
        at, (expected, found) = highest(gaps)
        # A device without float64 has rounded the errors, so the host works out the worst one again.
        worst = float(abs(expected - found)) if error.itemsize < 8 else factor * worst
        if worst > total.max_abs and not total.stray_non_finite:
            total.worst_at, total.worst_values = at, (expected, found)
    total.error.add(worst, squares)
    total.control.add(*_peak_and_squares(xp.abs(reference), library))


def _add_equal_piece(total: Difference, a: Any, b: Any) -> bool:
    """A short cut for the usual piece of a state or a copy: the same bits on both sides, all finite."""
    if a.tobytes() != b.tobytes() or not math.isfinite(peak := max(float(a.max()), -float(a.min()))):
        return False
    total.count, total.equal = total.count + len(a), total.equal + len(a)
    total.equal_bits += len(a)
    scaled = np.divide(a, peak or 1.0, dtype=np.float64)
    total.control.add(peak, float(np.einsum("i,i", scaled, scaled)))
    return True


def _peak_and_squares(magnitudes: Any, library: Arithmetic) -> tuple[float, float]:
    """The largest of `magnitudes`, and the sum of their squares in units of it."""
    peak = float(magnitudes.max())
    return peak, library.total(library.xp.square(magnitudes / peak)) if peak else 0.0
