"""Noticing which files this process reads, lists, loads and runs."""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from qsabench import arrays
from qsabench.base.paths import paths_in
from qsabench.worker.after_import import for_each_library

_NATIVE_READ = "qsabench.read"
# For each of Python's audit events, how many of its first arguments can name a file.
_READING = {"open": 1, "ctypes.dlopen": 1, "sqlite3.connect": 1, _NATIVE_READ: 1}
_RUNNING = {"subprocess.Popen": 3, "os.system": 1, "os.exec": 2, "os.posix_spawn": 2, "os.chdir": 1}
_LISTING = {"os.listdir": 1, "os.scandir": 1}
_EVENTS = _READING | _RUNNING | _LISTING


class Reads:
    """The files that this process uses. They are noted at once, and looked into outside any timed call.

    A process that `multiprocessing` starts writes its paths to the file `log`, where its worker finds them.
    """

    def __init__(self, log: str | None, is_child: bool = False) -> None:
        self._events: list[tuple[str, Any, str]] = []
        self._log = os.open(log or os.devnull, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        self._offset = os.fstat(self._log).st_size
        events, worker = self._events, None if is_child else os.getpid()

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and _is_a_use(event, arguments):
                noted = event, arguments[: _EVENTS[event]], _working_folder()
                if os.getpid() == worker:
                    events.append(noted)
                else:
                    os.write(self._log, "".join(f"{json.dumps(each)}\n" for each in _paths(*noted)).encode())

        sys.addaudithook(note)
        for_each_library(_announce_native_reads)
        register_post_import_hook(_announce_safe_open, "safetensors")

    def take(self) -> Iterator[tuple[str, bool]]:
        """Each path that was used since the last call, and whether a program got it or was it."""
        events = self._events[:]
        del self._events[: len(events)]
        for noted in events:
            yield from _paths(*noted)
        written = os.pread(self._log, os.fstat(self._log).st_size - self._offset, self._offset)
        for line in written.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            path, runs = json.loads(line)
            yield path, runs


def mapped_files() -> set[str]:
    """The shared libraries in this process, however the loader found them. On Linux, mapped data too."""
    if sys.platform == "darwin":
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = ctypes.c_char_p
        names = map(system._dyld_get_image_name, range(system._dyld_image_count()))
        return {os.fsdecode(name) for name in names if name}
    maps = Path("/proc/self/maps")
    lines = maps.read_bytes().splitlines() if maps.exists() else []
    return {os.fsdecode(line[line.index(b" /") + 1 :]) for line in lines if b" /" in line}


def _is_a_use(event: str, arguments: tuple[Any, ...]) -> bool:
    """Whether an event reads or runs a file. An import's search does not, since its find is redirected."""
    if event in _LISTING:
        return not sys._getframe(2).f_globals.get("__name__", "").startswith("importlib.")
    return not (event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC))


def _paths(event: str, arguments: Any, folder: str) -> Iterator[tuple[str, bool]]:
    runs = event in _RUNNING
    for text in _texts(arguments):
        # The loader does not look for a bare name in the working folder.
        if "/" in text or event != "ctypes.dlopen":
            yield os.path.join(folder, text), runs  # noqa: PTH118 - there are thousands
        if runs:
            yield from ((text[start:end], runs) for start, end in paths_in(text))


def _working_folder() -> str:
    try:
        return os.getcwd()  # noqa: PTH109 - a Path takes several times as long
    except OSError:
        return "/"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | bytes | os.PathLike) and "\0" not in (text := os.fsdecode(value)):
        yield text


def _announce_native_reads(library: arrays.Library) -> None:
    def announcing(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def announced(*arguments: Any, **options: Any) -> Any:
            sys.audit(_NATIVE_READ, arguments[0] if arguments else options.get("file"))
            return read(*arguments, **options)

        return announced

    for name in library.native_readers:
        setattr(library.xp, name, announcing(getattr(library.xp, name)))


def _announce_safe_open(safetensors: ModuleType) -> None:
    """Have `safe_open` announce its file. It opens that in `__new__`, and has no `__init__` of its own."""

    def announce(_: object, filename: Any, *arguments: Any, **options: Any) -> None:
        sys.audit(_NATIVE_READ, filename)

    # A native class need not allow this.
    with suppress(TypeError):
        safetensors.safe_open.__init__ = announce
