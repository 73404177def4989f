"""What `profile` gives. docs/models.md describes each field."""

from collections import Counter
from typing import Literal

from pydantic import ConfigDict, Field

from qsabench.result.schema import Environment
from qsabench.result.trial import Amount, Caution, Record

FORMAT = "qsabench-profile/1"


class ModuleTime(Record):
    model_config = ConfigDict(populate_by_name=True)

    path: str
    kind: str = Field(alias="class")
    calls: int | float
    shapes: list[str]
    ms: Amount
    share: Amount
    ms_with_children: Amount
    gain: Amount | None
    flops: Amount | None = None
    bytes: Amount | None = None


class PhaseProfile(Record):
    """Where the time of one step goes: a whole prompt, one new token, or one call of a module."""

    name: str
    tokens: int | None
    context: int | None
    batch: int = 1
    ms: Amount
    modules_ms: Amount
    bound_by: Literal["host", "device"]
    modules: list[ModuleTime]

    def names(self) -> list[str]:
        """The modules' paths, with the class where layers have unlike modules at one path."""
        paths = Counter(each.path for each in self.modules)
        return [f"{each.path}:{each.kind}" if paths[each.path] > 1 else each.path for each in self.modules]


class Profile(Record):
    format: str = FORMAT
    model: str
    patch: str | None = None
    command: list[str] = []
    # How many rows of each phase a report shows.
    top: int | None = None
    phases: list[PhaseProfile]
    warnings: list[Caution] = []
    environment: Environment
