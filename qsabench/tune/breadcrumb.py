"""Which config a worker is running, kept in a file that the command can still read after a crash."""

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

_NONE = -1


class Breadcrumb:
    """Both processes map the file, so leaving a crumb costs no system call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("ab+") as file:
            file.truncate(8)
            self._cell = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self.clear()

    @property
    def last(self) -> int | None:
        return None if self._cell[0] == _NONE else self._cell[0]

    def clear(self) -> None:
        self._cell[0] = _NONE

    def marking(self, config: int, call: Callable[[int], Any]) -> Callable[[int], Any]:
        cell = self._cell

        def marked(repeats: int) -> Any:
            cell[0] = config
            return call(repeats)

        return marked
