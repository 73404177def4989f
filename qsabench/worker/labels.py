"""Parameters as they stand in ids and results: the same in every process, and distinct."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qsabench.arrays import constant_name
from qsabench.arrays.walk import objects_in
from qsabench.base.privacy import fingerprint, is_secret_name, public_text
from qsabench.result.ids import bracketed, label

# An address, and the order of a set of strings, are new in every process.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SET_OF_STRINGS = re.compile(r"(?<=\{)'[^']*'(, '[^']*')+(?=\})")
# Longer than any word in a name.
_NO_NAME = re.compile(r"[A-Za-z0-9]{20}")


@dataclass(frozen=True, eq=False)
class Labelled:
    """A value, and the text that stands for it."""

    value: Any
    text: Any


def plain(value: Any) -> Any:
    """A parameter as JSON holds it."""
    if isinstance(value, Labelled):
        return value.text
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {public_text(_steady(str(key))): plain(item) for key, item in value.items()}
    if (name := constant_name(value)) is not None:
        return name
    return public_text(str(value) if isinstance(value, str) else _text(value))


def typed(key: str, value: Any) -> Any:
    """A value that `--set` gave to an axis. It goes into ids, so a text must be a name, not a credential."""
    if isinstance(value, str) and (is_secret_name(key) or _NO_NAME.search(public_text(value))):
        return Labelled(value, fingerprint(value))
    return value


def unlabelled(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.value if isinstance(value, Labelled) else value for key, value in params.items()}


def told_apart(grid: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`grid`, with values numbered in order where cases would share an id, as with two lambdas."""
    alike = defaultdict(list)
    copies = [dict(params) for params in grid]
    for params in copies:
        alike[bracketed(plain(params))].append(params)
    for group in (group for group in alike.values() if len(group) > 1):
        for key in group[0]:
            numbers: dict[object, int] = {}
            found = [numbers.setdefault(_identity(params.get(key)), len(numbers) + 1) for params in group]
            for params, number in zip(group, found, strict=True) if len(numbers) > 1 else ():
                params[key] = Labelled(params[key], f"{label(plain(params[key]))}#{number}")
    return copies


def _identity(value: Any) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    if isinstance(value, Mapping):
        return _identity(list(value.items()))
    return repr(value) if isinstance(value, str | int | float | np.generic) else id(value)


def _text(value: Any) -> str:
    if name := getattr(value, "__name__", None):
        return str(name)
    if isinstance(value, set | frozenset) and len(value) > 1 and not _is_ordered_alike(value):
        return f"{{{', '.join(sorted(label(plain(item)) for item in value))}}}"
    text = str(value)
    for each in objects_in(value) if "{" in text else ():
        if isinstance(each, set | frozenset) and not _is_ordered_alike(each):
            items = list(map(repr, each))
            text = text.replace(f"{{{', '.join(items)}}}", f"{{{', '.join(sorted(items))}}}")
    if not _ADDRESS.search(text):
        return _steady(text)
    if isinstance(value, partial):
        return _call(plain(value.func), value.args, value.keywords)
    return type(value).__name__ if text.startswith("<") else _steady(text)


def _is_ordered_alike(items: set[Any] | frozenset[Any]) -> bool:
    """Whether every process goes through the set in the same order."""
    return all(
        isinstance(item, int | float) or (isinstance(item, tuple) and _is_ordered_alike(set(item)))
        for item in items
    )


def _call(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> str:
    named = (f"{key}={label(plain(item))}" for key, item in options.items())
    return f"{name}({','.join([*(label(plain(item)) for item in arguments), *named])})"


def _steady(text: str) -> str:
    return _SET_OF_STRINGS.sub(lambda found: ", ".join(sorted(found[0].split(", "))), _ADDRESS.sub("", text))
