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
    undecided_reason,
    unmatched_row,
)
from qsabench.result.derive import stored_estimate
from qsabench.result.projections import output_fault
from qsabench.result.runs import Repeat, Runs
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
from qsabench.stats.verdict import is_far_past, judge_unpaired

DEFAULT_THRESHOLD = 10.0
_LARGE_CHANGE = 0.1
_UNCOMPARABLE_MODES = {"settings.cache", "settings.sustain"}
_ONLY_SELF = (
    "these trials have no candidate, so only their times can be gated, and those vary with the machine. Add "
    "--absolute PERCENT for runs with one device, clock and cache mode, or use `qsabench gate`."
)


@dataclass(frozen=True)
class Rules(Waivers):
    """What `compare` fails. `threshold` bounds a speedup's fall and `absolute` a time's rise, in percent."""

    gate: bool = False
    threshold: float = DEFAULT_THRESHOLD
    absolute: float | None = None


def compare(base: Runs, head: Runs, rules: Rules) -> Comparison:
    differences = environment_changes(base.first.environment, head.first.environment)
    differences += _method_changes(base, head)
    one_device = same_device(base.first.environment, head.first.environment)
    one_mode = not any(change.field in _UNCOMPARABLE_MODES for change in differences)
    like_runs = one_device and one_mode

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
            fault = _other_outputs(base.repeats[identifier], head.repeats[identifier], one_device)
            pair = _on_one_clock(before, after, base.first.method)
            rows.append(_matched_row(*pair, rules, like_runs, fault))
        elif row := unmatched_row(before, after, rules):
            rows.append(row)
        else:
            skipped.append(identifier)

    unfinished = next((side.name for side in (head, base) if not side.complete), None)
    failure = unfinished and f"{unfinished} is incomplete. Finish it with --resume."
    passed = not failure and not any(row.fails for row in rows)
    problem = nothing_matched(rows)
    compared = [row for row in rows if row.absolute_change_pct is not None and row.verdict != "changed"]
    by_time = like_runs and rules.absolute is not None and any(map(_has_one_clock, compared))
    only_self = {head.trials[row.id].variant for row in compared} == {SELF}
    answered = failure or any(row.fails and row.verdict != "unchecked" for row in rows)
    if rules.gate and only_self and not by_time and not answered:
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
    """Both trials by one clock: the queued one, where different clocks decided them and both have it."""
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


def _matched_row(base: Trial, head: Trial, rules: Rules, like_runs: bool, fault: str | None) -> Row:
    """The row of a trial that is `ok` on both sides. `fault` says how its outputs differ, if they do."""
    base_ms, head_ms = (trial.candidate and trial.candidate.mean_ms for trial in (base, head))
    assert base_ms and head_ms
    rise = 100 * (head_ms / base_ms - 1)
    times_compare = like_runs and base.clock == head.clock
    fields = _by_time(rise, rules, times_compare) if head.variant == SELF else _by_speedup(base, head, rules)
    if not have_same_inputs(base, head):
        fields |= changed_inputs(base, head, rules)
    elif fault:
        fields |= {"verdict": "failed", "fails": True, "reason": fault}
    elif (
        fields["verdict"] != "slower"
        and times_compare
        and rules.absolute is not None
        and rise > rules.absolute
    ):
        reason = f"Its time rose by {rise:.1f}%, past --absolute {rules.absolute:g}."
        fields = {"verdict": "slower", "fails": True, "change_pct": rise, "reason": reason}
    return Row(
        id=head.id,
        group=head.group,
        absolute_change_pct=rise,
        base=Figures.of(base),
        head=Figures.of(head),
        **fields,
    )


def _by_speedup(base: Trial, head: Trial, rules: Rules) -> dict[str, Any]:
    before, after = stored_estimate(base), stored_estimate(head)
    assert before and after
    gain = Estimate(
        after.log_speedup - before.log_speedup, after.low - before.high, after.high - before.low, 2
    )
    change, interval = percent_change(gain)
    verdict, reason = judge_unpaired(gain, rules.threshold), None
    if verdict == "slower":
        reason = f"Its speedup fell from {before.speedup:.3g}x to {after.speedup:.3g}x."
    elif verdict == "inconclusive" and (undecided := undecided_reason(change, rules.threshold, rules)):
        reason = f"{undecided} Add more runs."
    return {
        "verdict": verdict,
        "fails": bool(reason),
        "reason": reason,
        "change_pct": change,
        "change_ci": interval,
    }


def _by_time(rise: float, rules: Rules, times_compare: bool) -> dict[str, Any]:
    """The fields of a trial without a candidate, whose speedup is always 1.

    The machine may have moved its time, so only a change far past the threshold is the code's.
    """
    if not times_compare:
        why = (
            "It has no candidate, and the times of these runs are not comparable, so its speed is unchecked."
        )
        advice = "" if rules.allow_base_failure else " To pass it all the same, use --allow-base-failure."
        return {"verdict": "unchecked", "fails": not rules.allow_base_failure, "reason": why + advice}
    gain = 100 * (1 / (1 + rise / 100) - 1)
    verdict = "inconclusive"
    reason: str | None = None
    if max(rise, gain) <= rules.threshold:
        verdict = "same"
    elif is_far_past(gain, rules.threshold):
        verdict = "faster"
    elif is_far_past(rise, rules.threshold) and rules.absolute is None:
        verdict, reason = "slower", f"It has no candidate, and its time rose by {rise:.1f}%."
    elif rules.strict:
        reason = "It is inconclusive, which --strict does not pass. Use `qsabench gate`."
    return {"verdict": verdict, "fails": bool(reason), "reason": reason, "change_pct": rise}


def _other_outputs(base: list[Repeat], head: list[Repeat], one_device: bool) -> str | None:
    """How the outputs differ by more than rounding, in any two runs with the same inputs."""
    pairs = [(ours, theirs) for ours in base for theirs in head if have_same_inputs(ours.trial, theirs.trial)]
    # The seed also draws weights that are not among the inputs.
    for ours, theirs in [pair for pair in pairs if pair[0].seed == pair[1].seed] or pairs:
        for side in SIDES:
            if fault := output_fault(getattr(ours.trial, side), getattr(theirs.trial, side), one_device):
                cause = "" if ours.seed == theirs.seed else " The runs differ in --seed."
                return f"The outputs of its {side} changed: {fault}.{cause}"
    return None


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
