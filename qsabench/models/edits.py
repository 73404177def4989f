"""What a patch changes outside its model, such as a class or a module's global, held for its own calls."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx

from qsabench.arrays import adapter
from qsabench.arrays.code import names_in
from qsabench.arrays.settings import snapshot
from qsabench.checks.failure import fail
from qsabench.importing.installed import is_installed, module_file

_ABSENT = object()
_COMPILED: Any = type(mx.compile(abs))
_CACHED: Any = type(lru_cache(abs))
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


class Edits:
    """They are in force inside a `with` block, and nowhere else."""

    def __init__(self) -> None:
        self._swaps: list[tuple[Any, Any, Any]] = []

    def __enter__(self) -> None:
        self._swaps = [(owner, key, _swap(owner, key, value)) for owner, key, value in self._swaps]

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    @contextmanager
    def recording(self, classes: Iterable[type]) -> Iterator[None]:
        """Take up and undo what the block does to MLX, the user's code, and the packages of `classes`."""
        packages = {"mlx", "mlx_lm", *(kind.__module__.partition(".")[0] for kind in classes)}
        settings, before = (
            _process_settings(),
            [(each, _contents(each)) for each in _owners(packages, classes)],
        )
        imported = set(sys.modules)
        try:
            yield
            self._renew(before)
        finally:
            self._swaps = [(owner, key, _swap(owner, key, old)) for owner, key, old in _changes(before)]
            _forget(sys.modules.keys() - imported, [value for _, _, value in self._swaps])
        if _process_settings() != settings:
            raise fail(
                "invalid",
                "The patch changes a setting of the whole process, such as MLX's device, stream, compiling, "
                "memory limits or an MLX_ variable, so it would change the control too. To compare "
                "variables, use `qsabench gate model --head-env`.",
            )

    def _renew(self, before: list[tuple[Any, dict[Any, Any]]]) -> None:
        """A compiled or cached function remembers the control's calls. Those naming an edit start anew."""
        changes = _changes(before)
        owners = {id(owner) for owner, _, _ in changes if not isinstance(owner, ModuleType)}
        held = [
            (owner, key, value) for owner, contents in before for key, value in contents.items() if changes
        ]
        edited = {key for _, key, _ in changes} | {key for _, key, value in held if id(value) in owners}
        functions = [(*each, set(names_in(code))) for each in held if (code := _code_of(each[2]))]
        while stale := [each for each in functions if each[3] & edited]:
            functions = [each for each in functions if not each[3] & edited]
            for owner, key, value, _ in stale:
                # These are called through objects, which a name does not tell apart.
                edited |= set() if str(key).startswith("__") else {key}
                if _contents(owner).get(key) is value and (fresh := _anew(value)) is not value:
                    _swap(owner, key, fresh)


def forget_own_modules(imported: set[str]) -> None:
    """Have the user's own among the `imported` modules run again when they are next imported."""
    _forget(imported & sys.modules.keys(), [None])


def _forget(imported: set[str], edited: list[Any]) -> None:
    """Have the modules that may have made edits as they were `imported` run again for the next patch.

    Those are the user's own, and a new package that supplied one of the `edited` values.
    """
    suppliers = {str(getattr(value, "__module__", "")).partition(".")[0] for value in edited} & imported
    for name in imported if edited else ():
        file = module_file(sys.modules[name])
        if not file or file.suffix != ".py" or name.partition(".")[0] == "qsabench":
            continue
        if name.partition(".")[0] in suppliers or not is_installed(file):
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            if parent not in imported:
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)


def _code_of(value: Any) -> CodeType | None:
    if isinstance(value, staticmethod | _CACHED):
        return _code_of(value.__wrapped__)
    return getattr(value, "__code__", None) if isinstance(value, FunctionType | _COMPILED) else None


def _anew(function: Any) -> Any:
    if isinstance(function, staticmethod):
        return function if (inner := _anew(function.__func__)) is function.__func__ else staticmethod(inner)
    if isinstance(function, _CACHED):
        return lru_cache(**function.cache_parameters())(function.__wrapped__)
    if not isinstance(function, _COMPILED):
        return function
    # One that captures `inputs` or `outputs` stays as it is, since MLX does not say which is which.
    held = [each for each in gc.get_referents(function) if each is not None and each is not _COMPILED]
    return mx.compile(_forwarding(held[0])) if len(held) == 1 else function


def _forwarding(function: Callable[..., Any]) -> Callable[..., Any]:
    """MLX keeps its traces by the function's identity."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _owners(packages: set[str], classes: Iterable[type]) -> list[Any]:
    """The modules to watch, and the classes, functions, dicts and objects that they hold."""
    modules = [each for name, each in list(sys.modules.items()) if _is_watched(name, each, packages)]
    names, found = {module.__name__ for module in modules}, {id(each): each for each in (*modules, *classes)}
    for value in (value for module in modules for key, value in vars(module).items() if key[:2] != "__"):
        if type(value) is dict or (
            isinstance(getattr(value, "__module__", None), str)
            and value.__module__ in names
            and hasattr(value, "__dict__")
            and not isinstance(value, _COMPILED | _CACHED | dict)
        ):
            found[id(value)] = value
    return list(found.values())


def _is_watched(name: str, module: object, packages: set[str]) -> bool:
    if type(module) is not ModuleType:
        return False
    package, file = name.partition(".")[0], module_file(module)
    return package in packages or (package != "qsabench" and file is not None and not is_installed(file))


def _changes(before: list[tuple[Any, dict[Any, Any]]]) -> list[tuple[Any, Any, Any]]:
    """Each owner and key whose value is another now, with the old one. An import is no change."""
    found = []
    for owner, old in before:
        new = _contents(owner)
        found += [
            (owner, key, old.get(key, _ABSENT))
            for key in old.keys() | new.keys()
            if old.get(key, _ABSENT) is not new.get(key, _ABSENT)
            and (key in old or not isinstance(new[key], ModuleType))
        ]
    return found


def _contents(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, FunctionType):
        return {name: getattr(owner, name) for name in _FUNCTION_PARTS}
    return dict(owner if isinstance(owner, dict) else vars(owner))


def _swap(owner: Any, key: Any, value: Any) -> Any:
    """Put `value` in place, and return what was there."""
    if isinstance(owner, type | FunctionType):
        old = getattr(owner, key) if isinstance(owner, FunctionType) else vars(owner).get(key, _ABSENT)
        delattr(owner, key) if value is _ABSENT else setattr(owner, key, value)
        return old
    names = owner if isinstance(owner, dict) else vars(owner)
    old = names.pop(key, _ABSENT) if value is _ABSENT else names.get(key, _ABSENT)
    if value is not _ABSENT:
        names[key] = value
    return old


def _process_settings() -> list[object]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("MLX_")}
    return [variables, snapshot(adapter("mlx.core"))]
