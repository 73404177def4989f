"""One phase of a model as a case: the stock model against each patch, or against another checkpoint."""

import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

from qsabench.arrays import dtype_name, is_float
from qsabench.arrays.fingerprint import digest_of, fingerprint
from qsabench.arrays.tree import Leaves
from qsabench.case.case import Candidate, Case, Deferred
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.numerics import compare
from qsabench.models.calls import ROOT, ModuleCall, arrays_in
from qsabench.models.divergence import Diagnosis
from qsabench.models.graph import operations
from qsabench.models.load import LanguageModel, Loaded
from qsabench.models.phases import Phase
from qsabench.models.rounding import disturbed_outputs, tolerance_for, unlimited
from qsabench.models.variant import Patch, Variant, patched, stock

_UNCHANGED = (
    "The patch changed nothing that ran: its side makes the same calls on the same weights. Check the names "
    "that it sets: one that was imported elsewhere keeps its old value there, and `__call__` only "
    "works on a class."
)
_RANDOM_TOKENS = "The model has no tokenizer, so it reads seeded random tokens."


@dataclass(frozen=True)
class _Observed:
    """One run: its outputs, a digest of its MLX operations, and the Python functions that it called."""

    outputs: Leaves
    operations: str
    functions: Counter[CodeType]


class Study:
    def __init__(self, loaded: Loaded, phase: Phase) -> None:
        self._loaded, self._phase, self._are_logits = loaded, phase, isinstance(loaded, LanguageModel)

    def case(self, patches: Mapping[str, Patch], others: Mapping[str, Loaded]) -> Case:
        phase = self._phase
        candidates = {name: Deferred(partial(self._patched, patch)) for name, patch in patches.items()}
        candidates |= {name: Deferred(partial(self._other, other)) for name, other in others.items()}
        return Case(
            inputs=phase.inputs,
            control=Deferred(self._control),
            candidates=candidates,
            view=self._view,
            steps=phase.steps,
            items=(phase.tokens, "tok") if phase.tokens else (1, "call"),
            # The logits read all of the cache, and a patch may keep it in any form.
            compare_state=False,
            fresh_process=bool(patches),
        )

    @cached_property
    def _stock(self) -> Variant:
        return stock(self._loaded)

    @cached_property
    def _baseline(self) -> tuple[_Observed, Tolerance | None]:
        with users_code("model"):
            disturbed = disturbed_outputs(self._phase, self._stock)
            clean = self._observed(self._stock)
        return clean, tolerance_for(clean.outputs, disturbed, self._are_logits)

    @cached_property
    def _takes_other_inputs(self) -> bool:
        """A user's module may refuse them, or itself keep something of them, such as a table of positions."""
        if self._are_logits:
            return True
        before, tolerance = self._baseline
        with suppress(Failed), users_code("model"):
            # It is kept, since a table may be stored under its modules' ids, which the next twin could get.
            self._tried = twin = patched(self._loaded, lambda _: None)
            self._phase.run_on_other_inputs(twin)
            return not compare(before.outputs, self._phase.outputs(twin), tolerance).problem
        return False

    def _view(self, returned: Any) -> Any:
        """Logits in another precision are as good."""
        seen = self._phase.view(returned)
        return seen.astype(self._baseline[0].outputs["output"].dtype) if self._are_logits else seen

    def _control(self, *_: Any) -> Candidate:
        loaded = self._loaded
        is_random = isinstance(loaded, LanguageModel) and not loaded.tokenizer
        return replace(
            self._side(self._stock),
            implementation=_described(loaded, self._stock),
            tolerance=self._baseline[1],
            warning=_RANDOM_TOKENS if is_random else None,
        )

    def _patched(self, patch: Patch, *_: Any) -> Candidate:
        before, tolerance = self._baseline
        takes_other_inputs = self._takes_other_inputs
        with users_code("patch"):
            variant = patched(self._loaded, patch)
        if takes_other_inputs:
            # A fault of the patch's shows again on the real ones.
            with suppress(Failed), users_code("patched model"):
                self._phase.run_on_other_inputs(variant)
        with users_code("patched model"):
            theirs = self._observed(variant)
        with users_code("model, after the patch,"), self._phase.from_the_start():
            ours = self._observed(self._stock)
        if ours.operations != before.operations or compare(before.outputs, ours.outputs, tolerance).problem:
            raise fail(
                "invalid",
                "The patch changes the control too, through something that both models share. Change the "
                "model that `patch` is given, its classes, or their modules' globals.",
            )
        is_same, warning = False, None
        if fingerprint(ours.outputs) == fingerprint(theirs.outputs):
            is_same = (ours.operations, ours.functions) == (theirs.operations, theirs.functions)
            warning = _UNCHANGED if is_same else None
        elif not compare(ours.outputs, theirs.outputs, tolerance).problem:
            with suppress(Failed), users_code("patched model"):
                warning = Diagnosis(self._phase.shortened(), self._stock, variant).hidden()
        return replace(self._side(variant), warning=warning, same_as_control=is_same)

    def _other(self, other: Loaded, *_: Any) -> Candidate:
        variant = stock(other)
        return replace(
            self._side(variant),
            implementation=_described(other, variant),
            tolerance=unlimited(self._are_logits),
        )

    def _side(self, variant: Variant) -> Candidate:
        return Candidate(
            partial(self._phase.step, variant),
            state=self._phase.new_state(variant),
            weight_bytes=variant.weight_bytes,
            explain=lambda: Diagnosis(self._phase, self._stock, variant).first(),
        )

    def _observed(self, variant: Variant) -> _Observed:
        # A module may have left new values in itself, as a BatchNorm in training does.
        mx.eval(arrays_in(variant.model))
        weights = arrays_in(self._stock.model)
        graphs, functions = list[str](), Counter[CodeType]()

        def count(frame: FrameType, event: str, _: object) -> None:
            functions[frame.f_code] += event == "call"

        def around(call: ModuleCall) -> Any:
            if call.path != ROOT:
                return call.proceed()
            profiler = sys.getprofile()
            sys.setprofile(count)
            try:
                returned = call.proceed()
            finally:
                sys.setprofile(profiler)
            arrays = arrays_in([returned, call.kwargs])
            graphs.append(digest_of([*operations([*weights, *arrays]), *(array.shape for array in arrays)]))
            return returned

        outputs = self._phase.outputs(variant.watched(around), self._phase.arguments(variant))
        return _Observed(outputs, digest_of(graphs), functions)


def _described(loaded: Loaded, variant: Variant) -> str:
    sizes = Counter[str]()
    for each in filter(is_float, variant.weights()):
        sizes[dtype_name(each)] += each.nbytes
    kind = max(sizes, key=sizes.__getitem__, default="no weights")
    if isinstance(loaded, LanguageModel) and (bits := (loaded.config.get("quantization") or {}).get("bits")):
        kind = f"{bits}-bit"
    return f"{loaded.name} ({kind})"
