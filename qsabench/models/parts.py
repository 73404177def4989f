"""The outputs of the modules inside a layer, which show faults that a layer's rounding hides."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from qsabench.models.calls import ROOT, Around, ModuleCall, has_values
from qsabench.models.row_errors import Flags, any_by_row, over_rows
from qsabench.models.shelf import Shelved, shelve

# No further layer's parts are kept beyond this. It holds all of a language model's on a few tokens.
_MOST_BYTES = 2**29

# A part's output in each of its calls, by its path.
KeptParts = dict[str, list[Shelved]]
# The rows of a part's output that a tipped choice may change, by its path and its call.
PartTies = dict[tuple[str, int], Flags]


def keeping_parts(layers: frozenset[str], kept: KeptParts, folder: Path) -> Around:
    """A model that has no layers is one itself, and all of its modules are parts."""
    inside = tuple(f"{layer}." for layer in layers) or ""
    room, has_room = _MOST_BYTES, True

    def around(call: ModuleCall) -> Any:
        nonlocal room, has_room
        if call.path in layers or not layers:
            has_room = room > 0
        returned = call.proceed()
        is_part = call.path != ROOT and call.path.startswith(inside)
        if has_room and is_part and _is_float(returned) and has_values([returned]):
            kept.setdefault(call.path, []).append(shelve(returned, folder))
            room -= returned.nbytes
        return returned

    return around


class PartCall(NamedTuple):
    """A module in a layer, and which of its calls there: RoPE has one for q and one for k."""

    layer: str
    path: str
    call: int


# It gets a part's kept output and its own, and gives the one to go on with.
Change = Callable[[PartCall, mx.array, mx.array], mx.array]


class Parts:
    """Compares a run's parts with those that were `kept`. It goes on with what `change` makes of each.

    Rows that follow a near tie are left out. The control's run fills `ties`, from those `so_far` in a layer.
    """

    def __init__(
        self,
        layers: frozenset[str],
        kept: KeptParts,
        ties: PartTies,
        change: Change | None = None,
        so_far: Sequence[Flags] = (),
    ) -> None:
        self._layers, self._kept, self._change = layers, kept, change
        self._ties, self._so_far = ties, so_far
        self._layer, self._counts, self._counts_before = ROOT, Counter[str](), Counter[str]()
        self._squares = defaultdict[PartCall, list[mx.array]](list)

    def following(self, call: ModuleCall, inner: Around = ModuleCall.proceed) -> Any:
        if call.path in self._layers:
            self._layer, self._counts_before = call.path, self._counts.copy()
        returned, kept = inner(call), self._kept.get(call.path)
        if not kept:
            return returned
        number = self._counts[call.path]
        self._counts[call.path] += 1
        if number >= len(kept) or not _is_float(returned) or tuple(returned.shape) != kept[number].shape:
            return returned
        expected = kept[number].load()
        if any(each.any() for each in self._so_far):
            self._ties[call.path, number] = any_by_row(self._so_far, expected.shape)
        counted = mx.isfinite(expected)
        if (tied := self._ties.get((call.path, number))) is not None:
            counted &= ~over_rows(tied, expected)
        ours, theirs = (mx.where(counted, each, 0) for each in (expected, returned))
        squares = mx.square(mx.stack([theirs.astype(mx.float32) - ours, ours.astype(mx.float32)]))
        if not has_values([sums := squares.reshape(2, -1).sum(axis=1)]):
            return returned
        part = PartCall(self._layer, call.path, number - self._counts_before[call.path])
        self._squares[part].append(sums)
        return self._change(part, expected, returned).astype(returned.dtype) if self._change else returned

    def errors(self) -> dict[PartCall, float]:
        """Each part's rms error over its calls, as a share of its output, in the order of the calls."""
        mx.eval(totals := [mx.stack(sums).sum(axis=0) for sums in self._squares.values()])
        pairs = zip(self._squares, map(np.array, totals), strict=True)
        return {part: math.sqrt(error / size) for part, (error, size) in pairs if size > 0}


def _is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and value.size > 0 and mx.issubdtype(value.dtype, mx.floating)
