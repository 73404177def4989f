"""Answering the command's requests, one at a time."""

import importlib
import json
import socket
from typing import Any

from pydantic_core import to_json

from qsabench.base.errors import InputError
from qsabench.base.install import require_backend
from qsabench.runner.job import Job
from qsabench.runner.messages import Tree
from qsabench.runner.worker.own_tree import OwnTree


def serve(descriptor: int) -> None:
    """The first request opens a job with a kind of session. The others name methods of that session."""
    session: Any = None
    own_tree: OwnTree | None = None
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as requests:
        for request in requests:
            operation, arguments = json.loads(request)
            try:
                if operation == "open":
                    own_tree = OwnTree(Tree.model_validate(arguments["tree"])) if arguments["tree"] else None
                    session = _open(Job.model_validate(arguments["job"]), arguments["session"])
                    reply = {"value": session.opened(arguments["measuring"])}
                else:
                    reply = {"value": getattr(session, operation)(**arguments)}
                if own_tree and operation != "sample":
                    own_tree.verify()
            except InputError as error:
                reply = {"input_error": str(error).encode(errors="backslashreplace").decode()}
            channel.sendall(to_json(reply, inf_nan_mode="null") + b"\n")


def _open(job: Job, session: str) -> Any:
    require_backend()
    module, _, name = session.partition(":")
    return getattr(importlib.import_module(module), name)(job)
