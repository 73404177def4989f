"""Catching a candidate that returns a remembered answer, without accusing an honest one.

An honest candidate may hold weights that it prepared beforehand, and so be wrong on changed inputs.
It is accused only when the control's outputs move and none of its own bits do.
"""

from collections import deque
from contextlib import suppress
from functools import partial

from qsabench.arrays import Array, is_array, is_float, share_memory
from qsabench.arrays.fingerprint import fingerprint
from qsabench.checks.failure import Failed, fail
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.numerics import compare
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.poison import poisoned
from qsabench.result.trial import Caution
from qsabench.result.warnings import CacheUnchecked

# A memo that gains nothing is not called faster, and needs no catching.
_SUSPICIOUS_SPEEDUP = 1.0
# Past these, a candidate that was not seen to follow its inputs gets a warning, and a closer look.
_NOTABLE_SPEEDUP, _IMPLAUSIBLE_SPEEDUP = 2, 20
# Every one of this many calls on new values must be slow, so that noise does not convict. Where some calls
# on old values are slow too, the machine is busy, and it takes the larger number.
_FRESH_CALLS, _FRESH_CALLS_IF_BUSY = 10, 80
# Slow is twice a call on old values, and also either most of the control's time or five such calls.
_LEAST_MISS, _CONTROL_SHARE, _CLEAR_MISS = 2.0, 0.7, 5.0
_ADVICE = "Compute the outputs from the inputs in every call."


def answer_is_not_cached(pair: Pair, speeds: Speeds) -> list[Caution]:
    if is_seen_to_compute(pair, speeds.speedup):
        return []
    if "control" not in speeds.near_empty and (speeds.near_empty or speeds.speedup > _IMPLAUSIBLE_SPEEDUP):
        _check_writes_outputs(pair)
    return [CacheUnchecked()] if speeds.speedup > _NOTABLE_SPEEDUP else []


def is_seen_to_compute(pair: Pair, speedup: float) -> bool:
    """Whether the candidate's outputs follow its inputs. Raises `Failed` for a cached answer."""
    try:
        follows, control_moved = _follows_inputs(pair)
        memoised = follows and speedup > _SUSPICIOUS_SPEEDUP and _is_memoised(pair)
    except Failed:
        # The changed values are outside what a function accepts, so nothing can be learned from them.
        return False
    finally:
        pair.inputs.restore()
    if memoised:
        why = "it is only quick on values that it has seen before"
    # An array that could not be changed may be the one that an honest candidate reads.
    elif control_moved and not follows and pair.inputs.are_writable():
        why = "its outputs stayed the same when the inputs changed, and the control's did not"
    else:
        return follows
    raise fail("invalid", f"The candidate returns a cached answer: {why}. {_ADVICE}")


def _check_writes_outputs(pair: Pair) -> None:
    """For a candidate that is suspiciously quick, where changing the inputs showed nothing."""
    again = pair.candidate.run()
    arrays = {path: leaf for path, leaf in pair.candidate.outputs.items() if is_array(leaf)}
    if not arrays or not all(share_memory(again.get(path), leaf) for path, leaf in arrays.items()):
        return
    # An honest candidate may write to one buffer in every call.
    with suppress(Failed), poisoned(list(arrays.values())):
        if not pair.compare(pair.candidate.again()).problem:
            return
    raise fail("invalid", f"The candidate computes nothing: it returns the same arrays. {_ADVICE}")


def _follows_inputs(pair: Pair) -> tuple[bool, bool]:
    """Whether any change to the inputs moves the candidate's bits and, until one does, the control."""
    inputs, candidate = pair.inputs, pair.candidate
    floats, others = _by_kind(inputs)
    changes = [partial(change, floats) for change in (inputs.scale, inputs.shift, inputs.nudge) if floats]
    # Integers are changed last and only if need be, since kernels trust their indices.
    changes += [partial(change, others) for change in (inputs.shift, inputs.nudge) if others]
    original, control_moved = fingerprint(candidate.first), False
    for change in changes:
        change()
        if fingerprint(candidate.again()) != original:
            return True, control_moved
        control_moved |= bool(compare(pair.control.first, pair.control.again(), pair.judge.tolerance).problem)
    return False, control_moved


def _is_memoised(pair: Pair) -> bool:
    """Whether new values cost the candidate its gain, as they do a cache that is keyed on them.

    One input that is cheap to change clears it: an honest candidate may repack its weights when they change.
    """
    convicted = False
    for arrays in _by_kind(pair.inputs):
        slow = _are_new_values_slow(pair, arrays)
        if slow is False:
            return False
        convicted |= bool(slow)
    return convicted


def _are_new_values_slow(pair: Pair, arrays: list[Array]) -> bool | None:
    """Change one of `arrays` at a time. None when too few changes move the candidate's outputs."""
    control, candidate, inputs, wall = pair.control, pair.candidate, pair.inputs, pair.wall

    def time_after_control() -> float:
        # Both of the candidate's calls follow the control's, so they find the hardware's caches alike.
        controls.append(wall.time(lambda _: control.run(), 1).ms)
        return wall.time(lambda _: candidate.run(), 1).ms

    controls: list[float] = []
    fresh: list[float] = []
    repeated: list[float] = []
    waiting, previous = deque(arrays), arrays and fingerprint(candidate.again())
    while waiting:
        array = waiting.popleft()
        (inputs.scale if is_float(array) else inputs.shift)([array], len(fresh) + 2)
        first, second, current = time_after_control(), time_after_control(), fingerprint(candidate.again())
        if current == previous:
            continue
        previous = current
        waiting.append(array)
        fresh.append(first)
        repeated.append(second)
        hit = min(repeated)
        if min(fresh) < max(_LEAST_MISS * hit, min(_CONTROL_SHARE * min(controls), _CLEAR_MISS * hit)):
            return False
        apart = min(fresh) >= _LEAST_MISS * max(repeated)
        if len(fresh) >= max(_FRESH_CALLS if apart else _FRESH_CALLS_IF_BUSY, len(arrays)):
            return True
    return None


def _by_kind(inputs: GuardedInputs) -> tuple[list[Array], list[Array]]:
    """The float arrays, and the others."""
    return list(filter(is_float, inputs.arrays)), [array for array in inputs.arrays if not is_float(array)]
