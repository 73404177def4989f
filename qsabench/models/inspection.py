"""The checks that go beyond a trial's outputs: each layer by itself, and what else generation does."""

from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from qsabench.arrays.mlx_compile import uncompiled
from qsabench.case.tolerance import Tolerance
from qsabench.case.witness import Opinion
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.numerics import compare
from qsabench.models.diagnosis import cause_of_mismatch
from qsabench.models.generation import Generation, generation_checks
from qsabench.models.layers import Fault, LayerFinding, judge_layers
from qsabench.models.load import LanguageModel, Loaded
from qsabench.models.phases import Phase
from qsabench.models.reference import Recording, Reference
from qsabench.models.rounding import tolerance_for, unlimited
from qsabench.models.shelf import kept
from qsabench.models.variant import Variant
from qsabench.result.warnings import listed

# Under a tolerance of the user's, the few logits of a small check may be this many times further off than the
# worst of the trial's own, since their mean says little.
_FEW_ROWS_MARGIN = 4
# Up to this error in a layer, as from 4-bit weights, a patch may be lossy on purpose.
_MAY_BE_MEANT = 0.15


class Agreement(Enum):
    """A candidate's outputs beside the control's. A gate's head knows nothing, and has no control to run."""

    SAME = auto()
    NEAR = auto()
    APART = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Inspection:
    """Holds a candidate to the control in `phase`.

    What is learned of the control is kept in `folder`, or in `shared` if other phases can use it. So a later
    process need not run the control again, and a gate's head finds there what the base has saved.
    """

    loaded: Loaded
    phase: Phase
    control: Variant
    folder: Path
    shared: Path

    def tolerance(self) -> Tolerance | None:
        """The limits for the outputs as a whole."""

        def measure(_: Path) -> Tolerance | None:
            recording = self._recording(self.phase)
            rounded = recording.rounded_outputs(self.phase, self.control)
            return tolerance_for(recording.outputs(), rounded, self.phase.gives_logits)

        with users_code("model"):
            return kept(self.folder / "tolerance", measure)

    def prepare(self) -> None:
        """Learn all that `opinion` needs of the control."""
        self.tolerance()
        for phase in self._judged(Agreement.UNKNOWN):
            self._reference(phase)

    def opinion(self, candidate: Variant, outputs: Agreement) -> Opinion:
        """Of each layer of `candidate`, given how its `outputs` in the trial compare with the control's."""
        remarks, unjudged, own = self._remarks(), list[str](), LayerFinding()
        for phase in self._judged(outputs):
            if not (reference := self._reference(phase)) or not _suits(phase, candidate):
                continue
            try:
                with users_code("patched model"):
                    finding = judge_layers(reference, phase, candidate)
            except Failed as failed:
                if not phase.setting:
                    raise
                remarks.append(_refused(phase, failed))
                continue
            if finding.fault:
                return Opinion(self._described(phase, reference, finding.fault, candidate, outputs))
            unjudged += finding.unjudged
            own = finding if phase is self.phase else own
        if unjudged:
            remarks.append(
                f"The layers {listed(dict.fromkeys(unjudged))} are not called, or give their values in "
                "another form. So they were judged only through the model's outputs, which can hide a fault."
            )
        needs_cause = outputs in (Agreement.APART, Agreement.UNKNOWN) and not unjudged
        return Opinion(remarks=remarks, explains=needs_cause and self._may_tip(candidate, own))

    def opinion_within(self, candidate: Variant, tolerance: Tolerance, worst_kl: float) -> Opinion:
        """Of the other things that generation does, by the user's `tolerance` and the trial's `worst_kl`."""
        remarks = self._remarks()
        for phase in self._generation()[0]:
            if not (reference := self._reference(phase)) or not _suits(phase, candidate):
                continue
            try:
                with users_code("patched model"):
                    expected, found = reference.recording.outputs(), phase.outputs(candidate)
            except Failed as failed:
                remarks.append(_refused(phase, failed))
                continue
            found = {path: leaf.astype(expected[path].dtype) for path, leaf in found.items()}
            kl = compare(expected, found, unlimited(True)).kl
            is_far = kl is None or kl > _FEW_ROWS_MARGIN * worst_kl
            if is_far and (problem := compare(expected, found, tolerance).problem):
                return Opinion(f"With {phase.setting}, the {problem}")
        return Opinion(remarks=remarks)

    def makes_choices(self) -> bool:
        return bool(self._recording(self.phase).choices)

    def _judged(self, outputs: Agreement) -> list[Phase]:
        """The runs whose layers are judged. The same bits need no more than the trial's own checks."""
        if outputs is Agreement.SAME:
            return [*self._generation()[0]]
        if isinstance(self.loaded, LanguageModel) or not self.makes_choices():
            return [self.phase, *self._generation()[0]]
        return [self.phase, self.phase.on_other_values()]

    def _remarks(self) -> list[str]:
        if not (window := self._generation()[1]):
            return []
        return [
            f"No check got past the model's sliding window of {window:,} tokens, which would take long. To "
            f"check there, give --prefill {2 * window}."
        ]

    def _described(
        self, phase: Phase, reference: Reference, fault: Fault, candidate: Variant, outputs: Agreement
    ) -> str:
        lead = f"With {phase.setting}, and on" if phase.setting else "On"
        sentences: list[str | None] = [f"{lead} the control's own inputs, {fault}."]
        if outputs is not Agreement.UNKNOWN:
            with users_code("search for the cause"):
                stage = reference.recording, fault.place
                sentences.append(cause_of_mismatch(phase, self.control, candidate, stage))
            if not phase.setting and fault.error < _MAY_BE_MEANT:
                sentences.append("If the patch is meant to lose precision, add --lossy.")
        return " ".join(filter(None, sentences))

    def _may_tip(self, candidate: Variant, finding: LayerFinding) -> bool:
        """Whether the model makes choices, and the run that is timed is the one whose layers have passed."""
        if not self.makes_choices():
            return False
        with users_code("patched model"):
            timed = self.phase.outputs(candidate)
            with uncompiled() if finding.was_uncompiled else nullcontext(), self.phase.from_the_start():
                return not compare(timed, self.phase.outputs(candidate), self.tolerance()).problem

    def _generation(self) -> tuple[list[Generation], int]:
        loaded = self.loaded
        if not isinstance(loaded, LanguageModel):
            return [], 0
        return kept(self.folder / "plan", lambda _: generation_checks(loaded, self.control, self.phase.reach))

    def _recording(self, phase: Phase) -> Recording:
        return kept(self._home(phase) / "recording", lambda folder: Recording.of(phase, self.control, folder))

    def _reference(self, phase: Phase) -> Reference | None:
        """None for an untimed run that the control itself cannot do."""

        def make(_: Path) -> Reference | None:
            try:
                with users_code("model"):
                    return Reference.of(self._recording(phase), phase, self.control)
            except Failed:
                if not phase.setting:
                    raise
            return None

        return kept(self._home(phase) / "reference", make)

    def _home(self, phase: Phase) -> Path:
        return (self.shared if isinstance(phase, Generation) else self.folder) / phase.name


def _suits(phase: Phase, candidate: Variant) -> bool:
    """mlx-lm never batches a model whose caches cannot be merged."""
    return phase.name != "batch" or candidate.can_batch()


def _refused(phase: Phase, failed: Failed) -> str:
    return f"It could not be checked on {phase.setting}. {failed}"
