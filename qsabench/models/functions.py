"""Watching attention, RoPE and norms where a model has them as functions, and not as modules."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.models.calls import ROOT, Around, ModuleCall

# Words in the names of such functions and modules. `normal` draws numbers, and a mask is no attention.
_WORDS = re.compile(r"^(?!.*mask).*(attention|attn|attend|sdpa|rope|rotary|norm(?!al$))", re.IGNORECASE)


class WithFunctions:
    """An `Around` that hands those functions' calls to `around` too, with paths such as `attn.rope()`.

    A function gets no call of its own inside another, or inside a module that is nothing else.
    """

    def __init__(self, model: Any, around: Around) -> None:
        self._around, self._running = around, list[ModuleCall]()
        self._found = list(_functions_of(model))

    def __call__(self, call: ModuleCall) -> Any:
        with ExitStack() as stack:
            for owner, name in self._found if call.path == ROOT else ():
                stack.enter_context(mock.patch.object(owner, name, self._watched(name, getattr(owner, name))))
            self._running.append(call)
            stack.callback(self._running.pop)
            return self._around(call)

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._running or _is_one_step(caller := self._running[-1]):
                return function(*args, **kwargs)
            return self(ModuleCall(f"{caller.path}.{name}()", function, args, kwargs, _called))

        return call


def is_function(call: ModuleCall) -> bool:
    return call.path.endswith("()")


def _called(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_one_step(call: ModuleCall) -> bool:
    if is_function(call):
        return True
    return bool(_WORDS.match(type(call.module).__name__)) and len(call.module.modules()) == 1


def _functions_of(model: Any) -> Iterator[tuple[ModuleType, str]]:
    """Those of `mx.fast`, and of the files that define the model's modules, by their names there."""
    owners = [vars(each).get("_function", type(each)) for each in model.modules()]
    files = {sys.modules.get(getattr(owner, "__module__", "")) for owner in owners}
    for file in (mx.fast, *(each for each in files if each and not each.__name__.startswith("qsabench"))):
        for name, value in list(vars(file).items()):
            if _WORDS.match(name) and callable(value) and not isinstance(value, type | dict):
                yield file, name
