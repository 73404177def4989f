"""What a model may be besides an MLX module: a torch module, or a plain function.

Both libraries list a model's modules by `named_modules`, and call them through their class. So listing and
watching need nothing more, and this file has the rest.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from qsabench.arrays import to_numpy


class Function(nn.Module):  # type: ignore[misc]
    """A plain function as a model. Its children are the MLX modules that it uses, by their names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__["_function"] = function
        for name, value in _variables(function).items():
            items = value.values() if type(value) is dict else value if type(value) is list else [value]
            if any(isinstance(item, nn.Module) for item in items):
                self[name] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def is_torch(model: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(model, torch.nn.Module)


def as_model(given: Any) -> Any:
    """A module that can be listed and watched, and that records no gradients."""
    if is_torch(given):
        return given.requires_grad_(False)
    return given if isinstance(given, nn.Module) else Function(given)


def weights_of(module: Any) -> list[Any]:
    """The parameters of `module` and of its children, in its own library's arrays."""
    if is_torch(module):
        return list(module.parameters())
    return list(dict(tree_flatten(module.parameters())).values())


def array_like(example: Any, values: mx.array) -> Any:
    """`values` in the library and dtype of `example`, and on its device."""
    if isinstance(example, mx.array):
        return values.astype(example.dtype)
    if hasattr(example, "new_tensor"):
        return example.new_tensor(to_numpy(values))
    return np.asarray(to_numpy(values), example.dtype)


def _variables(function: Any) -> dict[str, Any]:
    """What a function names, or what is bound to it. A method's own object is called `model`."""
    if isinstance(function, partial):
        bound = inspect.signature(function.func).bind_partial(*function.args, **function.keywords)
        return _variables(function.func) | dict(bound.arguments)
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        return {**named.globals, **named.nonlocals}
    owner = getattr(function, "__self__", function)
    return {"model": owner} if isinstance(owner, nn.Module) else dict(getattr(owner, "__dict__", {}))
