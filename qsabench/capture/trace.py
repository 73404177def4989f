"""Watching one call of a block: its linear layers, MLX's fast functions, and arithmetic written by hand."""

import copy
import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.arrays.mlx_compile import uncompiled

ATTENTION = "scaled_dot_product_attention"
# MLX's functions carry no signature, so their positional parameters are named here.
_PARAMETERS = {
    "linear": ("layer", "x"),
    "rms_norm": ("x", "weight", "eps"),
    "rope": ("a", "dims"),
    ATTENTION: ("q", "k", "v"),
    "multiply": ("a", "b"),
    "add": ("a", "b"),
}
_FUNCTIONS = {
    mx.fast: ("rms_norm", "layer_norm", "rope", ATTENTION),
    mx: ("multiply", "add", "matmul", "addmm", "softmax"),
}
_OPERATORS = {
    "multiply": ("__mul__", "__imul__"),
    "add": ("__add__", "__radd__", "__iadd__"),
    "matmul": ("__matmul__",),
}


@dataclass(frozen=True, eq=False)
class TracedCall:
    """One call that a block made. `kind` is "linear" or the name of a function in `mx` or `mx.fast`."""

    kind: str
    arguments: dict[str, Any]
    output: mx.array


def trace(run: Callable[[], object]) -> list[TracedCall]:
    """The calls that `run` makes, in order. Past the first attention, only linear layers and attentions."""
    import mlx.nn as nn

    calls: list[TracedCall] = []
    attended = finished = False

    def watched(kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal attended
            # A module that was imported during the call keeps the wrapper for good.
            if finished or (attended and kind not in ("linear", ATTENTION)):
                return original(*args, **kwargs)
            arguments = dict(zip(_PARAMETERS.get(kind, ()), args, strict=False)) | kwargs
            # Fresh handles, because the block may update these arrays in place.
            kept = {k: copy.copy(v) if isinstance(v, mx.array) else v for k, v in arguments.items()}
            output = original(*args, **kwargs)
            if isinstance(output, mx.array):
                calls.append(TracedCall(kind, kept, copy.copy(output)))
            attended |= kind == ATTENTION
            return output

        return wrapper

    methods: list[tuple[type, str, str]] = [
        *((layer, "__call__", "linear") for layer in (nn.Linear, nn.QuantizedLinear)),
        *((mx.array, name, kind) for kind, names in _OPERATORS.items() for name in names),
    ]
    with ExitStack() as stack:
        functions = {name: getattr(module, name) for module, names in _FUNCTIONS.items() for name in names}
        # Listed before the wrappers exist, whose own cells must keep the originals.
        holders = [holder for holder in gc.get_referrers(*functions.values()) if holder is not functions]
        wrappers = {id(function): watched(kind, function) for kind, function in functions.items()}
        for holder in holders:
            _replace_in(holder, wrappers, stack)
        for owner, name, kind in methods:
            stack.enter_context(mock.patch.object(owner, name, watched(kind, getattr(owner, name))))
        # Inside a compiled function, arguments would be placeholders without values.
        stack.enter_context(uncompiled())
        try:
            run()
        finally:
            finished = True
    return calls


def _replace_in(holder: Any, wrappers: dict[int, Callable[..., Any]], undo: ExitStack) -> None:
    """Put the wrappers where `holder`, a closure's cell, a partial or a namespace, has the originals."""
    if isinstance(holder, CellType):
        undo.callback(setattr, holder, "cell_contents", holder.cell_contents)
        holder.cell_contents = wrappers[id(holder.cell_contents)]
    elif isinstance(holder, partial) and id(holder.func) in wrappers:
        rest, restore = (holder.args, holder.keywords, vars(holder)), holder.__setstate__  # type: ignore[attr-defined]
        undo.callback(restore, (holder.func, *rest))
        restore((wrappers[id(holder.func)], *rest))
    elif isinstance(names := getattr(holder, "__dict__", holder), dict):
        # Python caches a class's attributes, so its dictionary must not be written directly.
        owners = gc.get_referrers(names) if "__module__" in names else []
        owner = next((each for each in owners if isinstance(each, type)), None)
        for name, value in list(names.items()):
            if id(value) in wrappers and owner:
                undo.enter_context(mock.patch.object(owner, name, staticmethod(wrappers[id(value)])))
            elif id(value) in wrappers:
                undo.callback(names.__setitem__, name, value)
                names[name] = wrappers[id(value)]
