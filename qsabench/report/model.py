"""The table that every format is drawn from. Its strings are plain text: each format escapes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from qsabench.result.trial import Caution
from qsabench.result.warnings import merge_key, merged_message
from qsabench.result.write import Saved

Outcome = Literal["passed", "failure", "error", "skipped"]
Tone = Literal["good", "bad", "plain", "unsure"]

# When more untimed rows than this have the same message, it is shown once with a count in their place.
_MOST_ALIKE = 3
_NAMES_LISTED = 3
_TONES: dict[str, Tone] = {"faster": "good", "ok": "good", "same": "plain", "slower": "bad"}
_TONES |= dict.fromkeys(("new", "steady"), "plain")
_TONES |= dict.fromkeys(("mismatch", "invalid", "error", "failed", "missing", "unchecked"), "bad")


@dataclass(frozen=True)
class Column:
    """A narrow terminal drops the column with the highest `drop_priority` first, and never one with 0."""

    title: str
    kind: Literal["number", "word", "interval", "bar"] = "number"
    drop_priority: int = 0


# Every kind of report draws a row's interval, and then gives its verdict.
VERDICT_COLUMNS = (Column("slow|fast", "interval", drop_priority=3), Column("verdict", "word"))


@dataclass(frozen=True)
class ReportRow:
    """One trial. `word` is its verdict, or its status if it has none. `ratio` is above 1 if it is faster.

    `cells` has the text for each column's title, and `values` the exact figures for CSV. `series` has the
    points (x, y) to plot in run order, and `coordinates` the row's place in a heat map. `bar` is the length
    of its bar, from 0 to 1. `command` shows the row's failure again.
    """

    id: str
    group: str
    label: str
    word: str
    cells: Mapping[str, str]
    values: Mapping[str, Any]
    outcome: Outcome = "passed"
    message: str | None = None
    detail: str | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    time_ms: float | None = None
    coordinates: Mapping[str, str] = field(default_factory=dict)
    series: Mapping[str, tuple[Sequence[int], Sequence[float]]] = field(default_factory=dict)
    bar: float | None = None
    command: str | None = None

    @property
    def tone(self) -> Tone:
        return _TONES.get(self.word, "unsure")

    @property
    def is_drawn(self) -> bool:
        return self.ratio is not None or self.bar is not None


@dataclass(frozen=True)
class Curve:
    """One named set of points in a chart."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]
    is_joined: bool = True


@dataclass(frozen=True)
class Chart:
    """Curves for the HTML page. `levels` are named lines across it, and `marks` named lines up it.

    `x_names` take the place of round numbers. The y axis also covers `y_reach`. With `is_by_size`, the x axis
    may be logarithmic.
    """

    title: str
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    levels: Mapping[str, float] = field(default_factory=dict)
    marks: Mapping[float, str] = field(default_factory=dict)
    x_names: Mapping[float, str] = field(default_factory=dict)
    y_reach: Sequence[float] = ()
    is_by_size: bool = False


@dataclass(frozen=True)
class ReportSection:
    """One table. `heading` is the title of its first column, which holds the rows' labels.

    With `label_room`, a terminal drops columns to keep the labels of up to that length beside their figures.
    """

    title: str
    heading: str
    columns: Sequence[Column]
    rows: Sequence[ReportRow]
    label_room: int = 0
    charts: Sequence[Chart] = ()


@dataclass(frozen=True)
class Remark:
    """One message, and the trials that have it."""

    word: str
    message: str
    ids: Sequence[str] = ()
    detail: str | None = None
    command: str | None = None

    @property
    def who(self) -> str:
        if len(self.ids) <= _NAMES_LISTED:
            return ", ".join(self.ids)
        return f"{len(self.ids):,} trials, such as {self.ids[0]}"


@dataclass(frozen=True)
class Report:
    """What is shown of `saved`. `subject` says what was compared: a format may hide `notes`, but not that.

    `listings` are further tables, whose rows are no trials. As bytes, `saved` is JSON already.
    """

    saved: Saved | bytes
    title: str
    hardware: str
    sections: Sequence[ReportSection]
    conclusion: str
    legend: str = ""
    warnings: Sequence[Remark] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    threshold: float = 0.0
    ratio_label: str = ""
    series_labels: tuple[str, str] = ("", "")
    failure: str | None = None
    subject: str = ""
    listings: Sequence[ReportSection] = ()

    def rows(self) -> Iterator[ReportRow]:
        return (row for section in self.sections for row in section.rows)

    def messages(self) -> list[Remark]:
        """The rows' messages, each once."""
        rows = [row for row in self.rows() if row.message]
        extras = {(row.word, row.message): (row.detail, row.command) for row in reversed(rows)}
        found = grouped((row.word, row.message or "", row.id) for row in rows)
        return [Remark(each.word, each.message, each.ids, *extras[each.word, each.message]) for each in found]

    def tables(self) -> list[ReportSection]:
        """The sections for people to read: without empty columns, or long runs of one error."""
        counted = {name for each in self.messages() if len(each.ids) > _MOST_ALIKE for name in each.ids}
        counted -= {row.id for row in self.rows() if row.time_ms or row.word == "ok"}
        tables = []
        for section in self.sections:
            if rows := [row for row in section.rows if row.ratio is not None or row.id not in counted]:
                columns = [column for column in section.columns if _is_used(column, rows)]
                tables.append(replace(section, columns=columns, rows=rows))
        return tables


def grouped(entries: Iterable[tuple[str, str, str]]) -> list[Remark]:
    """Remarks from (word, message, id), with the ids of equal ones together."""
    ids = defaultdict(list)
    for word, message, identifier in entries:
        ids[word, message].append(identifier)
    return [Remark(word, message, names) for (word, message), names in ids.items()]


def warnings_once(of_whole: Iterable[Caution], by_id: Mapping[str, Iterable[Caution]]) -> list[Remark]:
    """Each warning once, with its trials. Those that differ only in a figure give its range."""
    whole = {each.message: Remark(each.code, each.message) for each in of_whole}
    alike: dict[tuple[str, str], list[tuple[str, Caution]]] = defaultdict(list)
    for identifier, warnings in by_id.items():
        for each in warnings:
            if each.message not in whole:
                # A candidate that is narrow at one size is so at the others, and the first says enough.
                key = (each.code, identifier.partition("[")[0]) if each.code == "narrow" else merge_key(each)
                alike[key].append((identifier, each))
    remarks = list(whole.values())
    for (code, _), found in alike.items():
        ids, warnings = zip(*found, strict=True)
        remarks.append(Remark(code, merged_message(warnings), list(dict.fromkeys(ids))))
    return remarks


def _is_used(column: Column, rows: Sequence[ReportRow]) -> bool:
    if column.kind in ("interval", "bar"):
        return any(row.is_drawn for row in rows)
    return any(row.cells.get(column.title) for row in rows)
