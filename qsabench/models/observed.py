"""One run of a side, with enough about it to tell whether another run did the same work."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

from qsabench.arrays.fingerprint import digest_of, fingerprint
from qsabench.arrays.walk import Leaves
from qsabench.models.calls import ROOT, ModuleCall, arrays_in
from qsabench.models.graph import operations
from qsabench.models.phases import Phase
from qsabench.models.variant import Variant

# Watching a call takes the host longer than making it, and later decode steps repeat these.
_MOST_CALLS = 4


@dataclass(frozen=True)
class Observed:
    """A run's outputs, a digest of their bits, and its first calls' MLX operations and Python functions."""

    outputs: Leaves
    bits: str
    operations: list[str]
    functions: Counter[CodeType]

    @classmethod
    def of(cls, phase: Phase, variant: Variant, control: Variant) -> "Observed":
        """The weights of the `control` have the same names in every run."""
        arguments = phase.arguments(variant)
        # A module may have left new values in itself, as a BatchNorm in training does.
        mx.eval(weights := arrays_in(control.model), arrays_in(variant.model))
        graphs, functions = list[str](), Counter[CodeType]()

        def around(call: ModuleCall) -> Any:
            if call.path != ROOT or len(graphs) == _MOST_CALLS:
                return call.proceed()
            with counting_calls() as calls:
                returned = call.proceed()
            functions.update(calls)
            graphs.append(_digest(call, returned, weights))
            return returned

        outputs = phase.outputs(variant.watched(around), arguments)
        return cls(outputs, fingerprint(outputs), graphs, functions)


@contextmanager
def counting_calls() -> Iterator[Counter[CodeType]]:
    """How often each Python function is called in the block."""
    calls, profiler = Counter[CodeType](), sys.getprofile()

    def count(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            calls[frame.f_code] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(profiler)


class _Traced(BaseException):
    """Carries a digest out of the model's first call, whose work is then never done."""


def first_operations(phase: Phase, control: Variant) -> str:
    """A digest of the operations of the control's first call in `phase`. It takes no run."""
    arguments = phase.arguments(control)
    mx.eval(weights := arrays_in(control.model))

    def around(call: ModuleCall) -> Any:
        returned = call.proceed()
        if call.path == ROOT:
            raise _Traced(_digest(call, returned, weights))
        return returned

    try:
        phase.outputs(control.watched(around), arguments)
    except _Traced as traced:
        return str(traced.args[0])
    return ""


def _digest(call: ModuleCall, returned: Any, weights: list[mx.array]) -> str:
    arrays = arrays_in([returned, call.kwargs])
    return digest_of([*operations([*weights, *arrays]), *(each.shape for each in arrays)])
