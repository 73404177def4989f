"""What a tuning worker answers."""

from typing import Any

from pydantic import BaseModel

from qsabench.result.trial import Status


class Offer(BaseModel):
    """A case's key in the table, and the configs to choose among."""

    key: str
    configs: list[dict[str, Any]]


class Fault(BaseModel):
    """Why a step failed. A worker that is not `healthy` must be replaced."""

    status: Status
    error: str
    detail: str | None = None
    healthy: bool = True


class Standings(BaseModel):
    """A finished race. `repeats` is set where the winner's trial should use as few as the race did."""

    ties: list[int]
    behind_pct: dict[int, float]
    rounds: int
    samples: int
    seconds: float
    repeats: int | None


class Answer(BaseModel):
    fault: Fault | None = None
    standings: Standings | None = None
