"""What the command and its worker say to each other: one line of JSON for each request and reply.

`gate --base-python` talks to another installed release, so a change here needs a new `PROTOCOL`.
"""

from typing import Any, Literal

from pydantic import BaseModel

from qsabench.result.schema import ActivationRange, Environment, Inputs
from qsabench.result.trial import Caution, Trial

PROTOCOL = 1


class Tree(BaseModel):
    """One side of a gate imports the project from `own`, and nothing from `other`."""

    own: str
    other: str
    checkout: str


class Opened(BaseModel):
    """A loaded target. `cases` has a stand-in trial for each case, for when it cannot be built."""

    protocol: int
    environment: Environment
    gpu: str | None
    cases: list[Trial]
    known_keys: list[str]
    unused_keys: list[str]
    warnings: list[Caution]


class Learned(BaseModel):
    """What the worker has found out so far about the inputs and the code."""

    inputs: Inputs
    activation_ranges: dict[str, ActivationRange]
    sources: dict[str, str]
    warnings: list[Caution]


class Measured(BaseModel):
    """A worker that is not `healthy` has a broken device or spoiled inputs, and must be replaced."""

    trial: Trial
    learned: Learned
    healthy: bool


class Readied(BaseModel):
    """A trial that is checked and warm, for a gate to sample. Its status says whether it is."""

    trial: Trial
    clock: Literal["wall", "device"] = "wall"
    repeats: int = 1


class Reply(BaseModel):
    value: Any = None
    input_error: str | None = None
