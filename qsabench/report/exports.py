"""A report for other programs: JSON, CSV, JUnit XML, and the list that github-action-benchmark reads."""

import csv
import io
import json
from collections import Counter
from xml.etree import ElementTree

from qsabench.report.model import Report
from qsabench.report.text import one_line, printable
from qsabench.result.write import to_bytes


def to_json(report: Report) -> bytes:
    return report.saved if isinstance(report.saved, bytes) else to_bytes(report.saved)


def to_csv(report: Report) -> str:
    rows = [row.values for row in report.rows()]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A row that failed lacks some of the figures.
    names = list({name: None for row in sorted(rows, key=len, reverse=True) for name in row}) or ["id"]
    writer.writerow(names)
    writer.writerows([_without_formula(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def to_junit(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=one_line(report.title))
    outcomes = Counter[str]()

    def add(name: str, group: str, outcome: str, message: str, ms: float | None) -> ElementTree.Element:
        outcomes[outcome] += 1
        seconds = f"{(ms or 0) / 1e3:.9f}"
        case = ElementTree.SubElement(
            suite, "testcase", name=one_line(name), classname=one_line(group), time=seconds
        )
        if outcome != "passed":
            first_line = one_line(message.partition("\n")[0])
            ElementTree.SubElement(case, outcome, message=first_line).text = printable(message)
        return case

    for row in report.rows():
        message = "\n".join(filter(None, (row.message or row.word, row.detail, row.command)))
        case = add(row.id, row.group, row.outcome, message, row.time_ms)
        figures = ", ".join(f"{name}: {text}" for name, text in row.cells.items() if text)
        ElementTree.SubElement(case, "system-out").text = printable(figures)
    if report.failure:
        add("the whole run", report.title, "failure", report.failure, None)
    counts = {"tests": outcomes.total(), "failures": outcomes["failure"], "errors": outcomes["error"]}
    for element in (root, suite):
        element.attrib |= {name: str(count) for name, count in counts.items()}
    suite.set("skipped", str(outcomes["skipped"]))
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii") + "\n"


def to_action(report: Report) -> str:
    """The time of each candidate, for github-action-benchmark's `customSmallerIsBetter` tool."""
    entries = [
        {"name": row.id, "unit": "ms", "value": row.time_ms, "extra": f"{row.word}; {report.hardware}"}
        for row in report.rows()
        if row.time_ms is not None
    ]
    return json.dumps(entries, indent=1, allow_nan=False) + "\n"


def _without_formula(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
