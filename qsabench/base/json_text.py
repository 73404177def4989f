"""Parsing the JSON of users' files: results, config tables and golden records."""

import json
from collections import Counter
from typing import Any

from pydantic_core import from_json

from qsabench.base.errors import InputError

# Parsed, a list, an object or a key takes some 30 times the memory of its text, so a limit on the file's
# size is not enough. 100,000 trials have about 2 million lists and objects and 6 million keys. Samples take
# at least 8 bytes each, so a real result reaches its size limit before the limit on values.
# Each entry has the characters to count, and the limit.
LIMITS = {"lists and objects": ("[{", 5_000_000), "keys": (":", 15_000_000), "values": (",", 70_000_000)}
# pydantic's parser stops at this depth by itself.
_PARSER_DEPTH = 200


class InvalidJson(InputError):
    """The text is within the limits, but is not JSON."""


def parse_json(text: str, where: str, advice: str, deepest: int | None = None, strict: bool = False) -> Any:
    """The value of `text`. Errors start with `where`, and a syntax error ends with `advice`.

    `deepest` limits the nesting. `strict` refuses NaN and repeated keys, which a rewrite would lose.
    """
    if not text or text.isspace():
        raise InputError(f"{where} is empty. Write or copy it again.")
    check_counts(text, where)
    too_deep = InputError(f"{where} is nested deeper than the limit of {deepest or _PARSER_DEPTH} levels.")
    try:
        # pydantic's parser is quicker and shares equal strings, but it cannot report a repeated key.
        value = _STRICT_PARSER.decode(text) if strict else from_json(text)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = str(error) if "\n" in text else str(error).replace("at line 1 column", "at column")
        if "recursion" in cause:
            raise too_deep from None
        if "out of range" in cause:
            raise InputError(f"{where} has a number that is too long to read.") from None
        cause = f"it is truncated{_where_it_ends(text)}" if "EOF" in cause else cause
        raise InvalidJson(f"{where} is not valid JSON ({cause}). {advice}") from None
    if deepest and is_deeper(value, deepest):
        raise too_deep
    return value


def check_counts(text: str, where: str) -> None:
    """Refuse JSON that would fill the memory. To be quick, this counts the punctuation in strings too."""
    for what, (marks, limit) in LIMITS.items():
        if len(text) > limit and sum(map(text.count, marks)) > limit:
            raise InputError(f"{where} has more than the limit of {limit:,} {what}. Split it.")


def is_deeper(value: object, levels: int) -> bool:
    """Whether lists and dicts are nested more than `levels` deep in `value`."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return items is not None and (levels == 0 or any(is_deeper(item, levels - 1) for item in items))


def _where_it_ends(text: str) -> str:
    """Name the last field of a truncated document."""
    try:
        value = from_json(text, allow_partial=True)
    except ValueError:
        return ""
    field = ""
    while isinstance(value, dict | list) and value:
        key: Any = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        field, value = field + (f".{key}" if isinstance(value, dict) else f"[{key}]"), value[key]
    return f": it ends at {field.removeprefix('.'):.200}" if field else ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} appears twice in one object. Keep one of the two.")
    return found


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"it holds {constant}")


_STRICT_PARSER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
