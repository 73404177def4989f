"""The one writer of files that users name, and its rule for what may be replaced."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qsabench.base.errors import InputError
from qsabench.base.files import check_writable, replacing, resolved, writing


@dataclass(frozen=True)
class FileKind:
    """A kind of file that qsabench writes. `recognises` reads one, and may raise `InputError` for no."""

    name: str
    recognises: Callable[[Path], bool]


# Code that qsabench writes is there to be edited, so none is ever replaced.
SOURCE = FileKind("empty", lambda path: False)


class Destination:
    """A file to write. An existing one is replaced only if it is empty or of `kind`, and none of `inputs`.

    Call `check` before the work, so that a mistake costs no time. Writing applies the rule again.
    """

    def __init__(
        self, path: Path, kind: FileKind, inputs: Iterable[str | Path] = (), flag: str = "--out"
    ) -> None:
        self.path, self._kind, self._flag = path, kind, flag
        # The user's code may change the working folder.
        self._absolute, self._inputs = path.absolute(), [Path(each).absolute() for each in inputs]
        self._as_written: tuple[int, ...] | None = None

    def check(self) -> Self:
        """Raise an `InputError` if the file may not be written, or cannot be."""
        with writing(self.path, self._flag):
            if objection := self._objection():
                raise InputError(f"{self.path} {objection}. Choose another {self._flag}.")
            check_writable(self._absolute)
        return self

    def write(self, content: bytes) -> None:
        with self.drafting() as draft:
            draft.write_bytes(content)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Give a path to write to, which then takes the file's place, whole or not at all."""
        with replacing(self._absolute, self._last_check) as draft:
            yield draft
            written = _stamp(draft)
        self._as_written = written

    def _last_check(self, draft: Path) -> None:
        """Spare a file that appeared during the work, and keep the work too, under another name."""
        if objection := self._objection():
            name = f"{self.path.stem}-{secrets.token_hex(2)}{self.path.suffix}"
            message = f"{self.path} {objection}. It is left as it is, and the new file is {name} beside it."
            self.path, self._absolute = self.path.with_name(name), self._absolute.with_name(name)
            draft.rename(self._absolute)
            raise InputError(message)

    def _objection(self) -> str | None:
        # `missing/../model.py` does not exist as it is spelt, and /dev/stdout only as it is spelt.
        file = self._absolute if self._absolute.exists() else resolved(self._absolute)
        if any(_is_same_file(file, each) for each in self._inputs):
            return "is an input of this command, and would be lost"
        if not file.exists():
            return None
        if not file.is_file():
            return "is a folder" if file.is_dir() else "is not a regular file"
        if not os.access(file, os.W_OK):
            return "is read-only"
        # A growing result is saved again and again, and is not read back each time.
        if not file.stat().st_size or _stamp(file) == self._as_written:
            return None
        with suppress(InputError):
            if self._kind.recognises(file):
                return None
        return f"exists and is not {self._kind.name}, so what it holds would be lost"


def _is_same_file(file: Path, other: Path) -> bool:
    try:
        return file.samefile(other)
    except (OSError, ValueError):  # An input may be any text that might name a file.
        return False


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
