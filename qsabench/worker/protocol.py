"""What a command and its worker say to each other: one line of JSON for each request and each reply.

Both ends are always this very copy of qsabench, so the messages need no version.
"""

import inspect
import json
import pkgutil
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from qsabench.checks.failure import Failure
from qsabench.worker.session import Session

Value = TypeVar("Value")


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


def decode_reply(line: bytes) -> Reply:
    reply: Reply = _adapter(Reply).validate_json(line)
    return reply


def value_of(reply: Reply, request: Request[Value]) -> Value:
    """The reply's value, as the type that the request's `serve` returns."""
    kind = inspect.get_annotations(type(request).serve)["return"]
    value: Value = _adapter(kind).validate_python(reply.value)
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
