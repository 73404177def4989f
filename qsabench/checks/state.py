"""What a run does to its state, which the final state alone does not show."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qsabench.arrays import Array, is_float, library_of, share_memory, snapshot
from qsabench.arrays.chunks import blocks, library_for, pieces
from qsabench.arrays.fingerprint import quick_summary
from qsabench.arrays.walk import Leaves, Place, Role, state_leaves
from qsabench.arrays.writing import try_assign
from qsabench.checks.failure import fail
from qsabench.checks.precision import precision_of
from qsabench.checks.structure import alike

# An update may be off by this share of itself, beyond what rounding the result explains.
_OFF = 0.1
# Rounding explains half a step in each element, but at most this share of the update.
_MOST_ROUNDING = 0.8
# In fewer elements, rounding alone can be all of an update.
_FEWEST_CHANGED = 32


def state_part(compared: Leaves) -> dict[Place, Array]:
    return {place: compared[place] for place in compared if place.role is Role.STATE}


class StateChange:
    """Which of a state's arrays a run changes. It sees the state before the run, and again at the `end`.

    `twin` is another new state, which shows the arrays that the state function returns every time.
    """

    def __init__(self, start: Leaves, twin: Leaves) -> None:
        self._digests = _digests(start)
        self._shared = {
            at: snapshot(array) for at, array in start.items() if share_memory(array, twin.get(at))
        }
        self.changed: set[Place] = set()
        self.stored: list[Place] = []

    def end(self, final: Leaves, new_state: Callable[[], Leaves]) -> None:
        """Raises `Failed` if the next run would start from what this one wrote."""
        self.changed = self._changed_in(final)
        # A counter is no work, and nor are zeros, which is what a cleared gradient may be.
        arrays = (at for at in final if at in self.changed and (final[at].ndim or is_float(final[at])))
        self.stored = [place for place in arrays if _has_values(final[place])]
        # A step clears its gradients itself, and one that does not fails to repeat.
        written = {at: x for at, x in self._shared.items() if at in self.changed and not at.is_gradient}
        self._shared, following = {}, new_state() if written else {}
        if reused := [at for at in written if quick_summary(following.get(at)) != self._digests[at]]:
            for place in reused:
                try_assign(following[place], written[place])
            raise fail(
                "invalid",
                f"The state function returns one array every time ({reused[0]}), so each run starts from "
                "what the last one wrote. Make it anew, or return a copy.",
            )

    def with_own_buffers(self, make_state: Callable[[], Any]) -> Any:
        """A new state. A loop's cache is its own, but a copied one may only be copied at its first write."""
        state = make_state()
        if self.changed:
            for place, array in state_leaves(state).items():
                if place in self.changed:
                    library_of(array).unshare(array)
        return state

    def left_undone_in(self, final: Leaves, other: Leaves) -> list[Place]:
        """The arrays that the run stored, and the `other` final state has as they began, or not at all.

        There are none if `other` changed a part that cannot be compared, and so may hold the same work.
        """
        shared, changed = set(alike(final, other)), self._changed_in(other)
        if (changed & other.keys()) - shared:
            return []
        return [place for place in self.stored if place not in changed and place not in shared]

    def missed(self, expected: Leaves, found: Leaves, new_state: Callable[[], Leaves]) -> str | None:
        """How an update differs. A small one to large weights is within their rounding, whatever it is."""
        places = [place for place in self.stored if place in expected and is_float(expected[place])]
        start = new_state() if places else {}
        for place in alike({at: expected[at] for at in places}, start):
            if problem := _other_update(start[place], expected[place], found[place]):
                advice = "If that change is itself only rounding, pass `tolerance=Tolerance(scale=1)`."
                return f"{place} {problem}. {advice}"
        return None

    def _changed_in(self, final: Leaves) -> set[Place]:
        now = _digests(final)
        return {
            place for place in now.keys() | self._digests.keys() if now.get(place) != self._digests.get(place)
        }


def _other_update(before: Array, expected: Array, found: Array) -> str | None:
    """Compares the sums of magnitudes: rounding moves each element, but on average leaves those alone."""
    library, sums = library_for([before, expected, found]), np.zeros(5)
    xp = library.xp
    with np.errstate(all="ignore"):
        for _, (start, a, b) in blocks([before, expected, found], library, any_size=True):
            for at, part in enumerate((a - start, b - start, b - a, a)):
                sums[at] += library.total(xp.where(xp.isfinite(part), xp.abs(part), 0).reshape(-1))
            sums[-1] += int((a != start).sum())
    change, other_change, error, size, count = sums
    if count < _FEWEST_CHANGED or not change:
        return None
    if abs(other_change / change - 1) > _OFF + 3 / math.sqrt(count):
        return f"moves by {other_change / change:.2g} times what the steps change in the control's"
    if error > _OFF * change + min(precision_of(expected).step * size / 2, _MOST_ROUNDING * change):
        return f"is off by {error / change:.2g} times what the steps change"
    return None


def _has_values(array: Array) -> bool:
    """Whether any element is finite and not zero."""
    xp = (library := library_for([array])).xp
    return any(((piece != 0) & xp.isfinite(piece)).any() for _, (piece,) in pieces([array], library))


def _digests(leaves: Leaves) -> dict[Place, object]:
    return {place: quick_summary(array) for place, array in leaves.items()}
