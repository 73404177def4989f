"""The process-wide settings that every case starts from, whatever the case before it changed."""

from qsabench.arrays import Library, loaded, settings
from qsabench.worker.after_import import for_each_library


class NeedsNewWorker(BaseException):
    """Earlier cases left traces that cannot be undone, such as a setting. It is no failure of the next."""


class Baseline:
    """The settings as they are now. A library that is imported later adds those that it starts with."""

    def __init__(self) -> None:
        self._saved = settings.snapshot()
        self._last_case: int | None = None
        for_each_library(self._add)

    def restore_for(self, case: int) -> None:
        has_traces = settings.restore(self._saved) or any(library.is_worn() for library in loaded())
        if has_traces and self._last_case not in (None, case):
            raise NeedsNewWorker
        self._last_case = case

    def _add(self, library: Library) -> None:
        self._saved = settings.snapshot(library) | self._saved
