"""Applying a patch to some modules and not to others, by putting back what it changed."""

import copy
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from qsabench.base.errors import unknown
from qsabench.models.calls import modules_of
from qsabench.models.request import patch_file
from qsabench.models.variant import Patch, patch_in


@dataclass(frozen=True)
class ModuleState:
    """All that a module holds at one moment, which a patch may then change in place."""

    module: Any
    kind: type
    call: Any
    items: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, module: Any) -> "ModuleState":
        kind = type(module)
        return cls(module, kind, _call_of(kind), _copied(dict(module)), _copied(vars(module)))

    def restore(self) -> None:
        module, kind = self.module, self.kind
        if _call_of(kind) is not self.call:
            # The patch has edited the class, which the other modules of that class still need.
            kind = type(kind.__name__, (kind,), {"__call__": self.call})
        object.__setattr__(module, "__class__", kind)
        for held, saved in ((module, self.items), (vars(module), self.attributes)):
            dict.clear(held)
            dict.update(held, _copied(saved))

    def is_changed(self, now: Any) -> bool:
        """Whether `now`, which stands in this module's place, differs from it in more than its children."""
        is_same_kind = type(now) is self.kind
        if not is_same_kind or _call_of(self.kind) is not self.call:
            return True
        # The set of frozen parameters has no part in a call.
        attributes = [{**each, "_no_grad": None} for each in (self.attributes, vars(now))]
        return not _is_alike([self.items, attributes[0]], [dict(now), attributes[1]])


class StockModules:
    """A model's modules before a patch."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.states = {path: ModuleState.of(each) for path, each in {"": model, **modules_of(model)}.items()}

    def changed(self, returned: Any) -> dict[str, Any]:
        """The outermost modules that the patch changed, as they are now. `returned` is the patch's value."""
        found: dict[str, Any] = {}
        for path, state in self.states.items():
            if not path or any(path.startswith(f"{outer}.") for outer in found):
                continue
            with suppress(LookupError, TypeError):
                parent, key = self._place(path, returned)
                if state.is_changed(parent[key]):
                    found[path] = parent[key]
        return found

    def under(self, path: str) -> list[ModuleState]:
        return [state for each, state in self.states.items() if f"{each}.".startswith(f"{path}.")]

    def put(self, path: str, module: Any, states: Iterable[ModuleState], returned: Any = None) -> None:
        for state in states:
            state.restore()
        parent, key = self._place(path, returned)
        parent[key] = module

    def put_back(self, path: str, returned: Any = None) -> None:
        self.put(path, self.states[path].module, self.under(path), returned)

    def _place(self, path: str, returned: Any) -> tuple[Any, Any]:
        """In the model that the patch returned if that has the path, and else in the one that it wraps."""
        *parents, key = (int(part) if part.isdigit() else part for part in path.split("."))
        with suppress(LookupError, TypeError):
            reduce(getitem, [*parents, key], returned)
            return reduce(getitem, parents, returned), key
        return reduce(getitem, parents, self.model), key


def patch_except(model: Any, patch: Patch | str | Path, spared: Collection[str], /, **keywords: Any) -> Any:
    """Apply `patch(model, **keywords)`, and leave the modules at the paths `spared` as they were.

    `patch` is a function, a patch's file, or the name of a built-in patch. Returns what the patch does.
    """
    stock = StockModules(model)
    for path in spared:
        if not path or path not in stock.states:
            raise unknown("module", path, filter(None, stock.states), "patch_except")
    apply = patch if callable(patch) else patch_in(patch_file(str(patch)))
    returned = apply(model, **keywords)
    for path in spared:
        stock.put_back(path, returned)
    return returned


def _call_of(kind: type) -> Any:
    return next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)


def _copied(value: Any) -> Any:
    """The containers and the arrays, which share their buffers. Modules have states of their own."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    return copy.copy(value) if isinstance(value, mx.array) else value


def _is_alike(old: Any, new: Any) -> bool:
    """A child counts as alike, since it is looked at in its own right."""
    if isinstance(old, nn.Module):
        return callable(new) or isinstance(new, nn.Module)
    if type(old) is not type(new):
        return False
    if isinstance(old, mx.array):
        return old.dtype == new.dtype and bool(mx.array_equal(old, new, equal_nan=True))
    if type(old) is dict:
        return old.keys() == new.keys() and all(_is_alike(old[key], new[key]) for key in old)
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_is_alike, old, new))
    return old is new or (isinstance(old, int | float | str | set) and old == new)
