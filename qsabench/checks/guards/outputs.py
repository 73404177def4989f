"""Guards against outputs whose agreement shows less than it seems to."""

from qsabench.arrays import by_library, is_array
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.side import BoundSide
from qsabench.result.trial import Caution
from qsabench.result.warnings import (
    EmptyOutput,
    LooseTolerance,
    NearEmpty,
    NoFiniteOutput,
    OnlyViews,
    StateUnchecked,
    ZeroOutput,
)

# An output under this share of the largest one, such as a length, is no work beside it.
_SLIGHT = 1 / 256


def show_something(pair: Pair) -> list[Caution]:
    found: list[Caution] = [StateUnchecked()] if pair.control.takes_extra_step else []
    for kind in (NoFiniteOutput, EmptyOutput, ZeroOutput, LooseTolerance):
        paths = [path for path, blank in pair.numerics.blank.items() if blank == kind.stored_code()]
        # A state often has parts that are still empty or zero.
        if kind is not NoFiniteOutput:
            paths = [path for path in paths if not path.startswith("state")]
        if paths:
            found.append(kind(paths=paths))
    return found


def take_work(pair: Pair, speeds: Speeds) -> list[Caution]:
    def returns_views(side: BoundSide) -> bool:
        arrays = list(filter(is_array, side.outputs.values()))
        largest = max((array.nbytes for array in arrays), default=0)
        groups = by_library(array for array in arrays if array.nbytes > _SLIGHT * largest)
        return bool(groups) and all(
            library.are_views(arrays, pair.inputs.arrays, side.run) for library, arrays in groups.items()
        )

    if returns_views(pair.candidate) and not returns_views(pair.control):
        return [OnlyViews()]
    return [NearEmpty()] if speeds.near_empty else []
