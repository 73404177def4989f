"""Errors that are the user's to fix."""

import difflib
from collections.abc import Iterable

_MOST_CHOICES_LISTED = 24


class InputError(ValueError):
    """A file, flag or setting cannot be used. The message names it and says what to do; exit code 2."""


def unknown(kind: str, name: str, choices: Iterable[str], where: str = "") -> InputError:
    """The error for a name that is none of `choices`, with the nearest of them."""
    known = list(dict.fromkeys(choices))
    message = f"{where}: unknown" if where else "unknown"
    message += f" {kind} {name!r:.200}."
    holding = [each for each in known if name and each.endswith(name)]
    if nearest := difflib.get_close_matches(name[:200], known, n=1) or holding:
        message += f" Did you mean {nearest[0]!r}?"
    if known:
        more = ", ..." if len(known) > _MOST_CHOICES_LISTED else "."
        message += f" Choose from: {', '.join(known[:_MOST_CHOICES_LISTED])}{more}"
    return InputError(message)


def missing_extra(what: str, extra: str) -> InputError:
    """The error for an optional dependency that is not installed."""
    return InputError(f"{what} needs the {extra!r} extra. In the qsabench checkout: pip install '.[{extra}]'")


def describe(error: BaseException) -> str:
    """An exception as its type and message."""
    text = str(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
