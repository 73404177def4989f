"""Finding the first module whose output a patch has changed by more than rounding does."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import mlx.core as mx

from qsabench.arrays import is_array, is_float, to_mlx
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.arrays.tree import leaves
from qsabench.models.calls import ROOT, Around, ModuleCall
from qsabench.models.phases import Phase
from qsabench.models.rounding import disturbing, of_pieces
from qsabench.models.variant import Variant

_SKETCH_SIZE = 1024
# A call has diverged when its error is this many times what rounding gives it.
_MARGIN = 2
# It is the source of its error when that is this many times the one in its inputs.
_GROWTH = 4
# Where the model's outputs pass, a warning takes an error of this size, and a wider margin.
_NOTABLE, _WIDE_MARGIN = 0.03, 4
_MOST_NAMED = 3
_SAME_WHEN_RERUN = (
    "Run from the start without compiling, the sides agree. So a compiled function may have frozen a value "
    "such as an offset, or the patch keeps state that belongs in the model's cache."
)


class _Sketch(NamedTuple):
    """Sums of an array's elements under random signs. They keep the size of a difference."""

    shape: tuple[int, ...]
    sums: mx.array
    is_float: bool


@dataclass(eq=False)
class _Call:
    """`key` is the path, and how often it was called before."""

    key: tuple[str, int]
    kind: str
    inputs: list[_Sketch]
    outputs: list[_Sketch] = field(default_factory=list)
    children: list["_Call"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.key[0].rpartition(".")[2]


class _Run(NamedTuple):
    """Its calls in the order that they ended, and a digest of its outputs."""

    calls: dict[tuple[str, int], _Call]
    bits: str

    def error(self, call: _Call, part: str) -> float:
        """In the inputs or outputs of the same call of this run. 0 if it made no such call."""
        return _error(getattr(call, part), getattr(self.calls.get(call.key, call), part))

    def has_same_integers(self, call: _Call) -> bool:
        """Among the inputs of the same call of this run."""
        sides = call, self.calls.get(call.key, call)
        return not _error(*([each for each in side.inputs if not each.is_float] for side in sides))


class Diagnosis:
    """Both sides run again without compiling, and their modules' calls are held against each other."""

    def __init__(self, phase: Phase, control: Variant, candidate: Variant) -> None:
        self._phase, self._control = phase, control
        self._ours, self._theirs = _recorded(phase, control), _recorded(phase, candidate)

    def first(self) -> str | None:
        """In words, for a mismatch."""
        if self._ours.bits == self._theirs.bits:
            return _SAME_WHEN_RERUN
        # A tolerance of the user's may be tighter than rounding.
        if not (found := self._from_outside(_MARGIN) or self._from_outside(0)):
            return None
        # An error can build up over many layers, and come to light in a module that only passes it on.
        sources = [call for call in self._ours.calls.values() if self._is_source(call, _MARGIN)]
        if found in sources:
            sources = [call for call in sources if call.kind == found.kind and call.name == found.name]
        call, theirs = next(iter(sources), found), self._theirs.calls
        text = f"The first module whose output diverges is {self._described(call)}."
        if gone := list(dict.fromkeys(child.key[0] for child in call.children if child.key not in theirs)):
            text += f" In it, the candidate no longer calls {', '.join(gone[:_MOST_NAMED])}."
        return text

    def hidden(self) -> str | None:
        """In words, for outputs that passed: a large change that the rest of the model hides."""
        # Rounding can tip a choice, such as one of experts, and from there on the sides do other work.
        calls = takewhile(self._theirs.has_same_integers, self._ours.calls.values())
        notable = (call for call in calls if self._theirs.error(call, "outputs") > _NOTABLE)
        if not (call := next((call for call in notable if self._is_source(call, _WIDE_MARGIN)), None)):
            return None
        return (
            f"The model's outputs pass, but the patch changes the output of {self._described(call)}, which "
            "rounding does not explain. That is a fault, unless another module makes up for it or those "
            "values are never used."
        )

    @cached_property
    def _rounded(self) -> _Run:
        return _recorded(self._phase, self._control, disturbing(1))

    def _from_outside(self, margin: float) -> _Call | None:
        """Follows an error inwards from the model's outputs, to the module that got good inputs."""
        found, calls = None, [call for call in self._ours.calls.values() if call.key[0] == ROOT]
        diverged = partial(self._has_diverged, margin=margin)
        while first := next((call for call in calls if diverged(call, "outputs")), None):
            if found and diverged(first, "inputs") and not diverged(found, "inputs"):
                break
            found, calls = first, first.children
        return found

    def _is_source(self, call: _Call, margin: float) -> bool:
        given, returned = (self._theirs.error(call, part) for part in ("inputs", "outputs"))
        return returned > _GROWTH * given and self._has_diverged(call, "outputs", margin)

    def _has_diverged(self, call: _Call, part: str, margin: float) -> bool:
        return self._theirs.error(call, part) > margin * self._rounded.error(call, part)

    def _described(self, call: _Call) -> str:
        error = self._theirs.error(call, "outputs")
        amount = f", by {100 * error:.2g}% of its size" if error < 0.99 else ""
        return f"{call.key[0]} ({call.kind}){amount}"


def _recorded(phase: Phase, variant: Variant, inner: Around = ModuleCall.proceed) -> _Run:
    calls: dict[tuple[str, int], _Call] = {}
    running: list[_Call] = []
    counts = Counter[str]()

    def around(call: ModuleCall) -> Any:
        key = call.path, counts[call.path]
        counts[call.path] += 1
        record = _Call(key, type(call.module).__name__, _sketches((call.args, call.kwargs)))
        if running:
            running[-1].children.append(record)
        running.append(record)
        record.outputs = _sketches(returned := inner(call))
        calls[key] = running.pop()
        return returned

    with uncompiled(), phase.from_the_start():
        return _Run(calls, fingerprint(phase.outputs(variant.watched(around))))


def _sketches(value: Any) -> list[_Sketch]:
    arrays = [to_mlx(leaf) for _, leaf in leaves(value) if is_array(leaf)]
    sums = [mx.stack(of_pieces(_signed_sums, array)).sum(axis=0) for array in arrays]
    mx.eval(sums)
    return [_Sketch(array.shape, each, is_float(array)) for array, each in zip(arrays, sums, strict=True)]


def _signed_sums(piece: mx.array, seed: int) -> mx.array:
    flat = piece.astype(mx.float32)
    flat = mx.where(mx.isfinite(flat), flat, mx.where(mx.isnan(flat), 1e18, 0))
    rows = mx.pad(flat, (0, -flat.size % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE) if flat.size else flat[None]
    up = mx.random.bernoulli(shape=rows.shape, key=mx.random.key(seed))
    return mx.where(up, rows, -rows).sum(axis=0)


def _error(ours: list[_Sketch], theirs: list[_Sketch]) -> float:
    """The largest relative one. Arrays of other shapes cannot be held against each other."""
    sizes = [
        (float(mx.abs(a.sums - b.sums).sum()), float(mx.abs(a.sums).sum()))
        for a, b in zip(ours, theirs, strict=False)
        if a.shape == b.shape
    ]
    return max((error / size if size else math.inf for error, size in sizes if error), default=0.0)
