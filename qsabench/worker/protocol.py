"""What a command and its worker say to each other: one line of JSON for each request and each reply.

Both ends are always this very copy of qsabench, so the messages need no version.
"""

import inspect
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from qsabench.checks.failure import Failure
from qsabench.worker.session import Session

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")
# A module's function that runs in the worker. Its annotations say how its arguments and its value travel.
Request = Callable[Concatenate[Session, Arguments], Value]
# The fields of any record that hold sentences, which may quote the user's code and what it was given.
_MESSAGES = {
    *("message", "detail", "error", "error_detail", "reason", "notes"),
    *("model", "implementation", "control_implementation"),
}


@dataclass(frozen=True)
class Reply:
    """A worker's answer. `refusal` is an `InputError`'s text. One that is not `healthy` must be replaced."""

    value: Any = None
    failure: Failure | None = None
    refusal: str | None = None
    healthy: bool = True
    # The device broke while CUPTI was tracing it.
    lost_to_tracer: bool = False
    # The request is for a new worker to serve.
    unserved: bool = False


def encode_request(request: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    _, *arguments = inspect.signature(request).bind(None, *args, **kwargs).arguments.items()
    return to_json([f"{request.__module__}:{request.__qualname__}", dict(arguments)]) + b"\n"


def decode_request(line: bytes) -> Callable[[Session], Any]:
    name, arguments = json.loads(line)
    request = pkgutil.resolve_name(name)
    return partial(request, **{key: as_annotated(request, key, value) for key, value in arguments.items()})


def encode_reply(reply: Reply) -> bytes:
    return to_json(reply, inf_nan_mode="null") + b"\n"


def decode_reply(line: bytes, public: Callable[[str], str] = str) -> Reply:
    """The reply, with `public` applied to every message in it."""

    def with_public_messages(fields: dict[str, Any]) -> dict[str, Any]:
        for name in fields.keys() & _MESSAGES:
            if isinstance(value := fields[name], str):
                fields[name] = public(value)
            elif isinstance(value, list):
                fields[name] = [public(item) if isinstance(item, str) else item for item in value]
        return fields

    reply: Reply = _adapter(Reply).validate_python(json.loads(line, object_hook=with_public_messages))
    return reply


def as_annotated(request: Callable[..., Any], name: str, value: Any) -> Any:
    """A JSON value as the type of the request's parameter `name`, or of its "return"."""
    return _adapter(inspect.get_annotations(request)[name]).validate_python(value)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
