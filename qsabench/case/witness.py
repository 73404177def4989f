"""A side that has more to show than its outputs, such as a model's layers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from qsabench.case.case import Candidate


@dataclass(frozen=True)
class Opinion:
    """What a look inside a side found: a `problem`, or `remarks` on what it could not see.

    With `explains`, a difference in the side's outputs is known to be no fault.
    """

    problem: str | None = None
    remarks: list[str] = field(default_factory=list)
    explains: bool = False


class Witness(Protocol):
    """A gate's base saves what it has seen of its side, and the head judges its own side by that."""

    def save(self, folder: Path) -> None: ...

    def judge(self, folder: Path) -> Opinion: ...


@dataclass(frozen=True, kw_only=True)
class Witnessed(Candidate):
    witness: Witness | None = None


def witness_of(side: Candidate) -> Witness | None:
    return side.witness if isinstance(side, Witnessed) else None
