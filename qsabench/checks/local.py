"""Measuring each element's error against the size of the numbers around it.

An element's rounding error follows the terms that were added up to make it. Its own value may have
cancelled to nearly zero, and the output's largest value may be a mask or an outlier, so neither will do.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qsabench.arrays import Array
from qsabench.arrays.chunks import blocks, library_for, stacks
from qsabench.arrays.library import Arithmetic
from qsabench.arrays.walk import Leaves
from qsabench.checks.precision import Precision

# Neighbours that are this close are a run of one value, such as a mask, also one that was added to scores.
_RUN = 2**-5
# A median along a shorter axis says little.
_SHORTEST_AXIS = 8
# Normally distributed values have an rms of this many median magnitudes.
_MEDIANS_IN_RMS = 1.5
# After the rows, an axis lowers a size only by what goes beyond this factor, which chance does not reach.
_CHANCE = 4
# So that the rms is no second, tighter limit on a single element.
_LEAST_COUNT = 16
# A value of this many usual sizes is a mask.
_MASK = 1000


class Probes(NamedTuple):
    """The control's outputs when the floats that it computes from are moved by the share `step`."""

    outputs: Sequence[Leaves] = ()
    step: float = 1.0


@dataclass
class LocalError:
    """Errors as shares of their elements' sizes. `strays` are NaN or infinite on one side alone."""

    worst: float = 0.0
    worst_at: int | None = None
    worst_values: tuple[Any, Any] = (0.0, 0.0)
    strays: int = 0
    squares: float = 0.0
    count: int = 0
    error_squares: float = 0.0
    unmasked_squares: float = 0.0

    @property
    def unmasked_rmse(self) -> float:
        """The relative RMSE without the masks that are right."""
        return math.sqrt(self.error_squares / self.unmasked_squares) if self.unmasked_squares else 0.0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.count, _LEAST_COUNT))


def local_error(
    expected: Array,
    found: Array,
    precision: Precision,
    *,
    unlike: Array | None = None,
    probes: Sequence[Array] = (),
    step: float = 1.0,
    library: Arithmetic | None = None,
    near: Sequence[int] | None = None,
) -> LocalError:
    """How far `found` is from `expected`. With `unlike`, only where it also differs from that.

    `probes` are what `expected` becomes when the inputs move by the share `step`. With `near`, only the
    pieces that hold those elements are measured.
    """
    arrays = [expected, found, *probes, *([] if unlike is None else [unlike])]
    library = library or library_for(arrays)
    xp, total = library.xp, LocalError()
    wanted = (
        (start, parts)
        for start, parts in blocks(arrays, library)
        if not near or any(start <= at < start + math.prod(parts[0].shape) for at in near)
    )
    with np.errstate(all="ignore"):
        for starts, (a, b, *others) in stacks(wanted, library):
            differs = _differ(a, b, xp) if unlike is None else _differ(a, b, xp) & _differ(others[-1], b, xp)
            if not (is_judged := _by_block(differs) > 0).any():
                continue
            finite = xp.isfinite(a) & xp.isfinite(b)
            total.strays += int((differs & ~finite).sum())
            error = xp.where(differs & finite, xp.abs(a - b), 0)
            values = xp.where(xp.isfinite(a), a, 0)
            own, usual = xp.clip(xp.abs(values), precision.least, None), _usual_size(values, library)
            if probes:
                usual = xp.maximum(usual, _terms(a, others[: len(probes)], step, library))

            shares = (error / (own + precision.tail * usual)).reshape(-1)
            if (worst := float(shares.max())) > total.worst:
                block, within = divmod(at := library.first_highest(shares), len(shares) // len(starts))
                total.worst, total.worst_at = worst, starts[block] + within
                total.worst_values = a.reshape(-1)[at].item(), b.reshape(-1)[at].item()
            total.squares += library.total(xp.square(error / xp.maximum(own, usual)).reshape(-1))
            # Masks and zeros that are right must not thin out the errors of the rest.
            total.count += int((differs | (_varies(values, xp) & is_judged)).sum())
            unmasked = xp.where(differs | ((own < _MASK * usual) & is_judged), xp.abs(values), 0)
            total.error_squares += library.total(xp.square(error).reshape(-1))
            total.unmasked_squares += library.total(xp.square(unmasked).reshape(-1))
    return total


def _terms(expected: Any, probes: Sequence[Any], step: float, library: Arithmetic) -> Any:
    """The size of each element's terms, by how far the probes move it."""
    xp = library.xp
    # The largest of a few moves is about twice the usual one.
    terms = reduce(xp.maximum, [xp.abs(probe - expected) for probe in probes]) / (2 * step)
    terms = xp.where(xp.isfinite(terms), terms, 0)
    # An element that is clipped to zero, as by a ReLU, hides its terms. Those that crossed zero show theirs.
    is_clipped = reduce(operator.or_, [each == 0 for each in (expected, *probes)])
    crossed = xp.clip(_by_block(is_clipped & (terms > 0)), 1, None)
    usual = _by_block(xp.where(is_clipped, terms, 0) / library.cast(crossed, terms.dtype))
    return xp.where(is_clipped, xp.maximum(terms, usual), terms)


def _by_block(stack: Any) -> Any:
    """The sum of each block, with the axes kept."""
    return _along(stack, stack.reshape(len(stack), -1).sum(-1))


def _along(stack: Any, figures: Any) -> Any:
    """One figure for each block, shaped to broadcast against `stack`."""
    return figures.reshape(-1, *[1] * (stack.ndim - 1))


def _differ(a: Any, b: Any, xp: Any) -> Any:
    return (a != b) & ~(xp.isnan(a) & xp.isnan(b))


def _usual_size(values: Any, library: Arithmetic) -> Any:
    """Each row's median magnitude, times a factor along each other axis for large or small channels.

    The first axis is that of the blocks, which are measured apart.
    """
    axes = [axis for axis in reversed(range(1, values.ndim)) if values.shape[axis] >= _SHORTEST_AXIS]
    if not axes:
        return _along(values, _row_sizes(values.reshape(len(values), 1, -1), library))
    xp = library.xp
    size = _row_sizes(values.swapaxes(axes[0], -1), library).swapaxes(axes[0], -1)
    for axis in axes[1:]:
        ratios = xp.where(size > 0, xp.abs(values) / size, 0).swapaxes(axis, -1)
        factor = _MEDIANS_IN_RMS * _median(ratios, _varies(values.swapaxes(axis, -1), xp), library)
        factor = xp.where(factor > 0, factor / xp.clip(factor, 1 / _CHANCE, 1), 1)
        size = size * factor.swapaxes(axis, -1)
    return size


def _row_sizes(values: Any, library: Arithmetic) -> Any:
    """A row that has nothing but runs and zeros gets the median of its block's other rows."""
    xp = library.xp
    medians = _median(xp.abs(values), _varies(values, xp), library)
    flat = medians.reshape(len(values), -1)
    others = _along(values, _median(flat, flat > 0, library))
    return _MEDIANS_IN_RMS * xp.where(medians > 0, medians, others)


def _varies(values: Any, xp: Any) -> Any:
    """Whether each element is neither zero nor hidden in a run along the last axis.

    The end of a run shows only beside a larger element. So each masked element that is left has unmasked
    neighbours that are left too, and however much of a row is masked, the lower median is no mask.
    """
    size, before = xp.abs(values), xp.roll(values, 1, -1)
    apart = xp.abs(values - before) > _RUN * size
    next_apart = xp.roll(apart, -1, -1)
    under_previous, under_next = apart & (size < xp.abs(before)), next_apart & (size < xp.roll(size, -1, -1))
    return ((apart & next_apart) | under_previous | under_next) & (values != 0)


def _median(magnitudes: Any, counted: Any, library: Arithmetic) -> Any:
    """The lower median of the `counted` along the last axis, which is kept. Zero where there are none."""
    xp, width = library.xp, magnitudes.shape[-1]
    ordered = library.sort(xp.where(counted, magnitudes, math.inf).reshape(-1, width))
    counts = counted.reshape(-1, width).sum(-1)[:, None]
    middle = library.take(ordered, xp.clip(counts - 1, 0, None) // 2)
    return xp.where(counts > 0, middle, 0).reshape(*magnitudes.shape[:-1], 1)
