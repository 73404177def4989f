"""Finding the first module whose output a patch has changed by more than rounding does."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from qsabench.arrays import is_array, to_mlx
from qsabench.arrays.tree import leaves
from qsabench.capture.trace import uncompiled
from qsabench.models.calls import ROOT, Around, ModuleCall
from qsabench.models.phases import Phase
from qsabench.models.rounding import disturbing
from qsabench.models.variant import Variant

_SKETCH_SIZE = 1024
# A call has diverged when its error is this many times what rounding gives it.
_MARGIN = 2
_MOST_NAMED = 3


class _Sketch(NamedTuple):
    """Sums of an array's elements under random signs. They keep the size of a difference."""

    shape: tuple[int, ...]
    sums: mx.array


@dataclass
class _Call:
    """`key` is the path, and how often it was called before."""

    key: tuple[str, int]
    kind: str
    inputs: list[_Sketch]
    outputs: list[_Sketch] = field(default_factory=list)
    children: list["_Call"] = field(default_factory=list)


def first_divergence(phase: Phase, control: Variant, candidate: Variant) -> str | None:
    """In words. It follows an error inwards from the model's outputs, to the module that got good inputs."""
    ours, theirs = _recorded(phase, control), _recorded(phase, candidate)
    rounded = _recorded(phase, control, disturbing(1))

    def has_diverged(call: _Call, part: str, margin: float) -> bool:
        if call.key not in theirs:
            return False
        found, usual = (
            _error(getattr(call, part), getattr(calls.get(call.key, call), part))
            for calls in (theirs, rounded)
        )
        return found > margin * usual

    # A tolerance of the user's may be tighter than rounding.
    for margin in (_MARGIN, 0):
        found, calls = None, [call for call in ours.values() if call.key[0] == ROOT]
        while first := next((call for call in calls if has_diverged(call, "outputs", margin)), None):
            if found and has_diverged(first, "inputs", margin) and not has_diverged(found, "inputs", margin):
                break
            found, calls = first, first.children
        if found:
            return _described(found, theirs)
    return None


def _described(call: _Call, theirs: dict[tuple[str, int], _Call]) -> str:
    error = _error(call.outputs, theirs[call.key].outputs)
    amount = f", by {100 * error:.2g}% of its size" if error < 1 else ""
    text = f"The first module whose output diverges is {call.key[0]} ({call.kind}){amount}."
    if gone := list(dict.fromkeys(child.key[0] for child in call.children if child.key not in theirs)):
        text += f" In it, the candidate no longer calls {', '.join(gone[:_MOST_NAMED])}."
    return text


def _recorded(
    phase: Phase, variant: Variant, inner: Around = ModuleCall.proceed
) -> dict[tuple[str, int], _Call]:
    calls: dict[tuple[str, int], _Call] = {}
    running: list[_Call] = []
    counts = Counter[str]()

    def around(call: ModuleCall) -> Any:
        key = call.path, counts[call.path]
        counts[call.path] += 1
        calls[key] = record = _Call(key, type(call.module).__name__, _sketches((call.args, call.kwargs)))
        if running:
            running[-1].children.append(record)
        running.append(record)
        record.outputs = _sketches(returned := inner(call))
        running.pop()
        return returned

    with uncompiled(), phase.from_the_start():
        phase.outputs(variant.watched(around))
    return calls


def _sketches(value: Any) -> list[_Sketch]:
    found = []
    for array in (to_mlx(leaf) for _, leaf in leaves(value) if is_array(leaf)):
        flat = array.reshape(-1).astype(mx.float32)
        flat = mx.where(mx.isfinite(flat), flat, mx.where(mx.isnan(flat), 1e18, 0))
        rows = (
            mx.pad(flat, (0, -flat.size % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE)
            if flat.size
            else flat[None]
        )
        up = mx.random.bernoulli(shape=rows.shape, key=mx.random.key(0))
        found.append(_Sketch(array.shape, mx.where(up, rows, -rows).sum(axis=0)))
    mx.eval(found)
    return found


def _error(ours: list[_Sketch], theirs: list[_Sketch]) -> float:
    """The largest relative one. Arrays of other shapes cannot be held against each other."""
    sizes = [
        (float(mx.abs(a.sums - b.sums).sum()), float(mx.abs(a.sums).sum()))
        for a, b in zip(ours, theirs, strict=False)
        if a.shape == b.shape
    ]
    return max((error / size if size else math.inf for error, size in sizes if error), default=0.0)
