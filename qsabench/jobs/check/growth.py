"""Whether memory and time allow other sizes, going by what the builds so far have taken."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import polynomial

from qsabench.jobs.check.requests import CheckedBuild
from qsabench.jobs.check.sizes import Sizes

# For a build's arrays and weights, and for a side's own memory.
_MOST_BYTES, _MOST_PEAK_BYTES = 2**28, 2**30
# Any case may grow by a half, or one of its sizes by one.
_LEAST_GROWTH = 1.5
# The powers of a size that are fitted, one more for each build. With few builds, this assumes the worst.
_POWERS = (2, 0, 1)


def fits(sizes: Sizes, builds: Sequence[tuple[Sizes, CheckedBuild]], seconds: float) -> bool:
    """`builds` come with all of their sizes, and the first is the given one."""
    own, given = builds[0]
    factors = {name: size / max(1, own[name]) for name, size in sizes.items() if size > own[name]}
    growth = math.prod(factors.values())
    if growth <= _LEAST_GROWTH or sum(sizes[name] - own[name] for name in factors) == 1:
        return True

    def expected(taken: Callable[[CheckedBuild], float], power: int = 2) -> float:
        """What each size adds alone, times the worst that the others can do to that."""
        total = taken(given)
        for name, factor in factors.items():
            along = {at[name]: taken(each) for at, each in builds if at == own | {name: at[name]}}
            added = max(0, _continued(along, sizes[name], power) - taken(given))
            total += added * (growth / factor) ** power
        return total

    return (
        expected(_array_bytes) <= max(_MOST_BYTES, _LEAST_GROWTH * _array_bytes(given))
        and expected(_peak_bytes) <= max(_MOST_PEAK_BYTES, _LEAST_GROWTH * _peak_bytes(given))
        and expected(lambda each: each.cost.seconds) <= seconds
        # A build may have compiled, which says little of the next.
        and expected(lambda each: each.work.seconds, power=1) <= seconds
    )


def _continued(taken: dict[int, float], size: int, power: int) -> float:
    """What is taken at `size`, by a parabola through the known values. It rises by at most that `power`."""
    if not (known := sorted((max(1, at), value) for at, value in taken.items() if value)):
        return 0
    at, values = np.array(known, float).T
    if size <= at[-1]:
        return float(np.interp(size, at, values))
    parabola = polynomial.polyfit(at / at[-1], values, _POWERS[: len(set(at))])
    factor = size / at[-1]
    return float(np.clip(polynomial.polyval(factor, parabola), values[-1], values[-1] * factor**power))


def _array_bytes(build: CheckedBuild) -> int:
    return build.work.nbytes


def _peak_bytes(build: CheckedBuild) -> int:
    return build.cost.peak_bytes
