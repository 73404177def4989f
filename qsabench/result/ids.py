"""Trial ids, such as `rms_norm/fused[rows=512]`, and the globs that match them."""

import hashlib
import re
from collections.abc import Mapping

_LONGEST_ID = 199
_LONGEST_VALUE = 40


def trial_id(group: str, variant: str, params: Mapping[str, object]) -> str:
    return shortened(f"{group}/{variant}{_in_full(params)}")


def bracketed(params: Mapping[str, object]) -> str:
    return shortened(_in_full(params))


def shortened(identifier: str) -> str:
    """An id that is too long to read has digests for its long values, and if need be for its end."""
    if len(identifier) <= _LONGEST_ID:
        return identifier
    name, *rest = re.split(r"([\[,]\w+=|\]$)", identifier)
    text = name + "".join(part if len(part) <= _LONGEST_VALUE else _digest(part) for part in rest)
    if len(text) <= _LONGEST_ID:
        return text
    return text[: _LONGEST_ID - len(_digest(text))] + _digest(text)


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]


def _in_full(params: Mapping[str, object]) -> str:
    return f"[{','.join(f'{key}={label(value)}' for key, value in params.items())}]" if params else ""


def label(value: object) -> str:
    """A parameter's JSON value as it stands in an id. Lists, such as shapes and tiles, read 64x128."""
    if isinstance(value, list | tuple):
        return "x".join(label(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def matches(pattern: str, identifier: str) -> bool:
    """Only * and ? are special, so that an id with its brackets matches itself."""
    expression = re.sub(r"(\\\*)+", ".*", re.escape(pattern)).replace(r"\?", ".")
    return re.fullmatch(expression, identifier, re.DOTALL) is not None


def wanted_values(setting: object, example: object) -> list[object]:
    """The values that a `--set` asks for. Where a value is itself a list, as a tile is, [1, 2] is one."""
    if not isinstance(setting, list):
        return [setting]
    is_one = isinstance(example, list) and not any(isinstance(item, list | str) for item in setting)
    return [setting] if is_one else setting


def is_wanted(params: Mapping[str, object], settings: Mapping[str, object]) -> bool:
    """Whether `params` have the values that `--set` names for their keys."""
    return all(
        label(params[key]) in map(label, wanted_values(setting, params[key]))
        for key, setting in settings.items()
        if key in params
    )
