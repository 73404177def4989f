"""What a function's code can get at by name: globals, and the attributes of modules and classes."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from qsabench.arrays import LIBRARIES

# The code of these packages keeps no work of its callers in globals. Under pytest, any `assert` names pytest.
_TOOLS = ("qsabench", "pytest", "_pytest", "triton")
_FOREIGN = frozenset({*sys.stdlib_module_names, *(name.partition(".")[0] for name in LIBRARIES), *_TOOLS})
# By names alone, a kernel can lead through its compiler to every function in the process. So only so many
# are followed. Each package keeps a few of its own, lest a library crowd out the user's code.
_MOST_FUNCTIONS, _FEWEST_A_PACKAGE = 500, 50


class NamedByCode:
    """Follows the names that any function seen so far mentions, in any module or class seen so far."""

    def __init__(self) -> None:
        self._names, self._spaces = {"__call__", "forward"}, list[Mapping[str, Any]]()
        self._followed = defaultdict[str, set[CodeType]](set)

    def reached_from(self, value: Any) -> list[Any]:
        """Call it once for each value."""
        kind = type(value)
        if kind is FunctionType:
            if self._is_closed(module := value.__globals__.get("__name__")):
                return []
            self._followed[_package_of(module)].add(value.__code__)
            own = set(names_in(value.__code__))
            new, self._names = own - self._names, self._names | own
            # A module may be imported inside the function.
            found = _named(own, [value.__globals__, sys.modules])
            return found + _named(new, self._spaces) if new else found
        if issubclass(kind, type):
            spaces = [
                vars(base) for base in value.__mro__ if not self._is_closed(vars(base).get("__module__"))
            ]
        elif issubclass(kind, ModuleType):
            space = object.__getattribute__(value, "__dict__")
            spaces = [] if self._is_closed(space.get("__name__")) else [space]
        else:
            return [kind]
        self._spaces += spaces
        return _named(self._names, spaces)

    def _is_closed(self, module: object) -> bool:
        if not isinstance(module, str) or (package := _package_of(module)) in _FOREIGN:
            return True
        is_spent = sum(map(len, self._followed.values())) >= _MOST_FUNCTIONS
        return is_spent and len(self._followed[package]) >= _FEWEST_A_PACKAGE


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` mentions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


def _named(names: set[str], spaces: list[Mapping[str, Any]]) -> list[Any]:
    return [space[name] for space in spaces for name in sorted(space.keys() & names)]


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
