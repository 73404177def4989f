"""A golden record. It is read as two parts, so that what makes outputs sees only the inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

FORMAT: Final = "qsabench-golden/1"


def _hex_digest(text: str) -> str:
    if len(text) != 64 or text.strip("0123456789abcdefABCDEF"):
        raise ValueError("should be a SHA-256, as 64 hexadecimal digits")
    return text.lower()


def _no_null(text: str) -> str:
    if "\0" in text:
        raise ValueError("should not contain a null character")
    return text


Digest = Annotated[str, AfterValidator(_hex_digest)]
Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_no_null)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class Source(Part):
    """What `golden record` was asked for. Paths are relative to the folder of the records."""

    target: Text
    capture: Text | None = None
    set: list[Text] = []
    map: dict[Text, Text] = {}
    seed: int = Field(0, ge=0, lt=2**32)


class TrialInputs(Part):
    """A trial of any benchmark. `kernel` is its id."""

    format: Literal["qsabench-golden/1"]
    kernel: Text
    source: Source
    device: Text


class Outputs(Part):
    """What a record expects: `sha256[i]` for the array of `shapes[i]`, and equal values in other fields."""

    shapes: list[list[int]]
    sha256: list[Digest]


class TrialOutputs(Outputs):
    """A candidate's arrays. The other digests cover its outputs that are no arrays, all of the control's
    outputs unless they vary from call to call, and the inputs."""

    names: list[str]
    dtypes: list[str]
    constants: Digest | None
    control: Digest | None
    input_hash: str


class Named(Part):
    kernel: Text


@dataclass(frozen=True)
class GoldenRecord:
    line: int
    kernel: str
    inputs: Part
    expected: Outputs


@dataclass(frozen=True)
class Produced:
    """What a replay gave, and what kind of array each hash is of. Or why it gave nothing."""

    outputs: Outputs | None = None
    kinds: tuple[str, ...] = ()
    error: str | None = None


def place(path: Path, line: int) -> str:
    return f"{path}, line {line}"
