"""Whether a candidate is about as near to the truth as the control is, and whether the control is near it."""

from collections.abc import Callable

from qsabench.arrays import Array, is_array, is_float
from qsabench.arrays.chunks import blocks, library_for
from qsabench.arrays.walk import Leaves, Place
from qsabench.checks.difference import difference
from qsabench.checks.local import Probes, local_error
from qsabench.checks.precision import Precision, precision_of

# Two results of equal quality can differ by these factors in their rms error, and in their worst.
_RMS_FACTOR, _WORST_FACTOR = 2, 3
# A control that is off by more than this share does not compute what the reference does.
_FAR = 0.25


def far_from_truth(truth: Leaves, control: Leaves, scale: float, probe: Callable[[], Probes]) -> str | None:
    """Where the control is far from the truth, if it is. `scale` is the size of the inputs."""
    for place, ours in control.items():
        if is_array(ours) and (error := _distance(place, truth[place], ours, scale, probe)) > _FAR:
            return f"{place} is off by {error:.0%}"
    return None


def _distance(place: Place, truth: Array, ours: Array, scale: float, probe: Callable[[], Probes]) -> float:
    found, precision = difference(truth, ours), precision_of(ours)
    if not is_float(ours):
        return (found.count - found.equal) / max(1, found.count)
    # What has cancelled to rounding is far from anything.
    if found.relative_rmse > _FAR and found.largest + found.max_abs > precision.worst * scale:
        return found.relative_rmse
    # A mask may outweigh the rest.
    if (error := local_error(ours, truth, precision).rms) <= _FAR:
        return error
    moved = [each[place] for each in probe().outputs]
    return local_error(ours, truth, precision, probes=moved, step=probe().step).rms


def further_from_truth(truth: Array, control: Array, candidate: Array, precision: Precision) -> str | None:
    """How the candidate is further away, if it is.

    Only elements in which the sides differ count, so that an error which they share excuses no other.
    """
    if not is_float(control):
        arrays, excess = [truth, control, candidate], 0
        for _, (right, a, b) in blocks(arrays, library_for(arrays)):
            excess += int((b != right).sum()) - int((a != right).sum())
        return f"{excess:,} more of its elements are wrong" if excess > 0 else None
    ours = local_error(truth, candidate, precision, unlike=control)
    theirs = local_error(truth, control, precision, unlike=candidate)
    if ours.strays:
        return f"{ours.strays:,} elements are NaN or infinite in only one of it and the reference"
    if ours.rms > max(_RMS_FACTOR * theirs.rms, precision.rms):
        return f"its local rms error is {ours.rms:.3g} against {theirs.rms:.3g}"
    if ours.worst > max(_WORST_FACTOR * theirs.worst, precision.worst):
        return f"its worst local error is {ours.worst:.3g} against {theirs.worst:.3g}"
    return None
