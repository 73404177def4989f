"""One control against one candidate."""

import importlib
import statistics
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from qsabench.base.validation import explaining
from qsabench.result.ids import bracketed
from qsabench.stats.verdict import Verdict

Status = Literal["ok", "mismatch", "invalid", "error", "skipped"]
# Whose code a failure is in: the benchmark and what it calls, or the harness.
Origin = Literal["user", "qsabench"]
Side = Literal["control", "candidate"]
SIDES: tuple[Side, Side] = ("control", "candidate")
FAILED: tuple[Status, ...] = ("mismatch", "invalid", "error")
# The variant of the one trial that stands for a case which could not be built.
WHOLE_CASE = "*"
# The variant of a case without candidates, whose control runs against itself.
SELF = "self"

# The bounds are far beyond any real value, and keep every ratio and product of these finite.
Time = Annotated[float, Field(strict=True, ge=1e-12, le=1e12)]
Times = Annotated[list[Time], Field(fail_fast=True)]
Ratio = Annotated[float, Field(strict=True, ge=1e-100, le=1e100)]
Span = Annotated[float, Field(strict=True, ge=0, le=1e12)]
Amount = Annotated[float, Field(strict=True, ge=0)]
Part = TypeVar("Part", bound=BaseModel)


class Record(BaseModel):
    """A stored record. It keeps keys that this version does not know, so saving it again loses nothing."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    def part(self, key: str, kind: type[Part], where: str) -> Part | None:
        """What only some jobs add to the record, under `key`. `where` names the record in errors."""
        if (stored := (self.model_extra or {}).get(key)) is None:
            return None
        with explaining(where, prefix=key):
            return kind.model_validate(stored)


def notebook_html(shown: Record) -> str:
    """A record as a notebook shows it. Drawing belongs to a part above this one, so it is found by name."""
    return str(importlib.import_module("qsabench.report.notebook").render(shown))


class Caution(Record):
    """A warning as it is stored. `result/warnings.py` has each kind."""

    code: str
    message: str
    figures: dict[str, Any] = {}

    def __eq__(self, other: object) -> bool:
        """A warning equals its stored form, which has lost its class."""
        return isinstance(other, Caution) and (self.code, self.message) == (other.code, other.message)

    def __hash__(self) -> int:
        return hash((self.code, self.message))


class KernelTime(Record):
    """How often one call runs a GPU kernel, and for how long in all."""

    name: str
    count: Amount
    ms: Amount


class Sums(Record):
    """Sums of an output's values under seeded random signs, with the values' Euclidean norm.

    `allowed` is the norm of the largest error that the tolerance allows.
    """

    sums: list[float]
    norm: Amount
    allowed: Amount


class Projection(Record):
    """What a result keeps of an output, or of several, to tell rounding from a fault later.

    `kind` is a digest of the shape and dtype, `non_finite` of the places of NaN and infinity, and `bits` of
    the values, which must stay as they are if `exact`. `unmasked` leaves out any huge values, and counts if
    they stand far apart from the rest, which `is_masked` says.
    """

    name: str
    is_state: bool = False
    kind: str
    non_finite: str | None = None
    bits: str
    exact: bool
    whole: Sums | None = None
    unmasked: Sums | None = None
    is_masked: bool = False


class Arm(Record):
    """One side's times for one call, by the trial's clock."""

    median_ms: Time | None = None
    mean_ms: Time | None = None
    min_ms: Time | None = None
    max_ms: Time | None = None
    samples_ms: Times = []
    first_call_ms: Amount | None = None
    peak_memory_bytes: int | None = None
    weight_bytes: int | None = None
    output_hash: str | None = None
    projections: list[Projection] | None = None
    repeats: int | None = None
    items_per_s: Amount | None = None
    kernels: list[KernelTime] | None = None
    wall_median_ms: Time | None = None
    wall_samples_ms: Times | None = None
    reference_error: Amount | None = None

    @classmethod
    def of(cls, samples_ms: list[float], **fields: Any) -> Self:
        """An arm with these samples, and the figures that sum them up."""
        return cls(
            median_ms=statistics.median(samples_ms),
            mean_ms=statistics.fmean(samples_ms),
            min_ms=min(samples_ms),
            max_ms=max(samples_ms),
            samples_ms=samples_ms,
            **fields,
        )


class Worst(Record):
    """The element that differs most. A value that JSON cannot hold is a string: "nan", "inf", "-inf"."""

    output: str
    index: list[int]
    control: int | float | str
    candidate: int | float | str


class GivenArray(Record):
    """One of the arrays that a benchmark made. Only a tiny one has `values`, with NaN as a string."""

    name: str
    shape: list[int]
    dtype: str
    values: list[bool | int | float | str] | None = None


class Counterexample(Record):
    """Where a candidate is wrong: on which `input`, with the case built from `params` and `seed`."""

    input: str
    params: dict[str, Any] = {}
    seed: int | None = None
    command: str | None = None
    arrays: list[GivenArray] = []


class ClockResult(Record):
    """What one clock found. The times are medians."""

    verdict: Verdict
    speedup: Ratio
    speedup_ci: tuple[Ratio, Ratio] | None
    control_ms: Time
    candidate_ms: Time


class Trial(Record):
    """One candidate against its control. docs/results.md describes each field."""

    id: str
    group: str
    variant: str
    params: dict[str, Any] = {}
    candidate_params: list[str] = []
    status: Status
    error: str | None = None
    error_detail: str | None = None
    error_origin: Origin | None = None
    verdict: Verdict | None = None
    speedup: Ratio | None = None
    speedup_ci: tuple[Ratio, Ratio] | None = None
    estimator: str | None = None
    reduction_pct: float | None = None
    seconds_to_decide: Amount | None = None
    wall_speedup: Ratio | None = None
    queued_speedup: Ratio | None = None
    device_speedup: Ratio | None = None
    by_clock: dict[str, ClockResult] = {}
    max_abs: Amount | None = None
    relative_rmse: Amount | None = None
    equal_fraction: Annotated[Amount, Field(le=1)] | None = None
    worst: Worst | None = None
    kl: Amount | None = None
    top1: Annotated[Amount, Field(le=1)] | None = None
    worst_kl: Amount | None = None
    limits: dict[str, Amount] | None = None
    implementation: str | None = None
    control_implementation: str | None = None
    same_as_control: bool = False
    warnings: list[Caution] = []
    clock: str = "wall"
    tick_ms: Span = 0.0
    repeats: int = 1
    waits: bool | None = None
    steps: int = 1
    sampling_seconds: Span | None = None
    flops: Amount | None = None
    bytes: Amount | None = None
    items: Amount | None = None
    item_unit: str | None = None
    input_hash: str | None = None
    input_parts: dict[str, str] = {}
    inputs_checked: list[str] = []
    inputs_refused: list[str] = []
    inputs_prepared: list[str] = []
    sizes_checked: list[str] = []
    counterexample: Counterexample | None = None
    order: Annotated[list[Side], Field(fail_fast=True)] = []
    control: Arm | None = None
    candidate: Arm | None = None

    @property
    def failed(self) -> bool:
        return self.status in FAILED

    @property
    def blocks(self) -> int:
        return len(self.control.samples_ms) // 2 if self.control else 0

    @property
    def case(self) -> str:
        """What the trials that share this one's inputs and control have in common."""
        shared = {key: value for key, value in self.params.items() if key not in self.candidate_params}
        return self.group + bracketed(shared)

    def warned(self, warnings: list[Caution]) -> "Trial":
        return self.model_copy(update={"warnings": self.warnings + warnings})

    def median_ms(self, side: Side) -> float | None:
        arm = self.control if side == "control" else self.candidate
        return arm.median_ms if arm else None

    def assert_faster(self, by: float = 1.0) -> None:
        """Raise `AssertionError` unless the verdict is `faster`, and the whole interval is at least `by`."""
        __tracebackhide__ = True
        if not by >= 1:
            raise ValueError(f"by should be a speedup of at least 1, such as 1.1 for 10%, but is {by!r}.")
        least = self.speedup_ci[0] if self.speedup_ci else 1.0
        if self.status != "ok" or self.verdict != "faster" or least < by:
            raise AssertionError(self._unmet("faster" if by == 1 else f"at least {by:g}x as fast"))

    def assert_not_slower(self) -> None:
        """Raise `AssertionError` if the verdict is `slower`, or the status is not `ok`."""
        __tracebackhide__ = True
        if self.status != "ok" or self.verdict == "slower":
            raise AssertionError(self._unmet("no slower"))

    def _unmet(self, wanted: str) -> str:
        warnings = "".join(f"\n{each.code}: {each.message}" for each in self.warnings)
        return f"The candidate should be correct and {wanted}.\n{self}{warnings}"

    def __str__(self) -> str:
        parts = [f"{self.id}: {self.verdict or self.status}"]
        if self.speedup:
            interval = " ({:.3f} to {:.3f})".format(*self.speedup_ci) if self.speedup_ci else ""
            parts.append(f"{self.speedup:.3f}x{interval}")
        parts += [f"{side} {ms:.4g} ms" for side in SIDES if (ms := self.median_ms(side))]
        if self.inputs_prepared:
            parts.append(f"prepared beforehand: {' '.join(self.inputs_prepared[:4])}")
        if self.warnings:
            parts.append(f"warnings: {' '.join(each.code for each in self.warnings)}")
        return ", ".join(parts) + (f". {self.error}" if self.error else "")

    def __repr__(self) -> str:
        return f"<Trial {self}>"

    def _repr_html_(self) -> str:
        return notebook_html(self)
