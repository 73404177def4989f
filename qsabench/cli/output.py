"""Printing: the report to standard output, and everything else to standard error."""

import os
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Self, TextIO

from rich import progress as bars
from rich.console import Console
from rich.table import Column
from rich.text import Text

from qsabench.jobs.progress import Progress
from qsabench.report import markdown, terminal
from qsabench.report.formats import ReportFormat
from qsabench.report.model import Report
from qsabench.report.of_saved import report_of_saved
from qsabench.report.terminal import width_of as width_of
from qsabench.report.text import one_line
from qsabench.result.write import Saved

_ASCII = str.maketrans("·µ±─│┼●→▁▂▃▄▅▆▇█", "|u~-|+o>_.,-=+*#")
_MOST_WARNINGS = 20
_LOG_EVERY_S = 15.0
# GitHub drops a step's summary of over 1 MiB, and a step may run several commands.
_SUMMARY_BYTES = 2**18


def show(saved: Saved | Report, output: ReportFormat, warned: Collection[str] = ()) -> None:
    """Print the report, and then its warnings, except for those in `warned`, which were printed already."""
    report = saved if isinstance(saved, Report) else report_of_saved(saved)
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


class ShownProgress(Progress):
    """A bar on a terminal, and a line now and then in a log.

    It redraws only between steps: a drawing thread would compete with the timed calls.
    """

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self._done = self._total = 0
        self._logged = time.monotonic()
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=44)
            ),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty() or os.environ.get("TERM") == "dumb",
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, total: int, done: int = 0) -> None:
        self._done, self._total = done, total

    def working_on(self, what: str) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, total=self._total, completed=self._done, description=one_line(what))
            self._bar.refresh()
        elif time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            self.say(f"[{self._done}/{self._total}] {what}")

    def advance(self) -> None:
        self._done += 1

    def say(self, text: str) -> None:
        print(one_line(text), file=sys.stderr)

    def warn(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            warn(text)
