"""A case that is ready for its trials."""

from dataclasses import dataclass, field

from qsabench.arrays import settings as process_settings
from qsabench.arrays.walk import Place
from qsabench.case.case import Candidate, Case, Deferred, Entry, Fastest, resolve
from qsabench.case.tolerance import Tolerance
from qsabench.checks.attempts import Attempts
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.judge import Judge
from qsabench.checks.leaks import refuse_leaks
from qsabench.checks.side import BoundSide
from qsabench.checks.state import state_part
from qsabench.checks.structure import other_structure
from qsabench.clocks.wall import Clock, WallClock
from qsabench.result.settings import Settings


@dataclass(frozen=True)
class Setup:
    """All that a trial needs besides its two sides. Tests pass a scripted `wall`."""

    case: Case
    inputs: GuardedInputs
    settings: Settings
    wall: Clock = field(default_factory=WallClock)
    attempts: Attempts = field(default_factory=Attempts)

    def built(self, entry: Entry | Fastest) -> Candidate:
        """A candidate that is ready to call."""
        before = process_settings.snapshot() if isinstance(entry, Deferred) else {}
        candidate = resolve(entry, self.inputs.values)
        if before:
            refuse_leaks(before, lambda: None, lambda: None)
        return candidate

    def bind(self, who: str, side: Candidate, gradients: list[Place] | None = None) -> BoundSide:
        """Make the first run of `side`. `who` names it in errors."""
        return BoundSide(who, side, self.case, self.inputs, self.wall, self.settings.seed, gradients)

    def tolerance(self, control: Candidate, candidate: Candidate | None) -> Tolerance | None:
        return self.case.tolerance or (candidate and candidate.tolerance) or control.tolerance

    def judge(self, control: Candidate, candidate: Candidate | None = None) -> Judge:
        """Make the first run of `control` and of the reference. A `candidate` may bring its own tolerance."""
        side, truth = self.bind("control", control), None
        if self.case.reference:
            truth = self.bind(
                "reference", Candidate(self.case.reference, state=control.state), side.gradients
            )
            if other_structure(state_part(side.first), state_part(truth.first), any_precision=True):
                side, truth = side.without_state(), truth.without_state()
        tolerance = self.tolerance(control, candidate)
        return Judge(side, self.inputs, tolerance, truth, self.case.domain, self.attempts)
