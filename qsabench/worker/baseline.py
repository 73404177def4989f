"""The process-wide settings that every case starts from, whatever the case before it changed."""

import gc
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from qsabench.arrays.library import Setting
from qsabench.worker.after_import import for_each_library


class Baseline:
    """The settings as they are now. A library that is imported later adds those that it starts with."""

    def __init__(self) -> None:
        self._saved: list[tuple[Setting, Any]] = []
        self._save(_PYTHON_SETTINGS)
        for_each_library(lambda library: self._save(library.settings()))

    def restore(self) -> None:
        # Setting even an unchanged value can cost a library its thread pool or its caches.
        for setting, value in self._saved:
            if _current(setting) != value and not isinstance(value, Exception):
                setting[1](value)

    def _save(self, settings: Iterable[Setting]) -> None:
        self._saved += [(setting, _current(setting)) for setting in settings]


def _current(setting: Setting) -> Any:
    try:
        return setting[0]()
    except Exception as error:  # The working folder was deleted, or the library calls its flags mixed up.
        return error


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


_PYTHON_SETTINGS: list[Setting] = [
    (lambda: dict(os.environ), _set_environment),
    (os.getcwd, os.chdir),
    (gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.getswitchinterval, sys.setswitchinterval),
    (lambda: list(warnings.filters), _set_filters),
]
if sys.platform == "linux":
    _PYTHON_SETTINGS.append((partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)))
