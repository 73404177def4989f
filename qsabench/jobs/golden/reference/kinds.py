"""The three kinds of QSA reference record."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from qsabench.jobs.golden.records import Outputs, Part

# A replay holds several arrays of rows x tokens, and caches of tokens x head width.
MOST_ROWS = 4096
MOST_TOKENS = 2**17
MOST_PAIRS = 2**24
WIDEST_HEAD = 256

DtypeName = Literal["bfloat16", "float16", "float32"]
Rows = Annotated[int, Field(ge=1, le=MOST_ROWS)]
Tokens = Annotated[int, Field(ge=0, le=MOST_TOKENS)]
Step = Annotated[int, Field(ge=0, le=999)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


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


# Each kind, after the fields that only it has. Any one of them is enough, so a missing one gets named.
KINDS: list[tuple[set[str], type[Part], type[Outputs]]] = [
    ({"quantized", "frequencies", "report"}, CommitInputs, CommitOutputs),
    ({"profile", "rot", "trim"}, PrefixInputs, PrefixOutputs),
    ({"topk", "ratio", "tile"}, EagerInputs, EagerOutputs),
]
