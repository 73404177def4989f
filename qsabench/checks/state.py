"""What a run does to its state, which the final state alone does not show."""

from collections.abc import Callable
from typing import Any

from qsabench.arrays import is_float, library_of, share_memory, snapshot
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.reach import state_leaves
from qsabench.arrays.tree import Leaves
from qsabench.checks.difference import difference
from qsabench.checks.failure import fail
from qsabench.checks.inputs import try_assign

# An error of this share of an array's change misses that change. In fewer elements, rounding alone can do so.
_MISSED, _FEWEST_CHANGED = 0.9, 32


class StateChange:
    """It is given a state's arrays before a run, and again at the `end`."""

    def __init__(self, start: Leaves) -> None:
        self._digests = _digests(start)
        self._before = {path: snapshot(array) for path, array in start.items()}
        self._changes_anything = False

    def end(self, final: Leaves) -> None:
        """From here on, only the first values of the arrays that changed are kept."""
        after = _digests(final)
        self._changes_anything = after != self._digests
        self._before = {
            path: array for path, array in self._before.items() if after.get(path) != self._digests[path]
        }

    def refuse_reuse(self, final: Leaves, next_state: Leaves) -> None:
        """If the next run starts from what this one wrote, a side that writes nothing looks right."""
        reused = [
            path
            for path, before in self._before.items()
            if share_memory(array := next_state.get(path), final.get(path))
            and final[path].shape == before.shape
            and fingerprint(array) != self._digests[path]
        ]
        for path in reused:
            try_assign(final[path], self._before[path])
        if reused:
            raise fail(
                "invalid",
                f"The state function returns one array every time ({reused[0]}), so each run starts from "
                "what the last one wrote. Make it anew, or return a copy.",
            )

    def with_own_buffers(self, make_state: Callable[[], Any]) -> Any:
        """A new state. A loop's cache is its own, but a copied one may only be copied at its first write."""
        state = make_state()
        for path, array in state_leaves(state):
            if path in self._before:
                library_of(array).unshare(array)
        return state

    def is_left_undone_in(self, other: Leaves) -> bool:
        """Whether the run changed its state, and the `other` final state is still as that began."""
        same_paths = other.keys() == self._digests.keys()
        return self._changes_anything and same_paths and _digests(other) == self._digests

    def missed(self, expected: Leaves, found: Leaves) -> str | None:
        """A small update to large weights is within their rounding, whatever its sign."""
        for path, before in self._before.items():
            if not (is_float(before) and path in expected and expected[path].shape == before.shape):
                continue
            if error := difference(expected[path], found[path]).relative_rmse:
                change = difference(expected[path], before)
                if (
                    change.count - change.equal >= _FEWEST_CHANGED
                    and error >= _MISSED * change.relative_rmse > 0
                ):
                    return f"{path} is off by {error / change.relative_rmse:.2g} times what the steps change."
        return None


def _digests(leaves: Leaves) -> dict[str, str]:
    return {path: fingerprint(array) for path, array in leaves.items()}
