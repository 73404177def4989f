"""Finding the arrays that can be reached from any object, as for a model, a cache or an optimiser."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from qsabench.arrays import Array, is_array, is_array_type, library_of
from qsabench.arrays.tree import leaves

_PLAIN = {str, bytes, int, float, bool, type(None)}
_CODE = (type, ModuleType, FunctionType, MethodType, partial)
# A function's globals can lead anywhere, so that search gives up after this many objects.
_MOST_OBJECTS = 20_000


def state_leaves(
    state: Any, path: str = "state", seen: set[int] | None = None
) -> Iterator[tuple[str, Array]]:
    """The arrays and numbers in `state`, by paths such as `state[0].keys`. Numbers become arrays."""
    seen = set() if seen is None else seen
    if is_array(state):
        yield from ((place, leaf) for place, leaf in leaves(state, path) if is_array(leaf))
        yield from state_leaves(library_of(state).gradient(state), f"{path}.grad", seen)
    elif isinstance(state, int | float | np.number):
        with suppress(OverflowError):
            yield path, np.asarray(state, np.int64 if isinstance(state, int) else None)
    elif id(state) not in seen:
        seen.add(id(state))
        for step, item in _members(state):
            yield from state_leaves(item, path + step, seen)


def state_arrays(state: Any, kinds: tuple[type, ...]) -> list[Array]:
    """The arrays of these types in `state`. This runs inside the clock, so it builds no paths."""
    found, waiting, seen = [], [state], set()
    for value in waiting:
        if isinstance(value, kinds):
            found.append(value)
        elif type(value) not in _PLAIN and (key := id(value)) not in seen:
            seen.add(key)
            waiting += _items(value)
            waiting += _attributes(value).values()
    return found


def arrays_behind(root: Any) -> list[Array]:
    """The arrays that `root` could touch."""
    return list(filter(is_array, objects_behind(root)))


def objects_behind(root: Any) -> Iterator[Any]:
    """What `root` could touch: also through closures, bound objects and the globals that it names."""
    waiting, seen = deque([root]), {id(root)}
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        yield (value := waiting.popleft())
        if not is_array(value):
            for item in (*_items(value), *_attributes(value).values(), *_captured(value)):
                if type(item) not in _PLAIN and id(item) not in seen:
                    seen.add(id(item))
                    waiting.append(item)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    keys = value if isinstance(value, Mapping) else ()
    # An optimiser's keys may be its parameters themselves, whose text says nothing of their place.
    names = {index: f".{key}" for index, key in enumerate(keys) if isinstance(key, str | int)}
    yield from ((names.get(index, f"[{index}]"), item) for index, item in enumerate(_items(value)))
    yield from ((f".{name}", item) for name, item in _attributes(value).items())


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple, deque)):
        return value
    return value.values() if isinstance(value, dict) else ()


def _attributes(value: Any) -> Mapping[str, Any]:
    has_dict, slots = _attributes_of(cast(Any, type(value)))
    found: dict[str, Any] = getattr(value, "__dict__", {}) if has_dict else {}
    return found | {name: getattr(value, name, None) for name in slots} if slots else found


@lru_cache(maxsize=1024)
def _attributes_of(kind: Any) -> tuple[bool, list[str]]:
    """Whether to look into an instance's `__dict__`, and its slots."""
    if issubclass(kind, _CODE) or is_array_type(kind):
        return False, []
    members = [each for base in kind.__mro__ for each in vars(base).items() if hasattr(kind, "__slots__")]
    return bool(kind.__dictoffset__), [
        name for name, each in members if isinstance(each, MemberDescriptorType)
    ]


def _captured(value: Any) -> Iterator[Any]:
    """What a callable holds on to."""
    if isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        yield from (value.__defaults__, value.__kwdefaults__)
        if "site-packages" not in value.__code__.co_filename:
            yield from map(value.__globals__.get, names_in(value.__code__))


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` mentions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)
