"""Which config a worker is running, kept in a file that the command can still read after a crash."""

import mmap
from pathlib import Path

_NONE = -1


class RunningConfig:
    """Both processes map the file, so noting a number costs no system call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("ab+") as file:
            file.truncate(8)
            self._cell = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self.note(None)

    @property
    def number(self) -> int | None:
        return None if self._cell[0] == _NONE else self._cell[0]

    def note(self, number: int | None) -> None:
        self._cell[0] = _NONE if number is None else number
