"""Catching a side that keeps state where the harness neither times nor compares it.

That is in a closure, a global, or an object among the inputs. `state=` is the place for it.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from qsabench.arrays import Array, bytes_of, finish, library_of, snapshot
from qsabench.arrays.walk import Role, arrays_in
from qsabench.checks.failure import Failed, fail
from qsabench.checks.inputs import CannotVary
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.side import BoundSide, changed_inputs
from qsabench.checks.variations import Variation
from qsabench.clocks.floor import floor_ms
from qsabench.result.trial import Caution
from qsabench.result.warnings import HiddenState

# Leftover work matters from this many waits on, and this share of the call's own time.
_FLOORS, _SHARE = 3, 0.05
_TRIES = 3
# No other check uses this draw of an input, so a candidate cannot have seen it.
_UNSEEN_DRAW = 2
# A memo that gains less than this is not worth more runs of a slow side.
_WORTH_A_SLOW_RUN = 1.02


@dataclass(frozen=True)
class Leftovers:
    """What a run left behind: the arrays that it `stored`, and those with work that is `unfinished`.

    `has_new` is also true if it stored only what it returned. `work` counts the unfinished operations, and
    the shapes that they give.
    """

    stored: list[Array]
    has_new: bool
    unfinished: list[Array]
    work: Counter[object]
    run_ms: float


def state_is_in_sight(pair: Pair) -> list[Caution]:
    inputs, left = pair.judge.inputs, {name: _leftovers(pair, side) for name, side in pair.sides.items()}
    # The arrays that the inputs began with are checked by value, though a call may replace them with copies.
    checked = {id(array) for place, array in inputs.current().items() if place in inputs.given}
    stored = {name: [x for x in each.stored if id(x) not in checked] for name, each in left.items()}
    # A candidate that left the same object alone would look quick, and as right.
    if set(map(id, stored["control"])) & set(map(id, arrays_in(inputs.values, Role.HELD))):
        raise changed_inputs("control")
    # The same unread work on both sides, such as a batch norm's running means, favours neither.
    for name, side in pair.sides.items():
        if left[name].unfinished and left["control"].work != left["candidate"].work:
            _refuse_unfinished(pair, side, left[name])
        _refuse_growth(pair, side, stored[name])
    return [HiddenState()] if stored["control"] and not stored["candidate"] else []


def answers_are_not_stored(pair: Pair, speeds: Speeds) -> list[Caution]:
    """A memo is right on every input. It shows by storing arrays when values are new, and only then.

    One array that it reads without doing so clears it: an honest one may repack its weights when they change.
    """
    one_for_each_array = {each.operands: each for each in reversed(pair.survey.followed)}.values()
    gains = speeds.speedup > (_WORTH_A_SLOW_RUN if pair.candidate.is_slow else 1)
    if gains and one_for_each_array and all(_stores_once(pair, x) for x in one_for_each_array):
        why = "it stores arrays for new values, and is only quick on values that it has seen before"
        raise fail("invalid", f"The candidate returns a cached answer: {why}. Compute in every call.")
    return []


def _stores_once(pair: Pair, variation: Variation) -> bool:
    with suppress(CannotVary, Failed), pair.judge.on(variation.drawn_again(_UNSEEN_DRAW)):
        return _leftovers(pair, pair.candidate).has_new and not _leftovers(pair, pair.candidate).has_new
    return False


def _refuse_unfinished(pair: Pair, side: BoundSide, left: Leftovers) -> None:
    """Unless finishing the work takes no time to speak of."""
    floor = floor_ms(left.unfinished, pair.wall)
    for _ in range(_TRIES):
        left = _leftovers(pair, side, finishes=False)
        start = pair.wall.seconds()
        finish(left.unfinished)
        if (pair.wall.seconds() - start) * 1e3 <= max(_FLOORS * floor, _SHARE * left.run_ms):
            return
    raise fail(
        "invalid",
        f"The {side.who} leaves work unevaluated outside its outputs, so that is never timed. Return those "
        "arrays, or pass what holds them through `state=`.",
    )


def _refuse_growth(pair: Pair, side: BoundSide, stored: list[Array]) -> None:
    """The sides are not called equally often, so their calls would come to do different work."""
    for _ in range(_TRIES):
        before, stored = stored, stored and _leftovers(pair, side).stored
        if not stored or bytes_of(stored) <= bytes_of(before):
            return
    raise fail(
        "invalid",
        f"The {side.who} keeps an array that grows with every call, so later calls do more work. Pass what "
        "holds it through `state=`.",
    )


def _leftovers(pair: Pair, side: BoundSide, finishes: bool = True) -> Leftovers:
    """Run `side` once. Unless it `finishes` what is left, the caller has to."""
    roots = side.fn, pair.judge.inputs.values
    before = arrays_in(roots, Role.HELD)
    pending = [(array, library_of(array).unstarted_work(array)) for array in before]
    earlier = {identity for _, work in pending for identity in work}
    # Holding the arrays and their work keeps the addresses that identify them from being used again.
    before += [snapshot(array) for array, work in pending if work]
    start = pair.wall.seconds()
    outputs = side.run()
    run_ms, known = (pair.wall.seconds() - start) * 1e3, set(map(id, before))
    after = arrays_in(roots, Role.HELD)
    unfinished, operations = [], dict[str, str]()
    for array in after:
        if new := {at: x for at, x in library_of(array).unstarted_work(array).items() if at not in earlier}:
            unfinished.append(array)
            operations |= new
    if finishes:
        finish(unfinished)
    work = Counter[object]([*operations.values(), *(tuple(array.shape) for array in unfinished)])
    returned = set(map(id, outputs.values()))
    stored = [array for array in after if id(array) not in known]
    return Leftovers([x for x in stored if id(x) not in returned], bool(stored), unfinished, work, run_ms)
