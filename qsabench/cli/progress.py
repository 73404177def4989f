"""A progress bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from qsabench.cli import output
from qsabench.jobs.progress import Progress
from qsabench.report.text import one_line

_LOG_EVERY_S = 15.0


class ShownProgress(Progress):
    """It redraws only between steps: a drawing thread would compete with the timed calls."""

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
        self.warned.add(text)
        output.warn(text)
