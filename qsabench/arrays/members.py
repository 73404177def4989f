"""Opening one container, object or function, for the walk in `walk.py`."""

import dataclasses
import gc
import io
import logging
import struct
import weakref
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from qsabench.arrays import contents, is_dtype
from qsabench.arrays.library import Unopened

# What a value holds: by name or key, or in order.
Members = Mapping[Any, Any] | list[Any] | tuple[Any, ...]

PLAIN: frozenset[type] = frozenset({str, bytes, int, float, complex, bool, type(None)})
# These are no one's data, and some lead to every object of the process.
_INERT = (str, bytes, type, ModuleType, CodeType, Enum, logging.Logger, io.IOBase, np.generic, type(...))
# Native objects that hold no arrays, by the ends of their classes' names: generators of numbers, and locks.
_HARMLESS = ("Generator", "Random", "RandomState", "lock", "Lock")
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_POINTER = struct.calcsize("P")
_TRACKED_BY_GC = 1 << 14


def members(value: Any, by_library: bool = True) -> Members | None:
    """What `value` holds, or None if it is no container.

    With `by_library`, a library's own container, such as a torch module, says what it holds.
    """
    kind: Any = type(value)
    if kind is list or kind is tuple or kind is dict:
        return value  # type: ignore[no-any-return]
    if kind in PLAIN or issubclass(kind, _INERT):
        return None
    if by_library and issubclass(kind, Mapping):
        return _joined(value, _attributes(value))
    # Another mapping may run any code when it is read, such as a registry that imports its entries.
    if issubclass(kind, dict):
        return _joined(dict(dict.items(value)), _attributes(value))
    if issubclass(kind, list | tuple | deque):
        return _with_attributes(list(value), value)
    if issubclass(kind, set | frozenset):
        return _with_attributes(sorted(value, key=lambda x: repr(x) if type(x) in PLAIN else ""), value)
    if by_library and (held := contents(value)) is not None:
        return held
    if kind is FunctionType:
        return {**_closure(value), **vars(value)}
    if issubclass(kind, weakref.ref):
        return [value()]
    attributes = _attributes(value)
    if not _layout(kind).is_native or kind.__name__.endswith(_HARMLESS):
        return attributes or None
    # The garbage collector's view serves for partials, bound methods, generators, iterators and wrappers.
    held = {
        f"<{number}>": each
        for number, each in enumerate(gc.get_referents(value))
        if not issubclass(type(each), type) and each is not attributes
    }
    if _layout(kind).is_opaque and not is_dtype(value):
        held["<native>"] = Unopened(kind.__name__)
    return {**attributes, **held} or None


def plain_members(value: Any) -> Members | None:
    """What a list, tuple, mapping or dataclass holds. None for anything else."""
    if isinstance(value, list | tuple | Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {"<defaults>": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _joined(items: Mapping[Any, Any], attributes: Mapping[str, Any]) -> Mapping[Any, Any]:
    return {**items, **{name: each for name, each in attributes.items() if name not in items}}


def _with_attributes(items: list[Any], value: Any) -> list[Any]:
    return [*items, attributes] if (attributes := _attributes(value)) else items


def _attributes(value: Any) -> Mapping[str, Any]:
    """Read past any `__getattr__`, which may compute or raise."""
    kind: Any = type(value)
    layout = _layout(kind)
    found = object.__getattribute__(value, "__dict__") if layout.has_dict else {}
    for name in layout.slots:
        with suppress(AttributeError):
            found = {**found, name: object.__getattribute__(value, name)}
    return found


@dataclasses.dataclass(frozen=True)
class _Layout:
    """A class's instances. Native ones hold more than attributes, and opaque ones show it to nobody."""

    has_dict: bool
    slots: list[str]
    is_native: bool
    is_opaque: bool


@lru_cache(maxsize=1024)
def _layout(kind: Any) -> _Layout:
    slots = [
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if "__slots__" in vars(base) and isinstance(each, MemberDescriptorType)
    ]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    is_native = kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers
    # One that is compared and hashed by its value, such as a device or a date, is a constant.
    is_value = issubclass(kind, Hashable) and kind.__eq__ is not object.__eq__
    is_untracked = any(
        base.__basicsize__ > object.__basicsize__ and not base.__flags__ & _TRACKED_BY_GC
        for base in kind.__mro__
    )
    is_opaque = is_untracked and not is_value
    has_dict = any(type(vars(base).get("__dict__")) in _DESCRIPTORS for base in kind.__mro__)
    return _Layout(has_dict, slots, is_native, is_opaque)
