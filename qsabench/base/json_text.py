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


class InvalidJson(InputError):
    """The text is within the limits, but is not JSON."""


def parse_json(text: str, where: str, advice: str, strict: bool = False) -> Any:
    """The value of `text`. Errors start with `where`, and a syntax error ends with `advice`.

    `strict` also refuses NaN and repeated keys, which a rewrite would lose.
    """
    if not text or text.isspace():
        raise InputError(f"{where} is empty. Write or copy it again.")
    check_counts(text, where)
    try:
        value = from_json(text, allow_inf_nan=not strict)
        if strict:
            json.loads(text, object_pairs_hook=_refuse_repeats)
        return value
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        if cause.startswith("EOF"):
            cause = f"it is truncated{_where_it_ends(text)}"
        raise InvalidJson(f"{where} is not valid JSON ({cause}). {advice}") from None


def check_counts(text: str, where: str) -> None:
    """Refuse JSON that would fill the memory. To be quick, this counts the punctuation in strings too."""
    for what, (marks, limit) in LIMITS.items():
        if len(text) > limit and sum(map(text.count, marks)) > limit:
            raise InputError(f"{where} has more than the limit of {limit:,} {what}. Split it.")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice in one object, so keep one of the two")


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
