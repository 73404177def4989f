"""How far one array is from another, in the precision of float64 and in bounded memory."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.base.arrays import Array, dtype_name, is_float
from qsabench.timing.chunks import cast, library_for, pieces

# A float32 sum stops growing at 2**24 terms, so the device adds short rows and the host adds those.
_ROW = 256


@dataclass
class Difference:
    """Totals over two arrays. Errors and norms leave out the elements that are NaN or infinite."""

    count: int = 0
    equal: int = 0
    equal_bits: int = 0
    stray_non_finite: int = 0
    max_abs: float = 0.0
    largest: float = 0.0
    error_norm: float = 0.0
    control_norm: float = 0.0
    worst_at: int | None = None
    worst_values: tuple[float, float] = (0.0, 0.0)

    @property
    def relative_rmse(self) -> float:
        if self.control_norm == 0:
            return math.inf if self.error_norm else 0.0
        return self.error_norm / self.control_norm


def difference(control: Array, candidate: Array, xp: Any = None) -> Difference:
    """Compare arrays of one shape and dtype. The worst element is a stray NaN or infinity, if any."""
    xp = xp or library_for([control, candidate])
    total = Difference()
    with np.errstate(all="ignore"):
        for start, (a, b) in pieces([control, candidate], xp):
            _add_piece(total, start, a, b, xp)
    if total.worst_at is not None and "complex" in dtype_name(control):
        total.worst_at //= 2
    return total


def _add_piece(total: Difference, start: int, a: Any, b: Any, xp: Any) -> None:
    def mark_worst(scores: Any) -> None:
        at = int(xp.argmax(scores))
        total.worst_at, total.worst_values = start + at, (a[at : at + 1].item(), b[at : at + 1].item())

    wide = xp.float32 if xp is mx else xp.float64
    equal = equal_bits = a == b
    factor = 1.0
    if is_float(a):
        bits = xp.int32 if a.itemsize == 4 else xp.int64
        equal, equal_bits = equal | (xp.isnan(a) & xp.isnan(b)), a.view(bits) == b.view(bits)
        finite = xp.isfinite(a) & xp.isfinite(b)
        stray = ~finite & ~equal
        if (strays := int(stray.sum())) and not total.stray_non_finite:
            mark_worst(cast(stray, wide))
        total.stray_non_finite += strays
        reference, other = (cast(xp.where(finite, side, 0), wide) for side in (a, b))
        error = xp.abs(reference - other)
        if math.isinf(float(error.max())):
            error, factor = xp.abs(reference / 2 - other / 2), 2.0
    else:
        # The gap between two integers always fits in 64 unsigned bits, and no float holds them all.
        reference = a.astype(wide)
        high, low = (pick(a, b).astype(xp.int64).view(xp.uint64) for pick in (xp.maximum, xp.minimum))
        error = (high - low).astype(wide)

    total.count += len(a)
    total.equal += int(equal.sum())
    total.equal_bits += int(equal_bits.sum())
    worst, error_norm = _peak_and_norm(error, xp)
    largest, control_norm = _peak_and_norm(xp.abs(reference), xp)
    if factor * worst > total.max_abs and not total.stray_non_finite:
        mark_worst(error)
    total.max_abs = max(total.max_abs, factor * worst)
    total.largest = max(total.largest, largest)
    total.error_norm = math.hypot(total.error_norm, factor * error_norm)
    total.control_norm = math.hypot(total.control_norm, control_norm)


def _peak_and_norm(magnitudes: Any, xp: Any) -> tuple[float, float]:
    """Scaling by the peak keeps the squares from overflowing or vanishing."""
    peak = float(magnitudes.max())
    if peak == 0:
        return 0.0, 0.0
    squares = xp.square(magnitudes / peak)
    if xp is mx:
        rows = mx.pad(squares, (0, -squares.size % _ROW)).reshape(-1, _ROW).sum(axis=1)
        squares = np.asarray(rows, np.float64)
    return peak, peak * math.sqrt(float(squares.sum()))
