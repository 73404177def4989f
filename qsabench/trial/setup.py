"""A case that is ready for its trials."""

from dataclasses import dataclass, field

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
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
