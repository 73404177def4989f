"""Catching a candidate that returns a remembered answer, without accusing an honest one.

An honest candidate may hold weights that it prepared beforehand, and so be wrong on changed inputs.
It is accused only when the control's outputs move and none of its own bits do.
"""

from functools import partial

from qsabench.base.arrays import is_array, is_float
from qsabench.case.tolerance import Tolerance
from qsabench.timing.arms import Arm, Failure
from qsabench.timing.clocks import Clock
from qsabench.timing.fingerprint import fingerprint
from qsabench.timing.inputs import Inputs
from qsabench.timing.numerics import compare
from qsabench.timing.tree import output_leaves

# A memo that is worth catching gains at least this much.
_SUSPICIOUS_SPEEDUP = 1.5
# Every one of this many calls on new values must be slow, so that noise does not convict.
_FRESH_CALLS = 10
_ADVICE = "Compute the outputs from the inputs in every call."


def check_not_cached(
    control: Arm, candidate: Arm, inputs: Inputs, tolerance: Tolerance | None, wall: Clock, speedup: float
) -> bool:
    """Raise a `Failure` for a cached answer. Returns whether the candidate was seen to follow its inputs."""
    try:
        follows, control_moved = _follows_inputs(control, candidate, inputs, tolerance)
        memoised = (
            follows and speedup > _SUSPICIOUS_SPEEDUP and _is_memoised(control, candidate, inputs, wall)
        )
    except Failure:
        # The changed values are outside what a function accepts, so nothing can be learned from them.
        return False
    finally:
        inputs.restore()
    if memoised:
        why = "it is only quick on values that it has seen before"
    elif control_moved and not follows:
        why = "its outputs stayed the same when the inputs changed, and the control's did not"
    else:
        return follows
    raise Failure("invalid", f"The candidate returns a cached answer: {why}. {_ADVICE}")


def check_computes(candidate: Arm) -> None:
    """For a candidate as quick as an empty call, where changing the inputs showed nothing."""
    again = output_leaves(candidate.run())
    if all(again.get(path) is leaf for path, leaf in candidate.raw_leaves.items() if is_array(leaf)):
        raise Failure("invalid", f"The candidate computes nothing: it returns the same arrays. {_ADVICE}")


def _follows_inputs(
    control: Arm, candidate: Arm, inputs: Inputs, tolerance: Tolerance | None
) -> tuple[bool, bool]:
    """Whether any change to the inputs moves the candidate's bits and, until one does, the control."""
    floats = [array for array in inputs.arrays if is_float(array)]
    changes = [partial(inputs.scale, floats), partial(inputs.shift, floats)] if floats else []
    # Integers are changed last and only if need be, since kernels trust their indices.
    if len(floats) < len(inputs.arrays):
        changes.append(partial(inputs.shift, inputs.arrays))
    original, control_moved = fingerprint(candidate.first), False
    for change in changes:
        change()
        if _current(candidate) != original:
            return True, control_moved
        control_moved |= bool(compare(control.first, control.compared(control.run()), tolerance).problem)
    return False, control_moved


def _is_memoised(control: Arm, candidate: Arm, inputs: Inputs, wall: Clock) -> bool:
    """Whether new values cost the candidate its gain, as they do a cache that is keyed on them."""

    def time(arm: Arm) -> float:
        return wall.time(lambda _: arm.run(), 1).ms

    floats = [array for array in inputs.arrays if is_float(array)] or inputs.arrays
    fresh: list[float] = []
    repeated, controls, previous = [], [], _current(candidate)
    for attempt in range(_FRESH_CALLS * len(floats)):
        # One input at a time: an honest candidate may repack its weights whenever they change.
        array = floats[attempt % len(floats)]
        (inputs.scale if is_float(array) else inputs.shift)([array], attempt + 2)
        controls.append(time(control))
        first, second, current = time(candidate), time(candidate), _current(candidate)
        if current != previous:
            fresh.append(first)
            repeated.append(second)
            if min(fresh) < max(2 * min(repeated), 0.7 * min(controls)):
                return False
            if len(fresh) >= max(_FRESH_CALLS, len(floats)):
                return True
        previous = current
    return False


def _current(arm: Arm) -> str:
    return fingerprint(arm.compared(arm.run()))
