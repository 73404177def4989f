"""A case that is ready for its trials."""

from dataclasses import dataclass, field

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.judge import Judge
from qsabench.checks.side import BoundSide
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
        """Make the first call of `side`. `who` names it in errors."""
        return BoundSide(who, side.fn, self.inputs, self.case.view, self.wall)

    def judge(self, control: Candidate) -> Judge:
        """Make the first call of `control`, and the only one of the reference."""
        side, reference = self.bind("control", control), self.case.reference
        truth = self.bind("reference", Candidate(reference)).first if reference else None
        return Judge(side, self.inputs, self.case.tolerance, truth)
