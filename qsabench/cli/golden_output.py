"""What `qsabench golden` shows."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from rich.cells import cell_len, chop_cells
from rich.text import Text

from qsabench.jobs.golden.record import Recorded
from qsabench.jobs.golden.trials import problem_of
from qsabench.jobs.golden.verdict import Checked, RecordVerdict
from qsabench.report.terminal import wrapped
from qsabench.report.text import one_line
from qsabench.report.words import counted

# Room for the columns of fields and hashes.
_FIGURES = 20
_MOST_LISTED = 5
_LONGEST_VALUE = 60


def to_json(checked: Checked) -> str:
    records = [asdict(each) | {"fields_match": each.fields_match} for each in checked.verdicts]
    document = {
        "passed": checked.passed,
        "device": checked.device,
        "other_devices": checked.other_devices,
        "stray_lines": checked.stray_lines,
        "notes": notes(checked),
        "summary": {kind: {"match": n, "total": total} for kind, (n, total) in checked.by_kind().items()},
        "records": records,
    }
    return json.dumps(document, indent=1)


def notes(checked: Checked) -> list[str]:
    said = []
    if checked.stray_lines:
        said.append(f"Skipped {counted(checked.stray_lines, 'stray line')} that did not begin with {{.")
    if checked.other_devices:
        said.append(
            f"The records come from another device: {_listed(checked.other_devices)}. This is "
            f"{checked.device}. Correct code can differ between devices in the last bits of floats."
        )
    return said


def table(checked: Checked, width: int) -> Text:
    verdicts, kinds = checked.verdicts, checked.by_kind()
    column = min(
        max(len("record"), *(cell_len(one_line(each.kernel)) for each in verdicts)), width - _FIGURES
    )
    lines = [*_row("record", column, "fields  hashes", width, "dim")]
    for verdict in verdicts:
        lines += _verdict(verdict, column, width)

    column = min(max([len("array"), *(cell_len(one_line(kind)) for kind in kinds)]), width - _FIGURES)
    lines += [Text(), *_row("array", column, " match  differ", width, "dim")]
    for kind, (matching, total) in kinds.items():
        lines += _row(kind, column, f"{matching:>6,}  {total - matching:>6,}", width)
    lines.append(Text())
    for note in notes(checked):
        lines += wrapped(note, width)
    failed, count = sum(not each.passed for each in verdicts), len(verdicts)
    conclusion = (
        f"{'FAILED' if failed else 'Passed'}: {count - failed:,} of {counted(count, 'record')} matched "
        f"(fields in {sum(each.fields_match for each in verdicts):,}; "
        f"hashes {sum(n for n, _ in kinds.values()):,} of {sum(n for _, n in kinds.values()):,})."
    )
    return Text("\n").join([*lines, *wrapped(conclusion, width, style="bold")])


def recorded(done: Recorded, out: Path, width: int) -> Text:
    by_problem, lines = defaultdict(list), []
    for trial in done.left_out:
        by_problem[problem_of(trial)].append(trial.id)
    for problem, ids in by_problem.items():
        lines += [
            *wrapped(f"Not recorded: {_listed(ids)}", width, style="bold"),
            *wrapped(problem, width, "  "),
        ]
    if done.written:
        lines += wrapped(f"Saved {counted(done.written, 'record')} from {done.device} in {out}", width)
    else:
        lines += wrapped(f"No trial gave a record, so {out} was not written.", width)
    return Text("\n").join(lines)


def _verdict(verdict: RecordVerdict, column: int, width: int) -> Iterator[Text]:
    wrong = [name for name, same in zip(verdict.names, verdict.hashes_match, strict=True) if not same]
    fields = "-" if verdict.error else "ok" if verdict.fields_match else "DIFFER"
    hashes = "not run" if verdict.error else f"{sum(verdict.hashes_match)}/{len(verdict.hashes_match)}"
    figures, details = f"{fields:<6}  {hashes}", [verdict.error] if verdict.error else []
    if wrong and not verdict.error:
        remark = f"DIFFER: {_listed(wrong)}"
        if column + cell_len(f"  {figures} {remark}") <= width:
            figures += f" {remark}"
        else:
            details.append(remark)
    details += [
        f"{_short(each.field)}: recorded {_short(each.recorded)}, found {_short(each.found)}"
        for each in verdict.differences[:_MOST_LISTED]
    ]
    if len(verdict.differences) > _MOST_LISTED:
        details.append("(--format json has the other fields that differ.)")
    yield from _row(verdict.kernel, column, figures, width, "" if verdict.passed else "red")
    for detail in details:
        yield from wrapped(detail, width, "  ")


def _row(label: str, column: int, figures: str, width: int, style: str = "") -> Iterator[Text]:
    """A label that is wider than its column goes above the figures."""
    label = one_line(label)
    if cell_len(label) > column:
        yield from (Text(part, style) for part in chop_cells(label, width))
        label = ""
    yield Text(f"{label}{' ' * (column - cell_len(label))}  {figures}", style)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(one_line(name) for name in names[:_MOST_LISTED]) + more


def _short(text: str) -> str:
    text = re.sub(r'^"([0-9a-f]{12})[0-9a-f]{52}"$', r'"\1..."', text)
    return one_line(text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "...")
