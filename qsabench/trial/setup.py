"""A case that is ready for its trials."""

from dataclasses import dataclass, field

from qsabench.case.case import Candidate, Case
from qsabench.case.tolerance import Tolerance
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import other_structure
from qsabench.checks.side import BoundSide, state_part
from qsabench.clocks.wall import Clock, WallClock
from qsabench.result.settings import Settings


@dataclass(frozen=True)
class Setup:
    """All that a trial needs besides its two sides. Tests pass a scripted `wall`."""

    case: Case
    inputs: GuardedInputs
    settings: Settings
    wall: Clock = field(default_factory=WallClock)

    def bind(self, who: str, side: Candidate) -> BoundSide:
        """Make the first run of `side`. `who` names it in errors."""
        return BoundSide(who, side, self.case, self.inputs, self.wall, self.settings.seed)

    def tolerance(self, control: Candidate, candidate: Candidate | None) -> Tolerance | None:
        return self.case.tolerance or (candidate and candidate.tolerance) or control.tolerance

    def judge(self, control: Candidate, candidate: Candidate | None = None) -> Judge:
        """Make the first run of `control` and of the reference. A `candidate` may bring its own tolerance."""
        side, reference = self.bind("control", control), self.case.reference
        truth = self.bind("reference", Candidate(reference, state=control.state)) if reference else None
        if truth and other_structure(state_part(side.first), state_part(truth.first), any_precision=True):
            side, truth = side.without_state(), truth.without_state()
        return Judge(side, self.inputs, self.tolerance(control, candidate), truth)
