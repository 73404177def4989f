"""Whether memory and time allow other sizes, going by what the builds so far have taken."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from qsabench.jobs.check.requests import CheckedBuild
from qsabench.jobs.check.sizes import Sizes

# For a build's arrays and weights, and for a side's own memory.
_MOST_BYTES, _MOST_PEAK_BYTES = 2**28, 2**30
# Any case may grow by a half.
_LEAST_GROWTH = 1.5
# The powers of a size that are fitted, one more for each build. Without the last, all growth is a square's.
_PARABOLA = (2, 0, 1)

Taken = Callable[[CheckedBuild], float]


def fits(sizes: Sizes, builds: Sequence[tuple[Sizes, CheckedBuild]], seconds: float) -> bool:
    """`builds` come with all of their sizes, and the first is the given one."""
    own, given = builds[0]
    factors = {name: size / max(1, own[name]) for name, size in sizes.items() if size > own[name]}
    growth, peaks = math.prod(factors.values()), given.cost.peak_bytes
    # For each size, the builds in which no other has changed.
    along = {
        name: {at[name]: each for at, each in builds if each.work.nbytes and at == own | {name: at[name]}}
        for name in factors
    }
    # Where no smaller value works, only doubling can show how much of the cost is fixed.
    others = (each for known in along.values() for each in known.values() if each is not given)
    is_first_step = growth <= 2 and not any(each.finding == "agrees" for each in others)
    is_small = given.work.nbytes <= _MOST_BYTES and max(peaks) <= _MOST_PEAK_BYTES
    if growth <= _LEAST_GROWTH or (is_first_step and is_small):
        return True

    def expected(taken: Taken, powers: Sequence[int] = _PARABOLA, steepest: int = 2) -> float:
        """What each size adds alone, times the worst that the others can do to that."""
        total = taken(given)
        for name, factor in factors.items():
            known = {at: taken(each) for at, each in along[name].items()}
            added = max(0, _continued(known, sizes[name], powers, steepest) - taken(given))
            total += added * (growth / factor) ** steepest
        return total

    def is_within(most: int, taken: Taken, powers: Sequence[int] = _PARABOLA) -> bool:
        return expected(taken, powers) <= max(most, _LEAST_GROWTH * taken(given))

    # Where a library tells no peak, the arrays stand for it, and may hide a square, as scores are of tokens.
    powers = _PARABOLA if all(peaks) else _PARABOLA[:-1]
    return (
        is_within(_MOST_BYTES, lambda each: each.work.nbytes + each.work.weight_bytes, powers)
        and is_within(_MOST_PEAK_BYTES, lambda each: each.cost.peak_bytes[0])
        and is_within(_MOST_PEAK_BYTES, lambda each: each.cost.peak_bytes[1])
        and expected(lambda each: each.cost.seconds) <= seconds
        # A build may have compiled, which says little of the next.
        and expected(lambda each: each.work.seconds, steepest=1) <= seconds
    )


def _continued(taken: dict[int, float], size: int, powers: Sequence[int], steepest: int) -> float:
    """What is taken at `size`, by a curve through the known values, no steeper than that power."""
    if not (known := sorted((max(1, at), value) for at, value in taken.items() if value)):
        return 0
    at, values = np.array(known, float).T
    if size <= at[-1]:
        return float(np.interp(size, at, values))
    factor, fitted = size / at[-1], np.array(powers[: len(set(at))])
    shares = np.linalg.lstsq((at / at[-1])[:, None] ** fitted, values, rcond=None)[0]
    return float(np.clip(shares @ factor**fitted, values[-1], values[-1] * factor**steepest))
