"""Answering the command's requests, one at a time."""

import json
import socket
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from qsabench.base.errors import InputError
from qsabench.base.install import require_backend
from qsabench.runner.job import Job
from qsabench.runner.messages import Tree
from qsabench.runner.worker.own_tree import OwnTree

if TYPE_CHECKING:
    from qsabench.runner.worker.session import Session


def serve(descriptor: int) -> None:
    """The first request opens a job. The others name methods of its session."""
    session: Any = None
    own_tree: OwnTree | None = None
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as requests:
        for request in requests:
            operation, arguments = json.loads(request)
            try:
                if operation == "open":
                    own_tree = OwnTree(Tree.model_validate(arguments["tree"])) if arguments["tree"] else None
                    session = _open(Job.model_validate(arguments["job"]))
                    reply = {"value": session.opened(arguments["measuring"])}
                else:
                    reply = {"value": getattr(session, operation)(**arguments)}
                if own_tree and operation != "sample":
                    own_tree.verify()
            except InputError as error:
                reply = {"input_error": str(error).encode(errors="backslashreplace").decode()}
            channel.sendall(to_json(reply, inf_nan_mode="null") + b"\n")


def _open(job: Job) -> "Session":
    require_backend()
    from qsabench.runner.worker.turns import TurnSession

    return TurnSession(job)
