"""A comparison or a gate as a report."""

import re
import shlex

from qsabench.report import words
from qsabench.report.model import (
    VERDICT_COLUMNS,
    Column,
    Remark,
    Report,
    ReportRow,
    ReportSection,
    warnings_once,
)
from qsabench.result.comparison import Comparison, Figures, Row

_CHANGE = [Column("base"), Column("head"), Column("change"), *VERDICT_COLUMNS]
_PAIRED = [Column("arm", "word", drop_priority=1), *_CHANGE, Column("error", drop_priority=4)]
_UNPAIRED = [*_CHANGE, Column("time", drop_priority=1), Column("time change"), Column("error")]
_NOT_RUN = Figures(status="skipped")
_MOST_CHANGES_SHOWN = 12
_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


def report_of_comparison(comparison: Comparison) -> Report:
    rows, threshold = comparison.rows, comparison.threshold
    if comparison.paired:
        method = "Paired: both ran live, taking turns, in fresh pairs of processes."
        legend = "change = the head's time against the base's, for the arm shown, with its 95% interval"
        errors = (
            "head = the base's median with that change. error = relative RMSE against the base's outputs."
        )
    else:
        method = (
            "Unpaired: these are separate runs, which is weak evidence. `qsabench gate` interleaves them."
        )
        legend = "base, head = speedups. change = base / head - 1, with both intervals"
        errors = "time = the head's candidate. error = relative RMSE against the control."
    notes = [method]
    notes += [
        _DIGEST.sub(r"\1", f"Differs in {change}")
        for change in comparison.environment_changes[:_MOST_CHANGES_SHOWN]
    ]
    if (more := len(comparison.environment_changes) - _MOST_CHANGES_SHOWN) > 0:
        notes.append(f"And in {more} more fields, which --format json lists.")
    if comparison.skipped:
        notes.append(f"Not run on either side: {Remark('', '', comparison.skipped).who}.")

    conclusion = words.tally(row.verdict for row in rows)
    if comparison.gated and not comparison.problem:
        conclusion = f"The gate {'passed' if comparison.passed else 'FAILED'}. {conclusion}"
    columns = _PAIRED if comparison.paired else _UNPAIRED
    facts = {"command": shlex.join(comparison.command), "created": comparison.created}
    return Report(
        saved=comparison,
        title="gate" if comparison.paired else "compare (unpaired)",
        subject=f"Base: {comparison.base}. Head: {comparison.head}.",
        hardware=words.hardware(
            comparison.environment, (row.head.clock for row in rows if row.head and row.head.clock)
        ),
        notes=notes,
        sections=[ReportSection("", "trial", columns, [_row(row, comparison.paired) for row in rows])],
        legend=f"{legend}; positive is worse, and the threshold is {threshold:g}%. {errors}",
        conclusion=conclusion,
        warnings=warnings_once(comparison.warnings, {row.id: row.warnings for row in rows}),
        environment={key: value for key, value in facts.items() if value}
        | words.listing(comparison.environment),
        threshold=threshold,
        ratio_label=f"the head's {'speed' if comparison.paired else 'speedup'} over the base's",
        series_labels=("pair of processes", "change, %"),
        failure=comparison.failure or (comparison.problem and f"No answer: {comparison.problem}"),
    )


def _row(row: Row, paired: bool) -> ReportRow:
    base, head = row.base or _NOT_RUN, row.head or _NOT_RUN
    errors = [words.error(side.relative_rmse, side.equal_fraction) for side in (base, head)]
    cells = {"change": words.change(row.change_pct, row.change_ci), "verdict": row.verdict}
    if paired and (arm := row.arms.get(row.arm) if row.arm else None):
        # On a busy machine the head's own median can contradict the change, which is from paired samples.
        head_ms = arm.base_ms / _ratio(arm.change_pct)
        cells |= {"base": words.duration(arm.base_ms), "head": words.duration(head_ms)}
        cells |= {"arm": str(row.arm) if len(row.arms) > 1 else "", "error": errors[1]}
    elif not paired:
        cells |= {"base": words.speedup(base.speedup, None), "head": words.speedup(head.speedup, None)}
        cells["time"] = words.duration(head.candidate_ms)
        cells["time change"] = words.change(row.absolute_change_pct)
        cells["error"] = "->".join(errors) if all(errors) and errors[0] != errors[1] else errors[1]

    low, high = row.change_ci or (None, None)
    values: dict[str, object] = {"id": row.id, "verdict": row.verdict, "fails": row.fails}
    values |= {"change_pct": row.change_pct, "change_low_pct": low, "change_high_pct": high}
    values["absolute_change_pct"] = row.absolute_change_pct
    for name, side in (("base", row.base), ("head", row.head)):
        values |= {
            f"{name}_{key}": getattr(side, key, None) for key in Figures.model_fields if key != "speedup_ci"
        }
    values |= {"arm": row.arm, "reason": row.reason}
    return ReportRow(
        id=row.id,
        group=row.group,
        label=row.id,
        word=row.verdict,
        cells=cells,
        values=values,
        outcome="failure"
        if row.fails
        else "skipped"
        if row.verdict in ("changed", "missing", "unchecked")
        else "passed",
        message=row.reason,
        ratio=None if row.change_pct is None else _ratio(row.change_pct),
        interval=row.change_ci and (_ratio(row.change_ci[1]), _ratio(row.change_ci[0])),
        time_ms=head.candidate_ms or head.control_ms,
        series={
            side: (range(1, len(arm.pair_changes_pct) + 1), arm.pair_changes_pct)
            for side, arm in row.arms.items()
        },
    )


def _ratio(change_pct: float) -> float:
    return 1 / max(1 + change_pct / 100, 1e-9)
