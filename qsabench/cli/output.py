"""Printing: the report to standard output, and everything else to standard error."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.text import Text

from qsabench.report import markdown, terminal
from qsabench.report.formats import ReportFormat
from qsabench.report.model import Report
from qsabench.report.of_comparison import report_of_comparison
from qsabench.report.of_result import report_of_result
from qsabench.report.of_tuning import report_of_tuning
from qsabench.report.terminal import width_of as width_of
from qsabench.result.comparison import Comparison
from qsabench.result.schema import Result
from qsabench.result.tuning import tuning_of

_ASCII = str.maketrans("·µ±─│┼●", "|u~-|+o")
_MOST_WARNINGS = 20
# GitHub drops a step's summary of over 1 MiB, and a step may run several commands.
_SUMMARY_BYTES = 2**18


def check_format(output: ReportFormat) -> None:
    """Fail before the work if its report could not be drawn."""
    output.renderer()


def show(saved: Result | Comparison, output: ReportFormat, warned: Collection[str] = ()) -> None:
    """Print the report, and then its warnings, except for those in `warned`, which were printed already."""
    report = _report_of(saved)
    if isinstance(rendered := output.renderer()(report), Text):
        print_text(rendered, sys.stdout)
    else:
        sys.stdout.buffer.write(rendered if isinstance(rendered, bytes) else rendered.encode())
    sys.stdout.flush()
    warnings = [each for each in report.warnings if each.message not in warned]
    for each in warnings[:_MOST_WARNINGS]:
        warn(f"{each.message} ({each.who})" if each.ids else each.message)
    if len(warnings) > _MOST_WARNINGS:
        warn(f"{len(warnings) - _MOST_WARNINGS:,} more warnings are in the JSON.")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(markdown.render_within(report, _SUMMARY_BYTES) + "\n")
        except OSError as error:
            warn(f"GITHUB_STEP_SUMMARY ({summary}) could not be written: {error.strerror}.")


def warn(message: str) -> None:
    text = Text("\n").join(terminal.wrapped(f"warning: {message}", width_of(sys.stderr)))
    text.stylize("yellow", 0, len("warning:"))
    print_text(text, sys.stderr)


def print_text(text: Text, stream: TextIO) -> None:
    if "utf" not in (stream.encoding or "").lower():
        text.plain = text.plain.translate(_ASCII)
    if stream.isatty() and not os.environ.get("NO_COLOR"):
        Console(file=stream, highlight=False).print(text, soft_wrap=True)
    else:
        print(text.plain, file=stream)


def _report_of(saved: Result | Comparison) -> Report:
    if not isinstance(saved, Result):
        return report_of_comparison(saved)
    report, tuning = report_of_result(saved), tuning_of(saved)
    return report_of_tuning(report, saved, tuning) if tuning else report
