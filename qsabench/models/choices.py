"""A model's discrete choices, such as those of experts, which rounding can tip."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.models.calls import has_values

# Each function that chooses, with its parameters after the scores.
_CHOOSERS = {"argpartition": ("kth", "axis"), "argsort": ("axis",), "argmax": ("axis",), "argmin": ("axis",)}
# Scores are near a tie when their gap is within this many times the most that rounding moves one of them.
_NEAR = 3


@dataclass(frozen=True)
class Decision:
    """One call of a function that chooses. `scores` have the options on their last axis."""

    function: str
    scores: mx.array
    kth: int | None
    chosen: mx.array

    def near_ties(self, unrounded: mx.array) -> mx.array:
        """For each row of scores, whether rounding could change what is chosen."""
        ranked = mx.sort(unrounded.astype(mx.float32), axis=-1)
        gaps = ranked[..., 1:] - ranked[..., :-1]
        if self.function != "argsort":
            place = {"argmax": -1, "argmin": 0}.get(self.function, self.kth or 0) % ranked.shape[-1]
            gaps = gaps[..., max(place - 1, 0) : place + 1]
        moved = mx.abs(self.scores.astype(mx.float32) - unrounded)
        moved = mx.where(mx.isfinite(moved), moved, 0).max(axis=-1, keepdims=True)
        return (gaps <= _NEAR * moved).any(axis=-1)


@contextmanager
def choosing(decide: Callable[[Decision], mx.array]) -> Iterator[None]:
    """Hand each choice among floats to `decide`, whose answer takes its place."""

    def call(name: str, function: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        chosen, scores = function(*args, **kwargs), args[0]
        if not isinstance(scores, mx.array) or not mx.issubdtype(scores.dtype, mx.floating):
            return chosen
        given = dict(zip(_CHOOSERS[name], args[1:], strict=False)) | kwargs
        axis = given.get("axis", None if name in ("argmax", "argmin") else -1)
        scores = scores.reshape(-1) if axis is None else mx.moveaxis(scores, axis, -1)
        if scores.shape[-1] < 2 or not has_values([scores]):
            return chosen
        return decide(Decision(name, scores, given.get("kth"), chosen))

    def watched(name: str, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        # Unlike a partial, a function becomes a method when a class holds it.
        bound = partial(call, name, function)
        return lambda *args, **kwargs: bound(*args, **kwargs)

    with ExitStack() as stack:
        for owner in (mx, mx.array):
            for name in _CHOOSERS.keys() & set(dir(owner)):
                stack.enter_context(mock.patch.object(owner, name, watched(name, getattr(owner, name))))
        yield
