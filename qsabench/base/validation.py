"""pydantic's errors as one sentence that names the field."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from qsabench.base.errors import InputError, unknown


@contextmanager
def explaining(where: str, keys: Iterable[str] = (), prefix: str = "") -> Iterator[None]:
    """Turn pydantic's first error into a message. `keys` are suggested in place of an unknown one."""
    try:
        yield
    except ValidationError as error:
        raise _explain(error, where, keys, prefix) from None


def _explain(error: ValidationError, where: str, keys: Iterable[str], prefix: str) -> InputError:
    problem = error.errors(include_url=False)[0]
    location = problem["loc"]
    if problem["type"] == "extra_forbidden":
        return unknown("key", str(location[-1]), keys, where)
    steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    field = (prefix + steps).lstrip(".").replace("--.", "--")
    lead = f"{where}: " if where else ""
    if problem["type"] == "missing":
        return InputError(f"{lead}{field} is missing.")
    rule = problem["msg"].removeprefix("Value error, ")
    rule = re.sub(r"^(Input|String|List|Tuple) should", "should", rule)
    if not field or problem["type"] == "value_error":
        return InputError(f"{lead}{field}{': ' if field else ''}{rule}.")
    if "_ms" in field and not isinstance(problem["input"], list | dict) and "list" not in problem["type"]:
        rule = "should be a positive, finite time"
    return InputError(f"{lead}{field} {rule}, but is {reprlib.repr(problem['input'])}.")
