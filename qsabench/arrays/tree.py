"""Finding the arrays in nested inputs and outputs.

`mx.eval` passes over dataclasses, generators and other objects without a word, and what it skips is never
computed. So outputs are taken apart here, and anything that could hide work is refused.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qsabench.arrays import contents, is_array, library_of

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
CONSTANTS = (str, bytes, int, type(None))

# Arrays and constants by their path in a function's outputs.
Leaves = dict[str, Any]


class NothingToEvaluate(Exception):
    """A function's outputs are not arrays."""


def leaves(value: Any, path: str = "", sealed: bool = False) -> Iterator[tuple[str, Any]]:
    """Everything in `value` that is no container, by path. Numbers and lists of them become arrays.

    With `sealed`, a library's own container, such as a torch module, counts as one object.
    """
    if isinstance(value, _NUMBERS) or _is_numbers(value):
        array = np.asarray(value)
        numbers = value if isinstance(value, tuple) else tuple(value) if array.ndim else (value,)
        noted = np.dtype(array.dtype, metadata={"numbers": numbers})
        yield path, repr(value) if array.dtype.hasobject else array.view(noted)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]", sealed)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}", sealed)
    elif not sealed and (held := _held_by(value)) is not None:
        yield from leaves(held, path)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}", sealed)
    elif is_array(value) and (parts := library_of(value).unpacked(value)) is not None:
        yield from leaves(parts, path)
    else:
        yield path, value


def numbers_in(leaf: Any) -> tuple[Any, ...]:
    """The numbers that `leaves` made this array of, if any. The array has lost their own types."""
    noted = leaf.dtype.metadata if isinstance(leaf, np.ndarray) else None
    return noted.get("numbers", ()) if noted else ()


def output_leaves(outputs: Any) -> Leaves:
    """The arrays and constants that a function returned, by path, such as `output[0].scores`."""
    found: dict[str, Any] = {}
    for path, leaf in _with_masks(leaves(outputs, "output")):
        # The keys 1 and "1" give one path, and neither output may be lost.
        found[f"{path}#{len(found)}" if path in found else path] = leaf
        if not is_array(leaf) and not isinstance(leaf, CONSTANTS):
            raise NothingToEvaluate(f"an object of type {type(leaf).__name__}, which cannot be evaluated")
    if not any(is_array(leaf) for leaf in found.values()):
        raise NothingToEvaluate("None" if outputs is None else "no arrays")
    return found


def collect(value: Any, kind: type | tuple[type, ...], into: list[Any]) -> list[Any]:
    """Add the arrays of type `kind` to `into`. This runs inside the clock, so it builds no paths."""
    if isinstance(value, kind):
        into.append(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, kind):
                into.append(item)
            else:
                collect(item, kind, into)
    elif isinstance(value, (dict, Mapping)):
        collect(tuple(value.values()), kind, into)
    elif names := getattr(value, "__dataclass_fields__", None):
        collect([getattr(value, name, None) for name in names], kind, into)
    elif held := _held_by(value):
        collect(held, kind, into)
    return into


def _held_by(value: Any) -> Mapping[Any, Any] | None:
    return None if isinstance(value, (*CONSTANTS, float)) or is_array(value) else contents(value)


def _with_masks(found: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A masked array's mask is an output too, and what lies under it is not."""
    for path, leaf in found:
        if isinstance(leaf, np.ma.MaskedArray) and not leaf.dtype.names and leaf.mask.any():
            yield path, np.asarray(leaf.filled(0))
            yield f"{path}.mask", np.ma.getmaskarray(leaf)
        else:
            yield path, leaf


def _is_numbers(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(x, _NUMBERS) for x in value)
