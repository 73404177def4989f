"""Guards against outputs whose agreement shows less than it seems to."""

from qsabench.arrays import share_memory
from qsabench.checks.failure import Failed
from qsabench.checks.numerics import Numerics
from qsabench.checks.pair import Pair, Speeds, require_match
from qsabench.checks.poison import poisoned
from qsabench.checks.side import BoundSide
from qsabench.result.trial import Caution

_NO_FINITE_OUTPUT = Caution(
    code="no_finite_output",
    message="Every output of both sides is NaN or infinite, so their agreement shows nothing. Look for "
    "overflow, or inputs outside the function's range.",
)
_NEAR_EMPTY = Caution(
    code="near_empty",
    message="A time is close to that of an empty call, so it may measure overhead or a free view rather "
    "than work. Use larger inputs, and return arrays that have to be computed.",
)


def show_something(pair: Pair) -> list[Caution]:
    return [] if pair.numerics.any_finite else [_NO_FINITE_OUTPUT]


def take_work(pair: Pair, speeds: Speeds) -> list[Caution]:
    return [_NEAR_EMPTY] if speeds.near_empty else []


def shared_buffers_are_written(pair: Pair) -> list[Caution]:
    """Where both sides return one buffer, what the candidate leaves unwritten is the control's answer."""
    shared = [
        leaf
        for path, leaf in pair.control.outputs.items()
        if share_memory(leaf, pair.candidate.outputs.get(path))
        and not any(share_memory(leaf, array) for array in pair.inputs.arrays)
    ]

    def rewritten_by(side: BoundSide) -> Numerics:
        with poisoned(shared):
            return pair.compare(side.again())

    try:
        # What the control does not write either is a constant that both return.
        if not shared or rewritten_by(pair.control).problem:
            return []
    except Failed:
        return []
    lead = "Part of the buffer that both sides return is written only by the control: "
    require_match(rewritten_by(pair.candidate), lead)
    return []
