"""A tuning or an audit as a report: its trials, seen as picks for shapes."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

from qsabench.report.model import VERDICT_COLUMNS, Column, Remark, Report, ReportRow, ReportSection, grouped
from qsabench.report.of_result import RATES
from qsabench.report.words import counted
from qsabench.result.ids import label
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.result.tuning import Contest, Tuning, contest_of, entry_loses

_PICK = [Column("pick"), Column("ties")]
_GAIN = [Column("speedup"), *VERDICT_COLUMNS]
_COLUMNS = [*_PICK, Column("time"), *(Column(rate, drop_priority=4) for rate in RATES), *_GAIN]
_AUDIT_COLUMNS = [*_PICK, Column("entry"), Column("time"), *_GAIN]
_MOST_CONFIGS_LISTED = 40


def report_of_tuning(as_run: Report, result: Result, tuning: Tuning) -> Report:
    """`as_run` is the ordinary report of `result`, whose rows gain the tuner's picks."""
    rows = {row.id: row for row in as_run.rows()}
    contests = {trial.id: contest for trial in result.trials if (contest := contest_of(trial))}
    axes = list(dict.fromkeys(key for trial in result.trials for key in trial.params))
    shown = [
        _row(_with_axis_columns(rows[each.id], each, axes), each, contests.get(each.id), tuning)
        for each in result.trials
    ]
    heading, others = (axes or ["shape"])[0], [Column(_title(axis)) for axis in axes[1:]]
    picks = Counter(each.pick for each in contests.values() if each.pick is not None)
    legend = (
        f"ties = configs as good as the best, within {result.threshold:g}% or the noise. speedup = "
        f"{'entry' if tuning.audit else 'control'} / pick, on fresh samples, with its 95% interval."
    )
    conclusion = f"{counted(picks.total(), 'shape')} tuned for {tuning.platform}, with "
    conclusion += f"{len(picks):,} of {counted(len(tuning.configs), 'config')}."
    sections = [ReportSection("", heading, others + _COLUMNS, shown)]
    notes = [note for note in as_run.notes if not (tuning.audit and note.startswith("Control"))]
    if tuning.audit:
        losers = [row for row in shown if row.word == "loses"]
        broken = [row for row in shown if row.ratio is None]
        parts = {
            "Not beaten": [row for row in shown if row.ratio is not None and row.word != "loses"],
            "The entry loses": losers,
            "Could not be measured": broken,
        }
        sections = [
            ReportSection(title, heading, others + _AUDIT_COLUMNS, rows) for title, rows in parts.items()
        ]
        notes.append(f"Audit of {tuning.audit}, platform {tuning.platform}.")
        if tuning.unused:
            notes.append(f"Unused fields: {', '.join(tuning.unused)}.")
        keys = dict.fromkeys(row.values["entry"] for row in losers)
        conclusion = f"The table loses at {len(losers):,} of {counted(len(shown), 'shape')}"
        conclusion += f". The entries: {', '.join(keys)}." if keys else "."
        if broken:
            conclusion += f" {counted(len(broken), 'shape')} could not be measured."
    notes += _legend_of_picks(picks, tuning)
    return replace(
        as_run,
        notes=notes,
        sections=sections,
        legend=legend,
        conclusion=conclusion,
        warnings=[*_rejections(contests, tuning), *as_run.warnings],
    )


def _with_axis_columns(row: ReportRow, trial: Trial, axes: list[str]) -> ReportRow:
    """The first axis is the label, and each of the others has a column."""
    first, *rest = [label(trial.params.get(axis, "")) for axis in axes] or [trial.group]
    cells = dict(zip(map(_title, axes[1:]), rest, strict=True))
    return replace(row, label=first, cells={**row.cells, **cells})


def _title(axis: str) -> str:
    return f"{axis}=" if any(axis == column.title for column in _AUDIT_COLUMNS) else axis


def _row(row: ReportRow, trial: Trial, contest: Contest | None, tuning: Tuning) -> ReportRow:
    if contest is None or contest.pick is None:
        return row
    cells = {**row.cells, "pick": f"#{contest.pick}", "ties": str(len(contest.ties))}
    pick = _config(tuning, contest.pick)
    values = {**row.values, "key": contest.key, "pick": pick, "ties": len(contest.ties)}
    if contest.entry:
        cells["entry"], values["entry"] = row.cells["control"], contest.entry.key
    if entry_loses(trial, tuning):
        cells["verdict"] = "loses"
        row = replace(row, word="loses", outcome="failure")
    return replace(row, cells=cells, values=values)


def _legend_of_picks(picks: Counter[int], tuning: Tuning) -> list[str]:
    listed = {
        number: _fields(tuning, number) for number, _ in sorted(picks.most_common(_MOST_CONFIGS_LISTED))
    }
    every = list(listed.values())
    shared = [field for field in every[0] if all(field in each for each in every)] if len(every) > 1 else []
    lines = [f"All picks: {' '.join(shared)}"] if shared else []
    for number, fields in listed.items():
        own = " ".join(field for field in fields if field not in shared)
        lines.append(f"#{number} ({counted(picks[number], 'shape')}): {own}")
    return lines


def _rejections(contests: dict[str, Contest], tuning: Tuning) -> list[Remark]:
    """A warning for each config that failed. Skipping a shape is intended, so it gets none."""
    found = [(name, each) for name, contest in contests.items() for each in contest.rejected]
    # The details differ from shape to shape, so only the first error is shown.
    errors = {(each.config, each.status): each.error for _, each in reversed(found)}
    messages = {
        (number, status): f"Config #{number} ({_config(tuning, number)}) was left out: {error}"
        for (number, status), error in errors.items()
    }
    return grouped(
        (each.status, messages[each.config, each.status], name)
        for name, each in found
        if each.status != "skipped"
    )


def _config(tuning: Tuning, number: int) -> str:
    return " ".join(_fields(tuning, number))


def _fields(tuning: Tuning, number: int) -> list[str]:
    fields: dict[str, Any] = tuning.configs[number] if 0 <= number < len(tuning.configs) else {}
    compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
    return [f"{name}={compact.encode(value)}" for name, value in fields.items()]
