"""Projecting outputs onto a few seeded directions, by which `compare` tells rounding from a fault.

The values are laid out in rows, and each direction is a random sign for each column times one for each row.
A GPU then sends the host only the sums of its rows.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import Array, dtype_name, is_array, is_float, to_numpy
from qsabench.arrays.chunks import library_for, pieces
from qsabench.arrays.fingerprint import digest_of, fingerprint
from qsabench.arrays.library import Arithmetic
from qsabench.arrays.walk import Leaves, Place, Role
from qsabench.case.tolerance import Tolerance
from qsabench.checks.numbers import own_precision
from qsabench.result.trial import Projection, Sums

# Stored results depend on these three, and on the signs. The width is prime, so no axis lines up with it.
_DIRECTIONS, _WIDTH = 8, 1021
# Values from this size on may be a mask, such as -1e4 or -1e9.
_MASK = 2.0**13
# The rest are judged alone if there are this many, and they are this many times smaller.
_FEWEST_UNMASKED, _GAP = 8, 16
# Beyond this many outputs, neighbours share a projection, which keeps a result small.
_MOST_NAMES = 32
# Limits on logits and on the share of equal elements bound no norm, so only a gross error counts.
_GROSS = 0.25
# The sums are rounded too, by less than this share of the norm.
_OWN_ERROR = 1e-6
# Keeps the sums of any float64 values finite.
_LARGEST = 1e150


def projections(
    outputs: Leaves, tolerance: Tolerance | None, inputs: Sequence[Array] = ()
) -> list[Projection]:
    """The projections of arrays and constants. `inputs` give Python floats their precision."""
    groups: dict[tuple[int | None, str], list[Place]] = defaultdict(list)
    each_name = math.ceil(sum(place.role is not Role.STATE for place in outputs) / _MOST_NAMES)
    for at, (place, leaf) in enumerate(outputs.items()):
        # A state is taken whole, since parts of it may be zero but for rounding, as some gradients are.
        number = None if place.role is Role.STATE else at // each_name
        groups[number, dtype_name(leaf) if is_array(leaf) else ""].append(place)
    has_floats = any(is_array(leaf) and is_float(leaf) for leaf in outputs.values())
    found = []
    for (number, dtype), places in groups.items():
        paths, leaves = list(map(str, places)), [outputs[place] for place in places]
        name = paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"
        kind = digest_of([dtype, paths, [tuple(leaf.shape) for leaf in leaves if dtype]])
        values = _of_values(places, leaves, tolerance or Tolerance(), inputs, has_floats)
        found.append(
            Projection(name=name, is_state=number is None, kind=kind, bits=fingerprint(leaves), **values)
        )
    return found


def _of_values(
    places: list[Place], leaves: list[Any], tolerance: Tolerance, inputs: Sequence[Array], has_floats: bool
) -> dict[str, Any]:
    """The fields of a projection that depend on the values of `leaves`, which share a dtype."""
    if not is_array(leaves[0]) or not (
        is_float(leaves[0]) or _allows_other_integers(leaves[0], tolerance, has_floats)
    ):
        return {"exact": True}
    whole, unmasked, non_finite = _projected(leaves)
    rounding = max(own_precision(*each, inputs).rms for each in zip(places, leaves, strict=True))
    size, count = sum(math.prod(leaf.shape) for leaf in leaves), sum(part.count for part in unmasked)
    fields: dict[str, Any] = {"exact": tolerance.bits, "whole": _stored(whole, size, tolerance, rounding)}
    if _norm(unmasked) != _norm(whole):
        fields["unmasked"] = _stored(unmasked, size, tolerance, rounding)
        fields["is_masked"] = count >= _FEWEST_UNMASKED and _GAP * _norm(unmasked) < _MASK * math.sqrt(count)
    if non_finite:
        fields["non_finite"] = digest_of([_totals(non_finite), sum(part.count for part in non_finite)])
    return fields


def _allows_other_integers(leaf: Array, tolerance: Tolerance, has_floats: bool) -> bool:
    """Beside floats, a relative limit is meant for those, and integers are likely to be ids."""
    limits = (tolerance.max_abs, tolerance.equal_fraction, None if has_floats else tolerance.relative_rmse)
    return any(limits) and dtype_name(leaf).startswith(("int", "uint", "bool"))


@dataclass(frozen=True)
class _Rows:
    """One piece's sums by row and direction, from row `first` on. `count` values are not zero."""

    first: int
    sums: NDArray[np.float64]
    norm: float
    count: int


def _projected(arrays: Sequence[Array]) -> tuple[list[_Rows], list[_Rows], list[_Rows]]:
    """The rows of the finite values, of those that are no mask, and of a code for NaN and each infinity."""
    whole, unmasked, non_finite, start = [], [], [], 0
    for array in arrays:
        library = library_for([array])
        xp = library.xp
        for _, (piece,) in pieces([array], library):
            values = piece if is_float(piece) else library.cast(piece, library.widest_float)
            if not (finite := xp.isfinite(values)).all():
                codes = xp.where(xp.isnan(values), 2, xp.where(finite, 0, xp.sign(values)))
                non_finite.append(_rows(codes, start, library))
                values = xp.where(finite, values, 0)
            if values.itemsize > 4:
                values = xp.clip(values, -_LARGEST, _LARGEST)
            whole.append(rows := _rows(values, start, library))
            if rows.norm > _MASK / 2:
                # Values fade out, so that rounding across the limit changes no sum by more than itself.
                faded = 2 * xp.clip(values, -_MASK / 2, _MASK / 2) - xp.clip(values, -_MASK, _MASK)
                rows = _rows(faded, start, library)
            unmasked.append(rows)
            start += len(values)
    return whole, unmasked, non_finite


def _rows(values: Array, start: int, library: Arithmetic) -> _Rows:
    """The rows of flat `values`, which begin at element `start` of the whole."""
    xp, (first, lead) = library.xp, divmod(start, _WIDTH)
    count = int((values != 0).sum())
    # A power of two changes no digit, and keeps the squares from overflowing or vanishing.
    scale = 2.0 ** min(
        max(math.frexp(float(xp.abs(values).max()))[1], -120), 500 if values.itemsize > 4 else 120
    )
    before, after = (library.like(values, np.zeros(size)) for size in (lead, -(lead + len(values)) % _WIDTH))
    rows = xp.concatenate([before, values * (1 / scale), after]).reshape(-1, _WIDTH)
    # A GPU's matmul may round its operands to TF32.
    sums = xp.stack([(rows * signs).sum(-1) for signs in library.like(values, _column_signs())], 1)
    norm = math.sqrt(library.total((rows * rows).reshape(-1)))
    return _Rows(first, scale * to_numpy(sums).astype(np.float64), scale * norm, count)


def _totals(parts: Sequence[_Rows]) -> list[float]:
    signs = _signs(parts[-1].first + len(parts[-1].sums) if parts else 0, seed=1)
    totals = np.zeros(_DIRECTIONS)
    for part in parts:
        totals += (part.sums * signs[part.first : part.first + len(part.sums)]).sum(axis=0)
    return list(totals.tolist())


def _norm(parts: Sequence[_Rows]) -> float:
    return math.hypot(*(part.norm for part in parts))


def _stored(parts: Sequence[_Rows], size: int, tolerance: Tolerance, rounding: float) -> Sums:
    """The sums of `size` values, whose dtype's own limit on the relative RMSE is `rounding`."""
    norm, limits = _norm(parts), tolerance.limits()
    share = rounding * limits.get("scale", 1)
    if tolerance.judges_logits or {tolerance.relative_rmse, tolerance.max_abs, tolerance.equal_fraction} != {
        None
    }:
        share = max(_GROSS, math.sqrt(2 - 2 * limits.get("equal_fraction", 1)))
    bounds = []
    if tolerance.relative_rmse is not None:
        bounds.append(min(tolerance.relative_rmse, _LARGEST) * norm)
    if tolerance.max_abs is not None:
        bounds.append(min(tolerance.max_abs, _LARGEST) * math.sqrt(size))
    allowed = max(min(bounds, default=share * norm), min(rounding, _OWN_ERROR) * norm)
    return Sums(sums=_totals(parts), norm=norm, allowed=min(allowed, _LARGEST**2))


@cache
def _column_signs() -> NDArray[np.float64]:
    return np.ascontiguousarray(_signs(_WIDTH, seed=0).T)


def _signs(count: int, seed: int) -> NDArray[np.float64]:
    """[count, directions]. NumPy keeps the stream of `RandomState` the same in every version."""
    return np.where(np.random.RandomState(seed).random_sample((count, _DIRECTIONS)) < 0.5, -1.0, 1.0)
