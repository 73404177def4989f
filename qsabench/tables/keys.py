"""Shapes, and the keys that stand for them in a table.

A number follows its name after an underscore, as in `intermediate_2048_numtokens_8`. Names may hold
underscores too, so any other value follows an equals sign: `operator=fc1_head_dim_128`.
"""

import math
import numbers
import re
from collections.abc import Mapping
from urllib.parse import unquote

from qsabench.base.errors import InputError

Value = int | float | str
Shape = dict[str, Value]

DEFAULT_KEY = "default"

_NAME = r"[^\W\d_][^\W_]*(?:_[^\W\d_][^\W_]*)*"
_NUMBER = r"-?[0-9]{1,30}(?:\.[0-9]+)?(?:e[+-][0-9]+)?"
_PAIR = re.compile(rf"({_NAME})(?:_({_NUMBER})|=([^_=]*))(?:_|\Z)")
_ESCAPES = str.maketrans({"%": "%25", "_": "%5F", "=": "%3D"})


def shape_of(values: Mapping[str, object]) -> Shape:
    """Named values as a table holds them: numbers stay, and the rest become text, such as "bfloat16"."""
    return {name: _value(name, value) for name, value in values.items()}


def encode_key(shape: Mapping[str, object]) -> str:
    """The key of a shape. A shape without values has the key `default`."""
    pairs = []
    for name, value in shape_of(shape).items():
        if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
            raise InputError(
                f"{name!r} cannot name an axis of a table. Use words that each begin with a letter, joined "
                "by single underscores, such as head_dim or layer0."
            )
        pairs.append(f"{name}={value.translate(_ESCAPES)}" if isinstance(value, str) else f"{name}_{value}")
    return "_".join(pairs) or DEFAULT_KEY


def decode_key(key: str) -> Shape:
    """The shape of a key. Only what `encode_key` writes is a key, so no shape has two."""
    shape: Shape = {}
    position = 0
    while pair := _PAIR.match(key, position):
        name, number, text = pair.groups()
        if number is None:
            shape[name] = unquote(text)
        else:
            shape[name] = int(number) if number.lstrip("-").isdigit() else float(number)
        position = pair.end()
    if encode_key(shape) != key:
        raise InputError(
            "this is not a shape key. Write `default`, or names and values as in "
            "`intermediate_2048_numtokens_8` or `operator=fc1_tokens_4181`."
        )
    return shape


def is_key(text: str) -> bool:
    try:
        decode_key(text)
    except InputError:
        return False
    return True


def _value(name: str, value: object) -> Value:
    if isinstance(value, str) or type(value) is int:
        return value
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(number := float(value)):
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    if isinstance(value, list | tuple):
        return f"[{','.join(str(_value(name, item)) for item in value)}]"
    # MLX and torch are never imported here, so their dtypes are known by the names of their classes.
    if type(value).__name__.lower().endswith("dtype"):
        return str(value).rpartition(".")[2]
    raise InputError(
        f"{name}={value!r} cannot be part of a table's key. Use a finite number, a string, a bool, a dtype "
        "or a list of them."
    )
