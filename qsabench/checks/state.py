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
from qsabench.checks.numerics import alike
from qsabench.checks.precision import precision_of

# An error of this share of an array's change misses that change. In fewer elements, rounding alone can do so.
_MISSED, _FEWEST_CHANGED = 0.9, 32
# No gradient that has this share of the largest one is taken for rounding, however narrow its dtype.
_IDLE = 1e-5


class StateChange:
    """It is given a state's arrays before a run, and again at the `end`."""

    def __init__(self, start: Leaves) -> None:
        self._digests = _digests(start)
        self._before = {path: snapshot(array) for path, array in start.items()}

    def end(self, final: Leaves) -> None:
        """From here on, only the first values of the arrays that changed are kept."""
        changed = self._changed(final)
        self._before = {path: array for path, array in self._before.items() if path in changed}

    def refuse_reuse(self, final: Leaves, next_state: Leaves) -> None:
        """If the next run starts from what this one wrote, a side that writes nothing looks right."""
        reused = [
            path
            for path, before in self._before.items()
            # A step clears its gradients itself, and one that does not fails to repeat.
            if not _is_gradient(path)
            and share_memory(array := next_state.get(path), final.get(path))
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

    def left_undone_in(self, final: Leaves, other: Leaves) -> list[str]:
        """The arrays that the run stored, and the `other` final state has as they began, or not at all.

        There are none if `other` changed a part that cannot be compared, and so may hold the same work.
        """
        shared, changed = set(alike(final, other)), self._changed(other)
        if (changed & other.keys()) - shared:
            return []
        missing = self._changed(final) - changed - shared
        # A counter is no work, and nor are zeros, which is what a cleared gradient may be.
        arrays = {path: array for path, array in final.items() if path in missing and array.ndim}
        return [path for path, array in arrays.items() if difference(array, array).largest]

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
                    return (
                        f"{path} is off by {error / change.relative_rmse:.2g} times what the steps change. "
                        "If that change is itself only rounding, pass `tolerance=Tolerance(scale=1)`."
                    )
        return None

    def _changed(self, final: Leaves) -> set[str]:
        return {path for path, _ in _digests(final).items() ^ self._digests.items()}


def idle_gradients(expected: Leaves, found: Leaves) -> set[str]:
    """Those that are zero but for rounding on both sides, as for a bias before a norm.

    Only beside the other gradients can that be seen.
    """
    sizes = {
        path: difference(expected[path], found[path]) for path in alike(expected, found) if _is_gradient(path)
    }
    largest = max((each.largest for each in sizes.values()), default=0.0)
    return {
        path
        for path, each in sizes.items()
        if not each.stray_non_finite
        and each.largest + each.max_abs < largest * min(_IDLE, precision_of(expected[path]).worst)
    }


def _is_gradient(path: str) -> bool:
    return path.startswith("state") and path.endswith(".grad")


def _digests(leaves: Leaves) -> dict[str, str]:
    return {path: fingerprint(array) for path, array in leaves.items()}
