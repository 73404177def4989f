"""Whether a candidate is about as near to the truth as the control is."""

from qsabench.arrays import Array, is_float
from qsabench.arrays.chunks import blocks, library_for
from qsabench.checks.local import local_error
from qsabench.checks.precision import Precision

# Two results of equal quality can differ by these factors in their rms error, and in their worst.
_RMS_FACTOR, _WORST_FACTOR = 2, 3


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
