"""GitHub Actions obeys commands that it finds in a step's output, so users' text must never form one.

Escaping works line by line. Stopping commands would not: the runner reads the two streams side by side.
"""

import io
import re
from typing import Any

_AT_LINE_START = re.compile(r"(?:^|(?<=[\r\n]))([^\S\r\n]*):(?=:)")


def defused(text: str) -> str:
    """JSON keeps its meaning: none of its lines starts with a colon, and the bracket is in a string."""
    return _AT_LINE_START.sub(r"\1: ", text).replace("##[", r"##\u005b")


def without_commands(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    return io.TextIOWrapper(_Defusing(stream.buffer), stream.encoding, stream.errors, write_through=True)


class _Defusing(io.RawIOBase):
    def __init__(self, target: Any) -> None:
        self._target, self.name = target, target.name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._target.fileno())

    def write(self, data: Any) -> int:
        text = bytes(data).decode(errors="surrogateescape")
        self._target.write(defused(text).encode(errors="surrogateescape"))
        self._target.flush()
        return len(data)
