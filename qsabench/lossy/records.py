"""What a worker reports of its runs. The command reads these too, so they need no MLX."""

from dataclasses import dataclass

from qsabench.checks.numerics import Numerics
from qsabench.result.quality import ArrayQuality, Likeness, Picture
from qsabench.result.trial import Side


@dataclass(frozen=True)
class Apart:
    """How far a run is from the control's on the same seed. `whole_steps` are those that yield integers."""

    result: Likeness
    by_array: dict[str, ArrayQuality]
    whole_steps: list[int]


@dataclass(frozen=True)
class RunCost:
    """`sketch` has a few values of the result, by which a repeat of the run is recognised."""

    ms: float
    peak_memory_bytes: int
    weight_bytes: int
    sketch: list[float]


@dataclass(frozen=True)
class SeedPair:
    """One run of each side, in the order of `costs`. `numerics` judge the result by the tolerance."""

    seed: int
    costs: dict[Side, RunCost]
    apart: Apart
    numerics: Numerics
    picture: Picture | None
    floor: Apart | None


@dataclass(frozen=True)
class SearchStep:
    """What a long search turns to next, with `done` of its `total` parts behind it."""

    what: str
    done: int
    total: int
