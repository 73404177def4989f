"""What a command and its worker say to each other: one line of JSON for each request and each reply.

Both ends are always this very copy of qsabench, so the messages need no version.
"""

import inspect
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from qsabench.checks.failure import Failure
from qsabench.worker.session import Session

Value = TypeVar("Value")
# The fields of any record that hold sentences, which may quote the user's code and what it was given.
_MESSAGES = {
    *("message", "detail", "error", "error_detail", "reason", "notes"),
    *("model", "implementation", "control_implementation"),
}


class Request(Generic[Value]):
    """Each kind is a dataclass. Its `serve` runs in the worker, and `WorkerClient.ask` returns the value."""

    def serve(self, session: Session) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class Reply:
    """`refusal` is the text of an `InputError`. A worker that is not `healthy` must be replaced."""

    value: Any = None
    failure: Failure | None = None
    refusal: str | None = None
    healthy: bool = True
    # The request is for a new worker to serve.
    unserved: bool = False


def encode_request(request: Request[Any]) -> bytes:
    kind = type(request)
    return to_json([f"{kind.__module__}:{kind.__qualname__}", request]) + b"\n"


def decode_request(line: bytes) -> Request[Any]:
    name, fields = json.loads(line)
    request: Request[Any] = _adapter(pkgutil.resolve_name(name)).validate_python(fields)
    return request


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


def value_of(reply: Reply, request: Request[Value]) -> Value:
    """The reply's value, as the type that the request's `serve` returns."""
    kind = inspect.get_annotations(type(request).serve)["return"]
    value: Value = _adapter(kind).validate_python(reply.value)
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
