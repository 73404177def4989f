"""The guard against outputs that took no work to make."""

import math
from contextlib import suppress

from qsabench.arrays import by_library, is_array, is_float, share_memory, snapshot
from qsabench.arrays.writing import CANNOT_WRITE, overwritten
from qsabench.checks.failure import Failed, fail
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.side import BoundSide
from qsabench.result.trial import Caution
from qsabench.result.warnings import CacheUnchecked, NearEmpty, OnlyViews

# An output under this share of the largest one, such as a length, is no work beside it.
_SLIGHT = 1 / 256
# Past these, a candidate that was not seen to follow its inputs gets a warning, and a closer look.
_NOTABLE_SPEEDUP, _IMPLAUSIBLE_SPEEDUP = 2, 20


def take_work(pair: Pair, speeds: Speeds) -> list[Caution]:
    warnings: list[Caution] = []
    if _returns_views(pair, pair.candidate) and not _returns_views(pair, pair.control):
        warnings.append(OnlyViews())
    elif speeds.near_empty:
        warnings.append(NearEmpty())
    if not pair.survey.has_moved and (speeds.speedup > _NOTABLE_SPEEDUP or pair.survey.refused):
        if "control" not in speeds.near_empty and (
            speeds.near_empty or speeds.speedup > _IMPLAUSIBLE_SPEEDUP
        ):
            _require_writing(pair)
        warnings.append(CacheUnchecked())
    return warnings


def _returns_views(pair: Pair, side: BoundSide) -> bool:
    arrays = list(filter(is_array, side.outputs.values()))
    largest, inputs = max((array.nbytes for array in arrays), default=0), by_library(pair.judge.inputs.arrays)
    groups = by_library(array for array in arrays if array.nbytes > _SLIGHT * largest)
    return bool(groups) and all(
        library.are_views(arrays, inputs.get(library, []), side.peak_bytes())
        for library, arrays in groups.items()
    )


def _require_writing(pair: Pair) -> None:
    """A candidate that returns the same arrays in every call must mend them when they are overwritten."""
    again = pair.candidate.run()
    arrays = {place: leaf for place, leaf in pair.candidate.outputs.items() if is_array(leaf)}
    if not arrays or not all(share_memory(again.get(place), leaf) for place, leaf in arrays.items()):
        return
    with suppress(Failed, *CANNOT_WRITE):
        wrong = [(x, x * math.nan if is_float(x) else ~x, snapshot(x)) for x in arrays.values()]
        with overwritten(wrong):
            outputs = pair.candidate.again()
        if not pair.judge.compare(pair.judge.given, outputs).problem:
            return
    raise fail("invalid", "The candidate computes nothing: it returns the same arrays in every call.")
