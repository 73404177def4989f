"""Catching a side that keeps state where the harness neither times nor compares it.

That is in a closure, a global, or an object among the inputs. `state=` is the place for it.
"""

from qsabench.arrays import Array, finish, library_of, snapshot
from qsabench.arrays.reach import arrays_behind
from qsabench.arrays.tree import leaves
from qsabench.checks.failure import fail
from qsabench.checks.pair import Pair
from qsabench.checks.side import BoundSide, changed_inputs
from qsabench.clocks.floor import floor_ms
from qsabench.result.trial import Caution
from qsabench.result.warnings import HiddenState

# Leftover work matters from this many waits on, and this share of the call's own time.
_FLOORS, _SHARE = 3, 0.05
_TRIES = 3


def state_is_in_sight(pair: Pair) -> list[Caution]:
    stored = _check_finishes(pair, pair.control)
    # These are checked by value. `nn.value_and_grad` gives a module new arrays with the same values.
    checked = {id(leaf) for _, leaf in leaves(pair.inputs.values)}
    stored = [array for array in stored if id(array) not in checked]
    # A candidate that left the same object alone would look quick, and as right.
    if {id(array) for array in stored} & {id(array) for array in arrays_behind(pair.inputs.values)}:
        raise changed_inputs("control")
    by_candidate = _check_finishes(pair, pair.candidate)
    for side, arrays in ((pair.control, stored), (pair.candidate, by_candidate)):
        _refuse_growth(pair, side, arrays)
    return [HiddenState()] if stored and not by_candidate else []


def _check_finishes(pair: Pair, side: BoundSide) -> list[Array]:
    """Refuse a side that leaves work unevaluated in every call. Returns the arrays that a call stores."""
    stored, unfinished, _ = _left_by_a_run(pair, side)
    if not unfinished:
        return stored
    finish(unfinished)
    floor = floor_ms(unfinished, pair.wall)
    for _ in range(_TRIES):
        stored, unfinished, run_ms = _left_by_a_run(pair, side)
        start = pair.wall.seconds()
        finish(unfinished)
        if (pair.wall.seconds() - start) * 1e3 <= max(_FLOORS * floor, _SHARE * run_ms):
            return stored
    raise fail(
        "invalid",
        f"The {side.who} leaves work unevaluated outside its outputs, so that is never timed. Return those "
        "arrays, or pass what holds them through `state=`.",
    )


def _refuse_growth(pair: Pair, side: BoundSide, stored: list[Array]) -> None:
    """The sides are not called equally often, so their calls would come to do different work."""
    for _ in range(_TRIES):
        before, stored = stored, stored and _left_by_a_run(pair, side)[0]
        if not stored or sum(each.nbytes for each in stored) <= sum(each.nbytes for each in before):
            return
    raise fail(
        "invalid",
        f"The {side.who} keeps an array that grows with every call, so later calls do more work. Pass what "
        "holds it through `state=`.",
    )


def _left_by_a_run(pair: Pair, side: BoundSide) -> tuple[list[Array], list[Array], float]:
    """The new arrays that the side can reach afterwards, those to which it added work, and the run's time."""
    roots = side.fn, pair.inputs.values
    before = arrays_behind(roots)
    pending = {id(array): library_of(array).unstarted_work(array) for array in before}
    # Holding the arrays and their work keeps the addresses that identify them from being used again.
    before += [snapshot(array) for array in before if pending[id(array)]]
    start = pair.wall.seconds()
    outputs = side.run()
    run_ms = (pair.wall.seconds() - start) * 1e3
    returned = set(map(id, outputs.values()))
    after = [array for array in arrays_behind(roots) if id(array) not in returned]
    stored = [array for array in after if id(array) not in pending]
    unfinished = [
        each for each in after if library_of(each).unstarted_work(each) not in ("", pending.get(id(each)))
    ]
    return stored, unfinished, run_ms
