"""What `doctor` gives."""

from typing import Literal

from qsabench.result.schema import Environment
from qsabench.result.trial import Caution, Record

FORMAT = "qsabench-doctor/1"
Kind = Literal["backend", "clock", "kernel"]


class Finding(Record):
    """One check. It has `failed` if it should work here, and is `skipped` if it is not for this machine.

    `seconds` is how long the check took, compiling included. Only a clock has a floor and a tick.
    """

    kind: Kind
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str | None = None
    floor_ms: float | None = None
    tick_ms: float | None = None
    seconds: float = 0.0


class Checkup(Record):
    format: str = FORMAT
    checks: list[Finding]
    warnings: list[Caution] = []
    environment: Environment

    @property
    def failures(self) -> list[Finding]:
        return [each for each in self.checks if each.status == "failed"]
