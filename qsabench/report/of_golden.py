"""A check of golden records, or their recording, as a report."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from qsabench.jobs.golden.verdict import Checked, RecordVerdict
from qsabench.report.model import Column, Report, ReportRow, ReportSection
from qsabench.report.words import counted
from qsabench.result.trial import Trial
from qsabench.result.warnings import listed

_MOST_LISTED = 5


def report_of_check(checked: Checked, file: Path) -> Report:
    verdicts, kinds, notes = checked.verdicts, checked.by_kind(), _notes(checked)
    document = {
        "passed": checked.passed,
        "device": checked.device,
        "other_devices": checked.other_devices,
        "stray_lines": checked.stray_lines,
        "unrecorded": checked.unrecorded,
        "notes": notes,
        "summary": {kind: {"match": n, "total": total} for kind, (n, total) in kinds.items()},
        "records": [asdict(each) | {"fields_match": each.fields_match} for each in verdicts],
    }
    columns = [Column("fields", "word"), Column("hashes"), Column("verdict", "word")]
    by_kind = [
        ReportRow(kind, "", kind, "", {"match": f"{n:,}", "differ": f"{total - n:,}"}, {})
        for kind, (n, total) in kinds.items()
    ]
    summary = ReportSection("Hashes by kind", "array", [Column("match"), Column("differ")], by_kind)
    passed, fields = sum(each.passed for each in verdicts), sum(each.fields_match for each in verdicts)
    hashes = [same for each in verdicts for same in each.hashes_match]
    return Report(
        saved=json.dumps(document, indent=1).encode() + b"\n",
        title=f"Golden check of {file.name}",
        hardware=checked.device,
        notes=notes,
        sections=[ReportSection("", "record", columns, list(map(_row, verdicts)))],
        listings=[summary] if by_kind else [],
        conclusion=f"{'Passed' if checked.passed else 'FAILED'}: {passed:,} of "
        f"{counted(len(verdicts), 'record')} matched (fields in {fields:,}; "
        f"hashes {sum(hashes):,} of {len(hashes):,}).",
    )


def report_of_recording(written: int, left_out: Sequence[Trial], device: str, out: Path) -> Report:
    rows = [
        ReportRow(
            t.id, t.group, t.id, t.status, {"verdict": t.status}, {}, message=t.error, detail=t.error_detail
        )
        for t in left_out
    ]
    saved = f"Saved {counted(written, 'record')} in {out}"
    return Report(
        saved=b"",
        title="Golden records",
        hardware=device,
        sections=[ReportSection("Not recorded", "trial", [Column("verdict", "word")], rows)],
        conclusion=saved if written else f"No trial gave a record, so {out} was not written.",
    )


def _notes(checked: Checked) -> list[str]:
    notes = []
    if checked.stray_lines:
        notes.append(f"Skipped {counted(checked.stray_lines, 'stray line')} that did not begin with {{.")
    if checked.other_devices:
        notes.append(
            f"The records come from another device: {listed(checked.other_devices)}. Correct code can "
            "differ between devices in the last bits of floats."
        )
    if checked.unrecorded:
        notes.append(
            f"Not checked, for want of a record: {listed(checked.unrecorded)}. If a line was deleted or a "
            "trial added, record again."
        )
    return notes


def _row(verdict: RecordVerdict) -> ReportRow:
    name, word = verdict.kernel, "same" if verdict.passed else "error" if verdict.error else "mismatch"
    cells, problems = {"verdict": word}, []
    if not verdict.error:
        cells["fields"] = "ok" if verdict.fields_match else "DIFFER"
        cells["hashes"] = f"{sum(verdict.hashes_match)}/{len(verdict.hashes_match)}"
        if wrong := [
            each for each, same in zip(verdict.names, verdict.hashes_match, strict=True) if not same
        ]:
            problems.append(f"Other bits in {listed(wrong, _MOST_LISTED)}.")
    for each in verdict.differences:
        problems.append(f"{each.field:.60}: recorded {_short(each.recorded)}, found {_short(each.found)}")
    message = verdict.error or listed(problems, _MOST_LISTED, "\n") or None
    values = {"id": name, **cells, "message": message}
    return ReportRow(
        name, "golden", name, word, cells, values, "passed" if verdict.passed else "failure", message
    )


def _short(text: str) -> str:
    """Enough of a digest or a long value to tell it from another."""
    return re.sub(r"(.{40}).{4,}", r"\1...", text)
