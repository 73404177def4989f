"""Finding how one model lays out an array that another model lays out otherwise, as with channels first."""

import math
from itertools import accumulate, permutations
from operator import mul
from typing import NamedTuple

import mlx.core as mx


class AxisMove(NamedTuple):
    """One axis is moved from `source` to `target`, and the result takes `shape`."""

    source: int
    target: int
    shape: tuple[int, ...]

    def of(self, array: mx.array) -> mx.array:
        moved = array if self.source == self.target else mx.moveaxis(array, self.source, self.target)
        return moved.reshape(self.shape)


def layouts(given: tuple[int, ...], wanted: tuple[int, ...]) -> list[AxisMove]:
    """The ways from one shape to the other, the likeliest first: as it is, and then by moving channels."""
    last = len(given) - 1
    channels = [(1, last), (last, 1)] if last > 1 else []
    found = []
    for source, target in dict.fromkeys([(0, 0), *channels, *permutations(range(len(given)), 2)]):
        sizes = list(given)
        if source != target:
            sizes.insert(target, sizes.pop(source))
        # Axes may be joined or split, as when an image becomes a row of tokens.
        ours, theirs = ({1, *accumulate(each, mul)} for each in (sizes, wanted))
        if math.prod(given) == math.prod(wanted) and (ours <= theirs or theirs <= ours):
            found.append(AxisMove(source, target, wanted))
    return found


def nearest_layout(array: mx.array, other: mx.array) -> tuple[AxisMove, float] | None:
    """The layout that brings `array` nearest to `other`, with the error that is left."""
    found = [(each, relative_error(each.of(array), other)) for each in layouts(array.shape, other.shape)]
    return min(found, key=lambda pair: pair[1], default=None)


def relative_error(expected: mx.array, found: mx.array) -> float:
    """The rms error as a share of the rms of `expected`, whose infinities are left out."""
    finite = mx.isfinite(expected)
    ours, theirs = (mx.where(finite, each, 0).astype(mx.float32) for each in (expected, found))
    error, size = float(mx.square(theirs - ours).sum()), float(mx.square(ours).sum())
    if error == 0:
        return 0.0
    return math.sqrt(error / size) if size and math.isfinite(error) else math.inf
