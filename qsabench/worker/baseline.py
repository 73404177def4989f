"""The process-wide settings that every case starts from, whatever the case before it changed."""

from qsabench.arrays import Library, settings
from qsabench.worker.after_import import for_each_library


class NeedsNewWorker(BaseException):
    """An earlier case changed a setting that cannot be put back. It is no failure of the next case."""


class Baseline:
    """The settings as they are now. A library that is imported later adds those that it starts with."""

    def __init__(self) -> None:
        self._saved = settings.snapshot()
        self._last_case: int | None = None
        for_each_library(self._add)

    def restore_for(self, case: int) -> None:
        if settings.restore(self._saved) and self._last_case not in (None, case):
            raise NeedsNewWorker
        self._last_case = case

    def _add(self, library: Library) -> None:
        self._saved = settings.snapshot(library) | self._saved
