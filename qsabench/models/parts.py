"""The outputs of a layer's innermost modules, which show faults that a layer's rounding hides."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.models.calls import Around, ModuleCall, has_values, modules_of
from qsabench.models.shelf import Shelved, shelve

# No further layer's parts are kept beyond this. It holds all of a language model's on a few tokens.
_MOST_BYTES = 2**29

# A part's output in each of its calls, by its path.
KeptParts = dict[str, list[Shelved]]


def keeping_parts(model: Any, layers: frozenset[str], kept: KeptParts, folder: Path) -> Around:
    inside = tuple(f"{layer}." for layer in layers)
    paths = {path for path, each in modules_of(model).items() if path.startswith(inside) and _is_leaf(each)}
    room, has_room = _MOST_BYTES, True

    def around(call: ModuleCall) -> Any:
        nonlocal room, has_room
        if call.path in layers:
            has_room = room > 0
        returned = call.proceed()
        if has_room and call.path in paths and _is_float(returned) and has_values([returned]):
            kept.setdefault(call.path, []).append(shelve(returned, folder))
            room -= returned.nbytes
        return returned

    return around


def as_it_is(path: str, expected: mx.array, own: mx.array) -> mx.array:
    return own


class Parts:
    """Compares a run's parts with those that were `kept`. It goes on with what `change` makes of each."""

    def __init__(
        self, kept: KeptParts, change: Callable[[str, mx.array, mx.array], mx.array] = as_it_is
    ) -> None:
        self._kept, self._change, self._counts = kept, change, Counter[str]()
        self._squares = defaultdict[str, list[mx.array]](list)

    def following(self, call: ModuleCall, inner: Around = ModuleCall.proceed) -> Any:
        returned, number = inner(call), self._counts[call.path]
        self._counts[call.path] += 1
        kept = self._kept.get(call.path, [])
        if number >= len(kept) or not _is_float(returned) or tuple(returned.shape) != kept[number].shape:
            return returned
        expected = kept[number].load()
        ours, theirs = (mx.where(mx.isfinite(expected), each, 0) for each in (expected, returned))
        squares = mx.square(mx.stack([theirs.astype(mx.float32) - ours, ours.astype(mx.float32)]))
        if not has_values([sums := squares.reshape(2, -1).sum(axis=1)]):
            return returned
        self._squares[call.path].append(sums)
        return self._change(call.path, expected, returned).astype(returned.dtype)

    def errors(self) -> dict[str, float]:
        """Each part's rms error over its calls, as a share of its output, in the order of the calls."""
        totals = {path: mx.stack(sums).sum(axis=0) for path, sums in self._squares.items()}
        return {path: math.sqrt(float(each[0] / each[1])) for path, each in totals.items() if each[1] > 0}


def _is_leaf(module: Any) -> bool:
    return len(module.modules()) == 1


def _is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and value.size > 0 and mx.issubdtype(value.dtype, mx.floating)
