"""A base against a head: what `compare` and `gate` give."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from qsabench.result.sameness import Change
from qsabench.result.schema import Environment
from qsabench.result.trial import Amount, Caution, Ratio, Record, Side, Status, Time, Trial
from qsabench.result.warnings import BaseSkipped, InputsChanged, NothingTimed, listed
from qsabench.stats.estimate import Estimate
from qsabench.stats.verdict import Verdict, is_far_past

FORMAT = "qsabench-comparison/1"

RowVerdict = Verdict | Literal["missing", "new", "changed", "failed", "unchecked"]
Percent = Annotated[float, Field(ge=-100, le=1e250)]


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
    kl: Amount | None = None
    top1: Amount | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Figures":
        shared = {name: getattr(trial, name) for name in cls.model_fields if not name.endswith("_ms")}
        return cls(**shared, control_ms=trial.median_ms("control"), candidate_ms=trial.median_ms("candidate"))


class ArmChange(Record):
    """One arm of the head against the same arm of the base, across pairs of processes."""

    verdict: Verdict
    clock: str | None = None
    change_pct: Percent
    change_ci: tuple[Percent, Percent] | None
    base_ms: Time
    head_ms: Time
    pair_changes_pct: list[Percent]
    estimator: str | None = None


class Row(Record):
    """One trial's change, which is positive where the head is worse. `fails` says if it fails the gate."""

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
    """All rows. `problem` says why there is no answer, and `failure` why the gate fails apart from them."""

    format: str = FORMAT
    passed: bool
    paired: bool
    gated: bool = True
    problem: str | None = None
    failure: str | None = None
    threshold: Amount
    method: str | None = None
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


@dataclass(frozen=True, kw_only=True)
class Waivers:
    """What a gate passes although it could not compare it. `strict` fails every undecided trial."""

    strict: bool = False
    allow_missing: bool = False
    allow_base_failure: bool = False
    allow_changed: bool = False


def have_same_inputs(base: Trial, head: Trial) -> bool:
    """Whether no value changed. An input or a field that only one side has, or that moved, is no change."""
    if not base.input_hash or not head.input_hash or base.input_hash == head.input_hash:
        return True
    before, after = base.input_parts, head.input_parts
    if not before or not after:
        return False
    fewer, more = sorted((Counter(before.values()), Counter(after.values())), key=Counter.total)
    shared = before.keys() & after.keys()
    return fewer <= more or (bool(shared) and all(before[path] == after[path] for path in shared))


def changed_inputs(base: Trial, head: Trial, waivers: Waivers) -> dict[str, Any]:
    """The fields of the row of a trial whose sides have other inputs."""
    before, after = base.input_parts, head.input_parts
    differing = [path for path in after if after[path] != before.get(path, after[path])]
    differing = differing or [path for path in after if after[path] not in before.values()]
    named = [path for path in differing if path.startswith("inputs")]
    reason = (
        f"Its inputs differ{f' in {listed(named)}' if named else ''}, so it is neither timed nor compared."
    )
    if not waivers.allow_changed:
        reason += (
            " The usual causes are a generator without a seed, such as np.random.default_rng(), and an input "
            "that is drawn after weights which changed. If the change is meant, use --allow-changed."
        )
    return {"verdict": "changed", "fails": not waivers.allow_changed, "reason": reason}


def undecided_reason(change_pct: float, threshold: float, waivers: Waivers) -> str | None:
    """Why an `inconclusive` trial fails, if it does."""
    if is_far_past(change_pct, threshold):
        return f"It is inconclusive, but its estimate of {change_pct:+.0f}% is far past the threshold."
    return "It is inconclusive, which --strict does not pass." if waivers.strict else None


def unmatched_row(base: Trial | None, head: Trial | None, waivers: Waivers) -> Row | None:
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
        return row("failed", True, "\n".join(filter(None, (head.error or head.status, head.error_detail))))
    if head and head.status == "ok" and base:
        lines = [
            f"The base {'failed' if base.failed else 'skipped it'}, so the head is unchecked: {base.error}"
        ]
        if base.error_detail:
            lines.append(base.error_detail)
        if not waivers.allow_base_failure:
            lines.append("To pass it all the same, use --allow-base-failure.")
        return row("unchecked", not waivers.allow_base_failure, "\n".join(lines))
    if head and head.status == "ok":
        return row("new", False, None)
    if base is None or base.status == "skipped":
        return None
    why = f"It is skipped at the head: {head.error}" if head else "The head no longer has it."
    if waivers.allow_missing:
        return row("missing", False, why)
    return row("missing", True, f"{why} If that is meant, use --allow-missing.")


def nothing_matched(rows: list[Row]) -> str | None:
    """The problem of a comparison whose sides share no trial. A failure at the head is an answer."""
    if any(row.verdict not in ("missing", "new") for row in rows):
        return None
    return "no trial ran on both sides under the same id, so nothing was compared."


def not_compared(rows: list[Row]) -> list[Caution]:
    """The warnings for trials that pass without having been compared."""
    shared = {row.verdict for row in rows} - {"missing", "new"}
    if shared and shared <= {"changed", "unchecked"}:
        return [NothingTimed()]
    passed = [row for row in rows if not row.fails]
    found: list[Caution] = []
    if changed := [row.id for row in passed if row.verdict == "changed"]:
        found.append(InputsChanged(ids=changed))
    if skipped := [
        row.id for row in passed if row.verdict == "unchecked" and row.base and row.base.status == "skipped"
    ]:
        found.append(BaseSkipped(ids=skipped))
    return found


def percent_change(gain: Estimate) -> tuple[float, tuple[float, float] | None]:
    """The head's speedup over the base as a change and its interval, in which positive is worse."""
    change = 100 * (1 / gain.speedup - 1)
    if gain.interval is None:
        return change, None
    low, high = gain.interval
    return change, (100 * (1 / high - 1), 100 * (1 / low - 1))
