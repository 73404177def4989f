"""What the guards are given."""

from dataclasses import dataclass

from qsabench.arrays.tree import Leaves
from qsabench.checks.failure import fail
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import Numerics
from qsabench.checks.side import BoundSide
from qsabench.clocks.wall import Clock
from qsabench.result.trial import Side


@dataclass(frozen=True)
class Pair:
    """A control and a candidate after their first calls, whose outputs differ by `numerics`."""

    control: BoundSide
    candidate: BoundSide
    inputs: GuardedInputs
    judge: Judge
    numerics: Numerics
    wall: Clock

    @property
    def sides(self) -> dict[Side, BoundSide]:
        return {"control": self.control, "candidate": self.candidate}

    def compare(self, outputs: Leaves) -> Numerics:
        """`outputs` against the control's first ones."""
        return self.judge.against_control(outputs)


@dataclass(frozen=True)
class Speeds:
    """What the timing showed: each side's best wall time, and the sides that are as quick as an empty call.

    `budget`, in seconds, and `blocks` are the trial's settings.
    """

    best_wall_ms: dict[Side, float]
    near_empty: frozenset[Side]
    budget: float
    blocks: int | None = None

    @property
    def speedup(self) -> float:
        return self.best_wall_ms["control"] / self.best_wall_ms["candidate"]


def require_match(numerics: Numerics, lead: str = "") -> None:
    if numerics.problem:
        raise fail("mismatch", lead + numerics.problem, numerics=numerics)
