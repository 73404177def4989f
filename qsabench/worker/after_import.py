"""Acting on a library as soon as it is there, whoever imports it and whenever."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from qsabench import arrays

Action = Callable[[arrays.Library], None]


def for_each_library(action: Action) -> None:
    """Call `action` for the libraries that are loaded, and for each other one when its import ends."""
    for library in arrays.loaded():
        action(library)
    after_import(arrays.LIBRARIES, lambda module: action(arrays.adapter(module.__name__)))


def after_import(names: Collection[str], action: Callable[[ModuleType], None]) -> None:
    for name in names:
        _FINDER.actions.setdefault(name, []).append(action)
    sys.meta_path[:] = [_FINDER, *(finder for finder in sys.meta_path if finder is not _FINDER)]


class _AfterImport:
    """One serves all actions. Several would ask each other for an absent module, in every order."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                # A zip file's loader serves other modules too.
                if module.__name__ == name:
                    for action in tuple(self.actions[name]):
                        action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_FINDER = _AfterImport()
