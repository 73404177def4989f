"""A base against a head: what `compare` and `gate` give."""

from typing import Annotated, Literal

from pydantic import Field

from qsabench.result.sameness import Change
from qsabench.result.schema import Environment
from qsabench.result.trial import Amount, Caution, Ratio, Record, Side, Status, Time, Trial
from qsabench.stats.estimate import Estimate
from qsabench.stats.verdict import Verdict

FORMAT = "qsabench-comparison/1"

RowVerdict = Verdict | Literal["missing", "new", "changed", "failed"]
Percent = Annotated[float, Field(ge=-100, le=1e250)]

_NONE_TIMED = Caution(
    code="nothing_timed",
    message="The inputs of every shared trial changed, so this says nothing about speed or outputs.",
)


class Figures(Record):
    """A trial on one side."""

    status: Status
    clock: str | None = None
    speedup: Ratio | None = None
    speedup_ci: tuple[Ratio, Ratio] | None = None
    control_ms: Time | None = None
    candidate_ms: Time | None = None
    max_abs: Amount | None = None
    relative_rmse: Amount | None = None
    equal_fraction: Amount | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Figures":
        shared = {name: getattr(trial, name) for name in cls.model_fields if not name.endswith("_ms")}
        return cls(**shared, control_ms=trial.median_ms("control"), candidate_ms=trial.median_ms("candidate"))


class ArmChange(Record):
    """One arm of the head against the same arm of the base, across pairs of processes."""

    verdict: Verdict
    change_pct: Percent
    change_ci: tuple[Percent, Percent] | None
    base_ms: Time
    head_ms: Time
    pair_changes_pct: list[Percent]
    confirming_pairs: int = 0


class Row(Record):
    """A positive change means that the head is worse. `fails` says whether the row fails the gate."""

    id: str
    group: str
    verdict: RowVerdict
    fails: bool = False
    reason: str | None = None
    change_pct: Percent | None = None
    change_ci: tuple[Percent, Percent] | None = None
    absolute_change_pct: Percent | None = None
    base: Figures | None = None
    head: Figures | None = None
    arm: Side | None = None
    arms: dict[Side, ArmChange] = {}
    warnings: list[Caution] = []


class Comparison(Record):
    """`problem` says why there is no answer, and `failure` why the gate fails apart from its rows."""

    format: str = FORMAT
    passed: bool
    paired: bool
    gated: bool = True
    problem: str | None = None
    failure: str | None = None
    threshold: Amount
    base: str
    head: str
    created: str | None = None
    command: list[str] = []
    environment: Environment = Environment()
    environment_changes: list[Change] = []
    control_rankings: dict[str, list[str]] = {}
    warnings: list[Caution] = []
    skipped: list[str] = []
    rows: list[Row] = []


def unmatched_row(base: Trial | None, head: Trial | None, allow_missing: bool) -> Row | None:
    """The row of a trial that is not `ok` on both sides. One that ran on neither has none."""
    trial = head or base
    assert trial
    before, after = (Figures.of(side) if side else None for side in (base, head))

    def row(verdict: RowVerdict, fails: bool, reason: str | None) -> Row:
        return Row(
            id=trial.id,
            group=trial.group,
            verdict=verdict,
            fails=fails,
            reason=reason,
            base=before,
            head=after,
        )

    if head and head.failed:
        return row("failed", True, head.error or head.status)
    if head and head.status == "ok":
        return row("new", False, f"It did not run at the base: {base.error}" if base else None)
    if base is None or base.status == "skipped":
        return None
    why = f"It is skipped at the head: {head.error}" if head else "The head no longer has it."
    if allow_missing:
        return row("missing", False, why)
    return row("missing", True, f"{why} If that is meant, use --allow-missing.")


def nothing_matched(rows: list[Row]) -> str | None:
    """The problem of a comparison whose sides share no trial. A failure at the head is an answer."""
    if any(row.verdict not in ("missing", "new") for row in rows):
        return None
    return "no trial ran on both sides under the same id, so nothing was compared."


def nothing_timed(rows: list[Row]) -> list[Caution]:
    """The warning for a comparison that passes only because every shared trial has other inputs."""
    shared = {row.verdict for row in rows} - {"missing", "new"}
    return [_NONE_TIMED] if shared == {"changed"} else []


def percent_change(gain: Estimate) -> tuple[float, tuple[float, float] | None]:
    """The head's speedup over the base as a change and its interval, in which positive is worse."""
    change = 100 * (1 / gain.speedup - 1)
    if gain.interval is None:
        return change, None
    low, high = gain.interval
    return change, (100 * (1 / high - 1), 100 * (1 / low - 1))
