"""One phase of a model as a case: the stock model against each patch, or against another model."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from qsabench.arrays import dtype_name, is_float
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.walk import Leaves
from qsabench.case.case import Candidate, Case, Deferred
from qsabench.case.witness import Opinion, Witnessed
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.numerics import compare
from qsabench.models.diagnosis import cause_of_mismatch, faults_of_port
from qsabench.models.inspection import Agreement, Inspection
from qsabench.models.libraries import is_torch
from qsabench.models.load import LanguageModel, Loaded, ModuleWithInputs
from qsabench.models.observed import Observed, first_operations
from qsabench.models.other_model import in_the_place_of
from qsabench.models.phases import Decode, Phase
from qsabench.models.positions import Positions
from qsabench.models.request import ModelRequest
from qsabench.models.rounding import unlimited, widened
from qsabench.models.variant import Patch, Variant, patched, stock

_UNCHANGED = (
    "The patch changed nothing that ran: its side makes the same calls on the same weights. Check the names "
    "that it sets: one that was imported elsewhere keeps its old value there, and `__call__` only "
    "works on a class."
)
_NEW_POSITIONS = (
    "The {} does more at a position that it has not seen, as when a compiled function takes the offset as a "
    "Python number and is traced anew. So each sample decodes further on, and the context grows."
)
_RANDOM_TOKENS = "The model has no tokenizer, so it reads seeded random tokens."


class Study:
    def __init__(self, asked: ModelRequest, phase: Phase) -> None:
        self._asked, self._loaded, self._phase = asked, asked.loaded, phase
        self._twins: list[Variant] = []
        self._may_tip = False
        self._positions = None
        if isinstance(asked.loaded, LanguageModel) and isinstance(phase, Decode):
            self._positions = Positions(asked.loaded, phase)

    def case(self) -> Case:
        asked, phase = self._asked, self._phase
        candidates = {name: Deferred(partial(self._patched, patch)) for name, patch in asked.patches.items()}
        candidates |= {name: Deferred(partial(self._other, other)) for name, other in asked.others.items()}
        return Case(
            inputs=phase.inputs,
            control=Deferred(self._control),
            candidates=candidates,
            tolerance=asked.tolerance,
            # Only the layers tell a tipped choice from a fault, so they have been tried on other values.
            domain=lambda *_: not self._may_tip,
            view=phase.view,
            steps=phase.steps,
            items=(phase.tokens, "tok") if phase.tokens else (1, "call"),
            # The logits read all of the cache, and a patch may keep it in any form.
            compare_state=False,
            fresh_process=asked.may_leave_traces,
        )

    @cached_property
    def _stock(self) -> Variant:
        return stock(self._loaded)

    @cached_property
    def _before(self) -> Leaves:
        """The control's outputs before any patch."""
        with users_code("model"):
            return self._phase.first_outputs(self._stock)

    @cached_property
    def _inspection(self) -> Inspection:
        # A model that draws unseeded numbers is another one in each process.
        shared = self._asked.scratch
        folder = shared / f"{self._phase.name}-{fingerprint(self._before)}"
        return Inspection(self._loaded, self._phase, self._stock, folder, shared)

    @cached_property
    def _takes_other_inputs(self) -> bool:
        """A user's module may itself keep something of them, such as a table of positions."""
        return self._phase.gives_logits or not self._is_apart(self._tried(lambda _: None, True)[2].outputs)

    def _control(self, *_: Any) -> Candidate:
        loaded, asked = self._loaded, self._asked
        remarks = self._look_at_positions(self._stock)
        if isinstance(loaded, LanguageModel) and not loaded.tokenizer:
            remarks.append(_RANDOM_TOKENS)
        is_measured = not (asked.tolerance or is_torch(loaded.model) or (asked.others and not asked.patches))
        return replace(
            self._side(self._stock, is_measured),
            implementation=_described(loaded, self._stock),
            tolerance=self._inspection.tolerance() if is_measured else None,
            warning=" ".join(remarks) or None,
        )

    def _patched(self, patch: Patch, *_: Any) -> Candidate:
        # These need the control as it is before the patch, and after a run, in which it may make tables.
        inspection = self._inspection
        with users_code("model"):
            operations = first_operations(self._phase, self._stock)
        variant, remarks, theirs = self._tried(patch, on_other_inputs=True)
        if self._is_apart(theirs.outputs) and not self._takes_other_inputs:
            variant, remarks, theirs = self._tried(patch, on_other_inputs=False)
        ours = self._control_after(operations)
        tolerance = self._asked.tolerance or inspection.tolerance()
        same_bits, numerics = ours.bits == theirs.bits, compare(ours.outputs, theirs.outputs, tolerance)
        if not self._asked.tolerance:
            near = Agreement.SAME if same_bits else Agreement.NEAR
            opinion = inspection.opinion(variant, Agreement.APART if numerics.problem else near)
        elif numerics.problem:
            opinion = Opinion()
        else:
            worst = compare(ours.outputs, theirs.outputs, unlimited(self._phase.gives_logits)).worst_kl
            opinion = inspection.opinion_within(variant, self._asked.tolerance, worst or 0)
        if opinion.problem:
            # The advice on outputs is for a benchmark's author, and names its arguments.
            of_outputs = (numerics.problem or "").removesuffix(f" {numerics.advice}")
            message = " ".join(filter(None, [of_outputs, opinion.problem, self._asked.note_on_weights]))
            raise fail(
                "mismatch", message, numerics=numerics, limits=tolerance.limits() if tolerance else None
            )
        side = self._side(variant, is_inspected=not self._asked.tolerance)
        self._may_tip = not same_bits and not self._asked.tolerance and inspection.makes_choices()
        if opinion.explains:
            tolerance = widened(ours.outputs, theirs.outputs, self._phase.gives_logits)
        is_same = same_bits and (ours.operations, ours.functions) == (theirs.operations, theirs.functions)
        if is_same:
            remarks.append(_UNCHANGED)
        remarks += opinion.remarks
        return replace(side, tolerance=tolerance, warning=" ".join(remarks) or None, same_as_control=is_same)

    def _tried(self, patch: Patch, on_other_inputs: bool) -> tuple[Variant, list[str], Observed]:
        """The patched model, remarks on it, and its run, which may follow one on other inputs."""
        with users_code("patch"):
            variant = patched(self._loaded, patch)
        # A table may be stored under its modules' ids, which the next twin could otherwise get.
        self._twins.append(variant)
        remarks = self._look_at_positions(variant)
        if on_other_inputs:
            # A fault of the patch's shows again on the real ones.
            with suppress(Failed), users_code("patched model"):
                self._phase.run_on_other_inputs(variant)
        with users_code("patched model"):
            return variant, remarks, Observed.of(self._phase, variant, self._stock)

    def _is_apart(self, outputs: Leaves) -> bool:
        return fingerprint(outputs) != fingerprint(self._before) and bool(
            compare(self._before, outputs, self._asked.tolerance or self._inspection.tolerance()).problem
        )

    def _control_after(self, operations: str) -> Observed:
        """Its run after the patch. Raises `Failed` if it had other `operations` or outputs before."""
        with users_code("model, after the patch,"), self._phase.from_the_start():
            ours = Observed.of(self._phase, self._stock, self._stock)
        if ours.operations[0] != operations or (
            ours.bits != fingerprint(self._before)
            and compare(self._before, ours.outputs, self._inspection.tolerance()).problem
        ):
            raise fail(
                "invalid",
                "The patch changes the control too, through something that both models share. Change the "
                "model that `patch` is given, its classes, or their modules' globals.",
            )
        return ours

    def _look_at_positions(self, variant: Variant) -> list[str]:
        """A remark, if `variant` is the first side that pays for each new position."""
        if not self._positions or self._positions.moves_on:
            return []
        # A fault shows again in the trial.
        with suppress(Failed), users_code("model"):
            self._positions.look_at(variant)
        who = "control" if variant is self._stock else "patched model"
        return [_NEW_POSITIONS.format(who)] if self._positions.moves_on else []

    def _other(self, other: Loaded, *_: Any) -> Candidate:
        loaded, tolerance = self._loaded, unlimited(self._phase.gives_logits)
        if not isinstance(loaded, ModuleWithInputs) or not isinstance(other, ModuleWithInputs):
            variant = stock(other)
            return replace(
                self._side(variant), implementation=_described(other, variant), tolerance=tolerance
            )
        with users_code("model or the other one"):
            variant = in_the_place_of(loaded, other)
            # The port is the one whose modules are named.
            port, original = (variant, self._stock) if is_torch(loaded.model) else (self._stock, variant)
            count, remark = faults_of_port(self._phase, port, original)
        implementation = f"{_described(other, variant)}, with {count:,} calls of modules compared"
        side = replace(self._side(variant), implementation=implementation, tolerance=tolerance)
        return replace(side, warning=remark, explain=lambda: remark)

    def _side(self, variant: Variant, is_inspected: bool = False) -> Candidate:
        return Witnessed(
            partial(self._phase.step, variant),
            state=self._phase.new_state(variant),
            timed_state=partial(self._positions.timed_state, variant) if self._positions else None,
            weight_bytes=variant.weight_bytes,
            explain=partial(cause_of_mismatch, self._phase, self._stock, variant),
            witness=_Layers(self._loaded, self._phase, variant) if is_inspected else None,
        )


@dataclass(frozen=True)
class _Layers:
    """A side's layers in a gate, where the base is the control and the head the candidate."""

    loaded: Loaded
    phase: Phase
    variant: Variant

    def save(self, folder: Path) -> None:
        Inspection(self.loaded, self.phase, self.variant, folder, folder).prepare()

    def judge(self, folder: Path) -> Opinion:
        inspection = Inspection(self.loaded, self.phase, self.variant, folder, folder)
        return inspection.opinion(self.variant, Agreement.UNKNOWN)


def _described(loaded: Loaded, variant: Variant) -> str:
    sizes = Counter[str]()
    for each in filter(is_float, variant.weights()):
        sizes[dtype_name(each)] += each.nbytes
    kind = max(sizes, key=sizes.__getitem__, default="no weights")
    if isinstance(loaded, LanguageModel) and (bits := (loaded.config.get("quantization") or {}).get("bits")):
        kind = f"{bits}-bit"
    return f"{loaded.name} (torch, {kind})" if is_torch(loaded.model) else f"{loaded.name} ({kind})"
