"""A report for a terminal or a pipe. Colour only repeats what the words say."""

import math
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.text import Text

from qsabench.report.labels import without_names
from qsabench.report.model import Column, Report, ReportRow, ReportSection
from qsabench.report.text import one_line, printable
from qsabench.stats.verdict import log_threshold

WIDTH = 80
_WIDEST = 120
_STYLES = {"good": "green", "bad": "red", "unsure": "yellow", "plain": ""}
# An interval is drawn with this many characters on each side of the "no change" mark.
_HALF_WIDTH = 4
_BAR_WIDTH = 8
# In longer labels, the names of the parameters move to the heading.
_SHORT_LABEL = 34
_LEAST_FOR_FIGURES = 28
# Where a table is split, these are in its first part.
_FIRST = ("speedup", "change", "verdict")
_MOST_MESSAGE_LINES = 12
_MOST_MESSAGES = 50


def width_of(stream: TextIO) -> int:
    return max(40, min(shutil.get_terminal_size().columns, _WIDEST)) if stream.isatty() else WIDTH


def render_for_stdout(report: Report) -> Text:
    return render(report, width_of(sys.stdout))


def render(report: Report, width: int = WIDTH) -> Text:
    lines = [*wrapped(f"{report.title} · {report.hardware}", width, style="bold")]
    for note in (report.subject, *report.notes):
        lines += wrapped(note, width)
    tables = report.tables()
    for section in tables:
        lines.append(Text())
        if section.title:
            lines += wrapped(section.title, width, style="bold")
        lines += _table(section, report.threshold, width)
    if any(row.is_drawn or row.word == "ok" or row.time_ms for section in tables for row in section.rows):
        lines += [Text(), *wrapped(report.legend, width, style="dim")]
    for section in report.listings:
        lines += [Text(), *wrapped(section.title, width, style="bold"), *_table(section, 0, width)]

    messages = report.messages()
    for remark in messages[:_MOST_MESSAGES]:
        lines += [Text(), *wrapped(f"{remark.word}: {remark.who}", width, style="bold")]
        body = [*wrapped(remark.message, width, "  "), *wrapped(remark.detail or "", width, "    ", "dim")]
        lines += body[:_MOST_MESSAGE_LINES]
        if len(body) > _MOST_MESSAGE_LINES:
            lines.append(Text("  (--format json has the rest.)", "dim"))
        if remark.command:
            # On one line however long, so that it can be copied.
            lines.append(Text(f"  {one_line(remark.command)}"))
    if len(messages) > _MOST_MESSAGES:
        lines += [Text(), Text(f"--format csv has the other {len(messages) - _MOST_MESSAGES:,} messages.")]
    lines += [Text(), *wrapped(report.conclusion, width), *wrapped(report.failure or "", width, style="bold")]
    return Text("\n").join(lines)


def wrapped(text: str, width: int, indent: str = "", style: str = "") -> Iterator[Text]:
    for paragraph in printable(text).splitlines():
        wrapper = textwrap.TextWrapper(width, indent, indent or "  ", break_on_hyphens=False)
        for line in wrapper.wrap(paragraph):
            # textwrap counts characters, and some take two cells.
            for piece in chop_cells(line, width):
                yield Text(piece, style)


def _table(section: ReportSection, threshold: float, width: int) -> Iterator[Text]:
    """A row takes one line. Columns that do not fit, and may not be dropped, follow in a second table."""
    scale = max(
        [2 * log_threshold(threshold), 1e-6, *(abs(math.log(row.ratio or 1)) * 1.1 for row in section.rows)]
    )
    cells = {column: [_cell(row, column, scale) for row in section.rows] for column in section.columns}
    widths = {column: max(map(cell_len, [column.title, *texts])) for column, texts in cells.items()}
    heading, labels = one_line(section.heading), [one_line(row.label) for row in section.rows]
    needed = sum(size + 1 for column, size in widths.items() if not column.drop_priority)
    if max(map(cell_len, labels)) > min(width - needed, max(_SHORT_LABEL, section.label_room)):
        shared, heading, labels = without_names(heading, labels)
        yield from wrapped(shared, width, style="dim")

    # A label that would leave no room for figures gets a line of its own.
    longest = section.label_room or width - _LEAST_FOR_FIGURES
    sizes = [size for size in map(cell_len, labels) if size <= longest]
    label_width = max(2, cell_len(heading.partition(" ")[0]), *sizes)
    parts, gap = _fitting(widths, label_width, width)
    if cell_len(heading) + max(sum(widths[each] + len(gap) for each in part) for part in parts) <= width:
        label_width = max(label_width, cell_len(heading))

    def line(label: str, texts: dict[Column, str], style: str, tone: str) -> Iterator[Text]:
        if cell_len(label) > label_width:
            yield from wrapped(label, width, style=style)
            label = ""
        text = Text(label + " " * (label_width - cell_len(label)), style)
        for column, cell in texts.items():
            padded = cell.rjust(widths[column]) if column.kind == "number" else cell.ljust(widths[column])
            text.append(gap + padded, tone if column.kind == "interval" or column.title == "verdict" else "")
        text.rstrip()
        yield text

    for number, columns in enumerate(parts):
        if number:
            yield Text()
        yield from line(heading, {column: column.title for column in columns}, "dim", "")
        for index, row in enumerate(section.rows):
            texts = {column: cells[column][index] for column in columns}
            if not number or any(texts.values()):
                yield from line(labels[index], texts, "", _STYLES[row.tone])


def _fitting(widths: dict[Column, int], label_width: int, width: int) -> tuple[list[list[Column]], str]:
    """The columns of each table, and the gap between them."""
    columns = list(widths)
    while True:
        for gap in ("  ", " "):
            if label_width + sum(widths[column] + len(gap) for column in columns) <= width:
                return [columns], gap
        dropped = max(columns, key=lambda column: column.drop_priority)
        if not dropped.drop_priority:
            break
        columns.remove(dropped)
    # A second table has room for the figures that were dropped.
    parts, used = [list[Column]()], label_width
    columns = [column for column in widths if column in columns or column.drop_priority == 1]
    for column in sorted(columns, key=lambda column: column.title not in _FIRST):
        if parts[-1] and used + widths[column] + 1 > width:
            parts.append([])
            used = label_width
        parts[-1].append(column)
        used += widths[column] + 1
    return [sorted(part, key=columns.index) for part in parts], " "


def _cell(row: ReportRow, column: Column, scale: float) -> str:
    if column.kind == "bar":
        return "█" * round((row.bar or 0) * _BAR_WIDTH)
    return _interval_bar(row, scale) if column.kind == "interval" else row.cells.get(column.title, "")


def _interval_bar(row: ReportRow, scale: float) -> str:
    """The interval on a log scale, slower to the left."""
    if row.ratio is None:
        return ""

    def place(ratio: float) -> int:
        return _HALF_WIDTH + max(-_HALF_WIDTH, min(_HALF_WIDTH, round(math.log(ratio) / scale * _HALF_WIDTH)))

    low, high = map(place, row.interval) if row.interval else (0, 2 * _HALF_WIDTH)
    marks = ["─" if low <= at <= high else " " for at in range(2 * _HALF_WIDTH + 1)]
    marks[_HALF_WIDTH] = "┼" if low <= _HALF_WIDTH <= high else "│"
    marks[place(row.ratio)] = "●"
    return "".join(marks)
