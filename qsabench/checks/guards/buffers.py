"""Catching a candidate that leaves part of a reused output buffer as another function wrote it.

What no function writes is a constant, such as padding or a cache's earlier tokens, and is no fault.
"""

from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

from qsabench.arrays import Array, share_memory, snapshot
from qsabench.arrays.tree import Leaves
from qsabench.checks.difference import difference
from qsabench.checks.failure import Failed
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.pair import Pair, require_match
from qsabench.checks.poison import poisoned
from qsabench.checks.side import BoundSide
from qsabench.result.trial import Caution

# Remembering a buffer keeps it alive, and each candidate may have its own.
_BUFFERS_KEPT = 16


class WrittenBuffer(NamedTuple):
    """An output that lies in the same memory in every call, and how many elements a call leaves alone."""

    path: str
    array: Array
    unwritten: int

    def is_less_than(self, other: "WrittenBuffer") -> bool:
        """Whether `other` is the same buffer, written more fully."""
        same = self.path == other.path and share_memory(self.array, other.array)
        return same and self.unwritten > other.unwritten


# The buffers of a case's candidates so far, for as long as its inputs live.
_SEEN: WeakKeyDictionary[GuardedInputs, deque[WrittenBuffer]] = WeakKeyDictionary()


def rewritten_outputs(pair: Pair) -> list[Array]:
    """The candidate's outputs that it was seen to write in full, to the same memory in every call."""
    whole = [each.array for each in _SEEN.get(pair.inputs, ()) if not each.unwritten]
    return [leaf for leaf in pair.candidate.outputs.values() if any(leaf is array for array in whole)]


def shared_buffers_are_written(pair: Pair) -> list[Caution]:
    outputs, again = pair.candidate.outputs, pair.candidate.run()
    with_control = [path for path in outputs if share_memory(outputs[path], pair.control.outputs.get(path))]
    reused = {
        path: leaf
        for path, leaf in outputs.items()
        if (path in with_control or share_memory(leaf, again.get(path)))
        and not any(share_memory(leaf, array) for array in pair.inputs.arrays)
    }
    if not reused:
        return []
    by_control: list[WrittenBuffer] = []
    try:
        if with_control:
            by_control = _rewritten(pair.control, reused)[0]
        written, found = _rewritten(pair.candidate, reused)
    except Failed:
        # A function may read what it returns, and refuse the poison.
        return []
    seen = _SEEN.setdefault(pair.inputs, deque(maxlen=_BUFFERS_KEPT))
    for who, others in (("the control", by_control), ("another candidate", seen)):
        if any(ours.is_less_than(theirs) for ours in written for theirs in others):
            lead = f"Part of the buffer that it returns is written only by {who}: "
            require_match(pair.compare(found), lead)
    seen.extend(written)
    return []


def _rewritten(side: BoundSide, buffers: Leaves) -> tuple[list[WrittenBuffer], Leaves]:
    """How much of the poisoned `buffers` a call leaves alone, and what is compared of that call."""
    with poisoned(list(buffers.values())):
        poison = {path: snapshot(buffer) for path, buffer in buffers.items()}
        found = side.again()
        written = [
            WrittenBuffer(path, buffer, difference(poison[path], buffer).equal)
            for path, buffer in buffers.items()
        ]
    return written, found
