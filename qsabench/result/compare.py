"""Two saved results side by side. They were not interleaved, so more evidence is asked of them."""

from dataclasses import dataclass
from typing import Any

from qsabench.result.comparison import (
    Comparison,
    Figures,
    Row,
    Waivers,
    changed_inputs,
    have_same_inputs,
    not_compared,
    nothing_matched,
    percent_change,
    unmatched_row,
)
from qsabench.result.derive import stored_estimate
from qsabench.result.runs import Runs
from qsabench.result.sameness import Change, changes, environment_changes, same_device
from qsabench.result.settings import Settings
from qsabench.result.trial import SELF, SIDES, WHOLE_CASE, Arm, Caution, Trial
from qsabench.result.warnings import (
    AbsoluteChange,
    Incomplete,
    OtherClock,
    OtherDevice,
    OtherMode,
    OutputsChanged,
)
from qsabench.stats.estimate import Estimate
from qsabench.stats.verdict import judge_unpaired

DEFAULT_THRESHOLD = 10.0
_LARGE_CHANGE = 0.1
_UNCOMPARABLE_MODES = {"settings.cache", "settings.sustain"}
_ONLY_SELF = (
    "these trials run their control against itself, so their speedup is always 1 and this gate could never "
    "fail. Add --absolute PERCENT for runs with one device, clock and cache mode, or use `qsabench gate`."
)


@dataclass(frozen=True)
class Rules(Waivers):
    """`threshold` bounds a speedup's fall and `absolute` the rise of a candidate's time, in percent."""

    gate: bool = False
    threshold: float = DEFAULT_THRESHOLD
    absolute: float | None = None


def compare(base: Runs, head: Runs, rules: Rules) -> Comparison:
    differences = environment_changes(base.first.environment, head.first.environment)
    differences += _method_changes(base, head)
    one_device = same_device(base.first.environment, head.first.environment)
    one_mode = not any(change.field in _UNCOMPARABLE_MODES for change in differences)
    absolute = rules.absolute if one_device and one_mode else None

    unbuilt = {trial.case: trial for trial in base.trials.values() if trial.variant == WHOLE_CASE}
    head_cases = {trial.case for trial in head.trials.values()}
    rows, skipped = [], []
    for identifier in base.trials | head.trials:
        before, after = base.trials.get(identifier), head.trials.get(identifier)
        if after and not before:
            before = unbuilt.get(after.case)
        elif before and before.variant == WHOLE_CASE and not after and before.case in head_cases:
            continue
        if before and after and before.status == after.status == "ok":
            rows.append(_matched_row(*_on_one_clock(before, after, base.first.method), rules, absolute))
        elif row := unmatched_row(before, after, rules):
            rows.append(row)
        else:
            skipped.append(identifier)

    unfinished = next((side.name for side in (head, base) if not side.complete), None)
    failure = unfinished and f"{unfinished} is incomplete. Finish it with --resume."
    passed = not failure and not any(row.fails for row in rows)
    problem = nothing_matched(rows)
    compared = [row for row in rows if row.change_pct is not None and row.verdict != "changed"]
    by_time = absolute is not None and any(map(_has_one_clock, compared))
    only_self = {head.trials[row.id].variant for row in compared} == {SELF}
    if rules.gate and passed and only_self and not by_time:
        problem = _ONLY_SELF
    warnings = _warnings(compared, base, one_device, one_mode) + not_compared(rows)
    if one_device:
        warnings += _changed_outputs([(base.trials[row.id], head.trials[row.id]) for row in compared])
    return Comparison(
        passed=passed and not problem,
        paired=False,
        gated=rules.gate,
        problem=problem,
        failure=failure,
        threshold=rules.threshold,
        base=base.name,
        head=head.name,
        environment=head.first.environment,
        environment_changes=differences,
        warnings=warnings,
        skipped=skipped,
        rows=rows,
    )


def _on_one_clock(base: Trial, head: Trial, base_method: str | None) -> tuple[Trial, Trial]:
    """Where a different clock decided each, use the queued one's figures if both have them."""
    if base.clock != head.clock and all("queued" in each.by_clock for each in (base, head)):
        return _by_queue(base), _by_queue(head)
    # In results that name no method, the wall clock queued its repeats.
    if base_method is None and (base.clock, head.clock) == ("wall", "queued"):
        return base.model_copy(update={"clock": "queued"}), head
    return base, head


def _by_queue(trial: Trial) -> Trial:
    found = trial.by_clock["queued"]
    times = {"control": found.control_ms, "candidate": found.candidate_ms}
    arms = {side: Arm(median_ms=ms, mean_ms=ms) for side, ms in times.items()}
    figures = {"clock": "queued", "speedup": found.speedup, "speedup_ci": found.speedup_ci}
    return trial if trial.clock == "queued" else trial.model_copy(update={**figures, **arms})


def _matched_row(base: Trial, head: Trial, rules: Rules, absolute: float | None) -> Row:
    before, after = stored_estimate(base), stored_estimate(head)
    base_ms, head_ms = (trial.candidate and trial.candidate.mean_ms for trial in (base, head))
    assert before and after and base_ms and head_ms
    gain = Estimate(
        after.log_speedup - before.log_speedup, after.low - before.high, after.high - before.low, 2
    )
    change, interval = percent_change(gain)
    absolute_change = 100 * (head_ms / base_ms - 1)
    fields: dict[str, Any] = {
        "verdict": judge_unpaired(gain, rules.threshold),
        "change_pct": change,
        "change_ci": interval,
    }
    fell = f"Its speedup fell from {before.speedup:.3g}x to {after.speedup:.3g}x."

    if not have_same_inputs(base, head):
        fields |= changed_inputs(rules)
    elif fields["verdict"] == "slower":
        fields |= {"fails": True, "reason": fell}
    elif absolute is not None and absolute_change > absolute and base.clock == head.clock:
        reason = f"Its time rose by {absolute_change:.1f}%, past --absolute {absolute:g}."
        fields = {"verdict": "slower", "fails": True, "change_pct": absolute_change, "reason": reason}
    elif fields["verdict"] == "inconclusive" and rules.strict:
        fields |= {
            "fails": True,
            "reason": "It is inconclusive, which --strict does not pass. Add more runs.",
        }
    return Row(
        id=head.id,
        group=head.group,
        absolute_change_pct=absolute_change,
        base=Figures.of(base),
        head=Figures.of(head),
        **fields,
    )


def _has_one_clock(row: Row) -> bool:
    assert row.base and row.head
    return row.base.clock == row.head.clock


def _method_changes(base: Runs, head: Runs) -> list[Change]:
    def fields(runs: Runs) -> dict[str, Any]:
        result, clocks = runs.first, {each.clock for each in runs.trials.values() if each.status == "ok"}
        return {
            "clock": " and ".join(sorted(clocks)) or None,
            "settings": (result.settings or Settings()).model_dump(include={"cache", "sustain", "seed"}),
            "inputs": result.inputs.model_dump(exclude={"notes"}),
            "params": result.selection.params,
            "tolerance": result.selection.tolerance,
            "activation_ranges": {name: each.model_dump() for name, each in result.activation_ranges.items()},
        }

    return changes(fields(base), fields(head))


def _warnings(compared: list[Row], base: Runs, one_device: bool, one_mode: bool) -> list[Caution]:
    found: list[Caution] = []
    if not base.complete:
        found.append(Incomplete(base=base.name))
    if not one_device:
        found.append(OtherDevice())
    if not one_mode:
        found.append(OtherMode())
    if not all(map(_has_one_clock, compared)):
        found.append(OtherClock())
    moved = [row for row in filter(_has_one_clock, compared) if abs(_control_change(row)) > _LARGE_CHANGE]
    if moved and one_device and one_mode:
        worst = max(moved, key=lambda row: abs(_control_change(row)))
        found.append(AbsoluteChange(trials=len(moved), worst=worst.id, change=_control_change(worst)))
    return found


def _changed_outputs(compared: list[tuple[Trial, Trial]]) -> list[Caution]:
    def differ(base: Trial, head: Trial) -> bool:
        hashes = [
            [(arm := getattr(each, side)) and arm.output_hash for each in (base, head)] for side in SIDES
        ]
        return any(before and after and before != after for before, after in hashes)

    changed = [head.id for base, head in compared if differ(base, head)]
    return [OutputsChanged(ids=changed)] if changed else []


def _control_change(row: Row) -> float:
    assert row.base and row.head and row.base.control_ms and row.head.control_ms
    return row.head.control_ms / row.base.control_ms - 1
