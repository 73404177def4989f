"""The four kinds of record. Each is read as two parts, so that what makes outputs sees only the inputs."""

from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

FORMAT: Final = "qsabench-golden/1"
# A replay holds several arrays of rows x tokens, and caches of tokens x head width.
MOST_ROWS = 4096
MOST_TOKENS = 2**17
MOST_PAIRS = 2**24
WIDEST_HEAD = 256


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
DtypeName = Literal["bfloat16", "float16", "float32"]
Rows = Annotated[int, Field(ge=1, le=MOST_ROWS)]
Tokens = Annotated[int, Field(ge=0, le=MOST_TOKENS)]
Step = Annotated[int, Field(ge=0, le=999)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class EagerInputs(Part):
    """One call of the selector alone."""

    dtype: DtypeName
    tf32: bool
    rows: Rows
    pos: Tokens
    ratio: int = Field(ge=1, le=256)
    topk: int = Field(ge=1, le=MOST_TOKENS)
    tile: Count
    large: bool
    flash: bool
    decode: bool
    gather: bool
    minimum: Count
    maximum: Count


class PrefixInputs(Part):
    """A step in a run of eager calls on one cache. `fused` chose a kernel that means the same."""

    dtype: DtypeName
    tf32: bool
    profile: Count
    dim: int = Field(ge=1, le=WIDEST_HEAD)
    rot: int = Field(ge=0, le=WIDEST_HEAD, multiple_of=2)
    fused: bool
    kind: Literal["dense", "supplied", "promoted", "q4", "q8"]
    step: Step
    rows: Rows
    trim: Count

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.rot > self.dim:
            raise ValueError(f"rot should be at most dim, {self.dim}, but is {self.rot}")
        return self


class CommitInputs(Part):
    """A step in a run of compiled calls."""

    quantized: bool
    step: Step
    rows: Rows
    pos: Tokens
    mode: Literal["blocks", "prefill_blocks", "dense_mask", "row_tokens", "update_only"]
    supplied: bool
    frequencies: list[Annotated[float, Field(ge=-1e6, le=1e6)]] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.mode == "blocks" and self.rows > 1:
            raise ValueError(f"rows should be 1 in mode 'blocks', but is {self.rows}")
        return self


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
    """`sha256[i]` belongs to the array of `shapes[i]`. All other fields must be equal."""

    shapes: list[list[int]]
    sha256: list[Digest]


class EagerOutputs(Outputs):
    lane: str
    tail: int | None


class PrefixOutputs(Outputs):
    pos: int
    offset: int
    pooled_len: int
    lane: str
    names: list[str]


class CommitOutputs(Outputs):
    kind: str
    tail: int | None
    pooled_len: int
    report: dict[str, Any]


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


Inputs = EagerInputs | PrefixInputs | CommitInputs | TrialInputs


@dataclass(frozen=True)
class Record:
    line: int
    kernel: str
    inputs: Inputs
    expected: Outputs


@dataclass(frozen=True)
class Produced:
    """What a replay gave, and what kind of array each hash is of. Or why it gave nothing."""

    outputs: Outputs | None = None
    kinds: tuple[str, ...] = ()
    error: str | None = None
