"""A report to paste into a pull request."""

import html
import re
from collections.abc import Iterable, Iterator

from qsabench.report.model import Report, ReportSection
from qsabench.report.text import one_line, printable

# What Markdown or GitHub would act on. An underscore inside a word is plain text.
_MARKUP = re.compile(r"[\\`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+](?: |-|$)))(.)")
_MENTION = re.compile(r"@(?=\w)|:(?=//)|(?<=www)\.")
_SAFE_AS_CODE = re.compile(r"[^`|<>&\\]+")


def render_within(report: Report, most_bytes: int) -> str:
    """The report, with rows left out until it fits in `most_bytes`."""
    for most_rows in (None, 1000, 100, 10, 1):
        if len(text := render(report, most_rows).encode()) <= most_bytes:
            break
    return text[:most_bytes].decode(errors="ignore")


def render(report: Report, most_rows: int | None = None) -> str:
    """`most_rows` limits the tables, the rows in each, and the messages. Failing rows are kept first."""
    lines = [f"**{_text(report.title)}**: {_text(report.conclusion)}", "", _text(report.hardware), ""]
    if report.subject:
        lines += [_text(report.subject), ""]
    if report.failure:
        lines += [f"**{_text(report.failure)}**", ""]
    tables = report.tables()
    if most_rows and len(tables) > most_rows:
        lines += [f"{len(tables) - most_rows:,} tables are left out.", ""]
        tables = sorted(tables, key=lambda each: all(row.tone != "bad" for row in each.rows))[:most_rows]
    for section in tables:
        if section.title:
            lines += [f"**{_text(section.title)}**", ""]
        lines += [*_table(section, most_rows), ""]
    lines += [f"<sub>{_text(report.legend)}</sub>", ""]
    for section in report.listings[:most_rows]:
        lines += _details(section.title, list(_table(section, most_rows)))
    for remark in report.messages()[:most_rows]:
        body = "\n".join(filter(None, (remark.message, remark.detail, remark.command)))
        lines += _details(f"{remark.word}: {remark.who}", [f"<pre>{_html(printable(body))}</pre>"])
    if report.warnings:
        items = [f"{each.message} ({each.who})" if each.ids else each.message for each in report.warnings]
        lines += _details(f"Warnings: {len(items)}", [f"- {_text(item)}" for item in items[:most_rows]])
    facts = [*report.notes, *(f"{name}: {value}" for name, value in report.environment.items())]
    lines += _details("Inputs and environment", [f"- {_text(fact)}" for fact in facts])
    return "\n".join(lines)


def _table(section: ReportSection, most_rows: int | None) -> Iterator[str]:
    columns = [column for column in section.columns if column.kind in ("number", "word")]
    yield _line(map(_text, [section.heading, *(column.title for column in columns)]))
    yield _line([":--", *("--:" if column.kind == "number" else ":--" for column in columns)])
    rows = section.rows
    if most_rows and len(rows) > most_rows:
        rows = sorted(rows, key=lambda row: row.tone != "bad")[:most_rows]
    for row in rows:
        cells = {column.title: _text(row.cells.get(column.title, "")) for column in columns}
        if row.tone in ("good", "bad") and "verdict" in cells:
            cells["verdict"] = f"**{cells['verdict']}**"
        # The whole id, so that a reader can paste it into --filter. A sweep's would be too long.
        yield _line([_name(row.label if "rank" in cells else row.id), *cells.values()])
    if len(rows) < len(section.rows):
        yield f"\n{len(section.rows) - len(rows):,} more rows are left out."


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _details(summary: str, body: list[str]) -> list[str]:
    return ["<details>", f"<summary>{_html(one_line(summary))}</summary>", "", *body, "", "</details>", ""]


def _name(text: str) -> str:
    return f"`{one_line(text)}`" if _SAFE_AS_CODE.fullmatch(one_line(text)) else _text(text)


def _text(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], one_line(text).strip())
    escaped = _LIST_MARK.sub(r"\1\\\2", escaped)
    # An empty comment shows nothing, and keeps GitHub from making a link or notifying somebody.
    return _MENTION.sub(lambda match: match[0] + "<!-- -->", _html(escaped))


def _html(text: str) -> str:
    return html.escape(text, quote=False).replace("|", "&#124;")
