"""The settings that hold for a whole process: Python's own, and those of each array library that is loaded.

Reading them takes a few milliseconds and may empty an allocator's cache, so do it outside the timing.
"""

import gc
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from qsabench.arrays import Library, loaded
from qsabench.arrays.library import Setting

Snapshot = dict[str, object]
# The working folder may have been deleted, and torch refuses to read flags that were set in two ways.
_UNREADABLE = object()


def snapshot(library: Library | None = None) -> Snapshot:
    """The value of each setting by its name, or of one library's settings."""
    settings = library.settings() if library else _all_settings()
    return {name: _read(setting) for name, setting in settings.items()}


def changed(before: Snapshot) -> list[str]:
    """The names of the settings that differ from `before`. Those of a library imported since do not count.

    Honest code changes some: the first call of `torch.compile` sets variables, filters and a limit.
    """
    return [name for name, setting in _all_settings().items() if _differs(name, setting, before)]


def restore(before: Snapshot) -> list[str]:
    """Put the settings back, and return the names of those for which that takes a new process."""
    # Setting even an unchanged value can cost a library its thread pool or its caches.
    if not changed(before):
        return []
    for name, setting in _all_settings().items():
        if setting[1] and _differs(name, setting, before):
            setting[1](before[name])
    return changed(before)


@contextmanager
def kept() -> Iterator[None]:
    """Put the settings back after the block."""
    before = snapshot()
    try:
        yield
    finally:
        restore(before)


def steers_kernels(name: str) -> bool:
    """Whether a setting is one that chooses what a library computes, and that compiling leaves alone."""
    return name.startswith("MLX") or not (name in _PYTHON_SETTINGS or "._" in name)


def _differs(name: str, setting: Setting, before: Snapshot) -> bool:
    return before.get(name, _UNREADABLE) is not _UNREADABLE and _read(setting) != before[name]


def _read(setting: Setting) -> object:
    try:
        return setting[0]()
    except Exception:
        return _UNREADABLE


def _all_settings() -> dict[str, Setting]:
    settings = dict(_PYTHON_SETTINGS)
    for library in loaded():
        settings |= library.settings()
    return settings


def _environment(of_mlx: bool) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("MLX_") == of_mlx}


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in _environment(of_mlx=False).keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


_PYTHON_SETTINGS: dict[str, Setting] = {
    "os.environ": (partial(_environment, of_mlx=False), _set_environment),
    # MLX keeps the first value that it reads.
    "MLX's environment variables": (partial(_environment, of_mlx=True), None),
    "os.chdir": (os.getcwd, os.chdir),
    "os.nice": (partial(os.nice, 0), None),
    "gc.enable": (gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
    "gc.set_threshold": (gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
    "sys.setrecursionlimit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "sys.setswitchinterval": (sys.getswitchinterval, sys.setswitchinterval),
    "warnings.filters": (lambda: list(warnings.filters), _set_filters),
}
if sys.platform == "linux":
    _PYTHON_SETTINGS["os.sched_setaffinity"] = (
        partial(os.sched_getaffinity, 0),
        partial(os.sched_setaffinity, 0),
    )
