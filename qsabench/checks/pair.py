"""What the guards are given."""

from dataclasses import dataclass, field

from qsabench.arrays.settings import Snapshot
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import Numerics
from qsabench.checks.side import BoundSide
from qsabench.checks.survey import Survey
from qsabench.clocks.wall import Clock
from qsabench.result.trial import Caution, Side


@dataclass(frozen=True)
class Pair:
    """A control and a candidate whose first outputs differ by `numerics`, with the `warnings` so far.

    `settings` are the process's, from before the candidate ran.
    """

    judge: Judge
    candidate: BoundSide
    numerics: Numerics
    survey: Survey
    wall: Clock
    settings: Snapshot
    warnings: list[Caution] = field(default_factory=list)

    @property
    def control(self) -> BoundSide:
        return self.judge.control

    @property
    def sides(self) -> dict[Side, BoundSide]:
        return {"control": self.control, "candidate": self.candidate}


@dataclass(frozen=True)
class Speeds:
    """What the timing showed: each side's best wall time, and those as quick as an empty call."""

    best_wall_ms: dict[Side, float]
    near_empty: frozenset[Side]

    @property
    def speedup(self) -> float:
        return self.best_wall_ms["control"] / self.best_wall_ms["candidate"]
