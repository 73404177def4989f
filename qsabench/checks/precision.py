"""What each float dtype's rounding may do to an output."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from qsabench.arrays import dtype_name, is_array, is_float


class Precision(NamedTuple):
    """`step` is the gap above 1. `rms` and `worst` are the default limits on error, as shares of a size.

    No size counts as less than `least`, near which values lose digits or are flushed to zero. The
    worst of many errors is several times the usual one, so its size has `tail` times the neighbours'. On an
    edge input, the limits are `slack` times as wide.
    """

    step: float
    rms: float
    worst: float
    least: float
    tail: float = 3
    slack: float = 4


# Narrow floats get two and four rounding steps. The wide ones get more, because they also accumulate in
# their own precision.
FLOAT64 = Precision(2**-52, 1e-12, 1e-12, 2**-960, slack=1e4)
_FLOAT32 = Precision(2**-23, 1e-5, 1e-5, 2**-100, slack=100)
# Nothing is computed in 8 bits, so the error of such an output is mostly its own last rounding.
_FLOAT8 = Precision(2**-3, 2**-4, 2**-2, 2**-6, tail=1, slack=2)
_PRECISIONS = {
    "float32": _FLOAT32,
    "complex64": _FLOAT32,
    "float16": Precision(2**-10, 2**-9, 2**-8, 2**-14),
    "bfloat16": Precision(2**-7, 2**-6, 2**-5, 2**-100),
}


def precision_of(array: Any) -> Precision:
    name = dtype_name(array)
    return _FLOAT8 if name.startswith("float8") else _PRECISIONS.get(name, FLOAT64)


def coarsest(values: Iterable[Any]) -> Precision:
    """The least precision of the float arrays among `values`. 8-bit ones only store values."""
    found = {precision_of(value) for value in values if is_array(value) and is_float(value)}
    return max(found - {_FLOAT8}, default=FLOAT64)
