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
from qsabench.models.layers import LayerFinding, judge_layers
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
        for phase in (self.phase, *self._generation()[0]):
            self._reference(phase)

    def opinion(self, candidate: Variant, outputs: Agreement) -> Opinion:
        """Of each layer of `candidate`, given how its `outputs` in the trial compare with the control's."""
        checks, remarks, unjudged, own = self._generation()[0], self.remarks(), list[str](), LayerFinding()
        for phase in checks if outputs is Agreement.SAME else (self.phase, *checks):
            if not (reference := self._reference(phase)) or not _suits(phase, candidate):
                continue
            try:
                with users_code("patched model"):
                    finding = judge_layers(reference, phase, candidate)
            except Failed as failed:
                if not isinstance(phase, Generation):
                    raise
                remarks.append(_refused(phase, failed))
                continue
            if finding.fault:
                return Opinion(self._described(phase, reference, finding, candidate, outputs))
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
        remarks = self.remarks()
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

    def remarks(self) -> list[str]:
        if not (window := self._generation()[1]):
            return []
        return [
            f"No check got past the model's sliding window of {window:,} tokens, which would take long. To "
            f"check there, give --prefill {2 * window}."
        ]

    def _described(
        self,
        phase: Phase,
        reference: Reference,
        finding: LayerFinding,
        candidate: Variant,
        outputs: Agreement,
    ) -> str:
        assert finding.fault
        lead = f"With {phase.setting}, and on" if isinstance(phase, Generation) else "On"
        text = f"{lead} the control's own inputs, {finding.fault}."
        if outputs is not Agreement.UNKNOWN:
            with users_code("search for the cause"):
                stage = reference.recording, finding.fault.place
                cause = cause_of_mismatch(phase, self.control, candidate, stage)
            text += f" {cause}" if cause else ""
        return text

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
        """None for a way of generating that the control itself cannot do."""

        def make(_: Path) -> Reference | None:
            try:
                with users_code("model"):
                    return Reference.of(self._recording(phase), phase, self.control)
            except Failed:
                if not isinstance(phase, Generation):
                    raise
            return None

        return kept(self._home(phase) / "reference", make)

    def _home(self, phase: Phase) -> Path:
        return self.shared / phase.name if isinstance(phase, Generation) else self.folder


def _suits(phase: Phase, candidate: Variant) -> bool:
    """mlx-lm never batches a model whose caches cannot be merged."""
    return phase.name != "batch" or candidate.can_batch()


def _refused(phase: Generation, failed: Failed) -> str:
    return f"It could not be checked on {phase.setting}. {failed}"
