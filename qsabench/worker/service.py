"""The worker's end of the boundary: answering requests, one at a time."""

import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from qsabench.base.errors import InputError, describe
from qsabench.checks.failure import Failed, fail, locate, own_code
from qsabench.worker import last_attempt
from qsabench.worker.baseline import NeedsNewWorker
from qsabench.worker.protocol import Reply, decode_request, encode_reply
from qsabench.worker.session import Session


def serve(descriptor: int, stacks: int) -> None:
    session = Session()
    session.attempts.note = partial(last_attempt.note, stacks)
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as lines:
        for line in lines:
            channel.sendall(encode_reply(answer(decode_request(line), session)))


def answer(request: Callable[[Session], Any], session: Session) -> Reply:
    try:
        try:
            with own_code():
                reply = Reply(request(session))
        except Failed as failed:
            reply = Reply(failure=failed.failure)
            if failed.failure.status != "skipped":
                session.recover()
        except NeedsNewWorker:
            return Reply(healthy=False, unserved=True)
        except KeyboardInterrupt as error:  # Ctrl-C never reaches a worker, so the user's code raised it.
            return Reply(failure=fail("error", describe(error), locate(error)).failure, healthy=False)
        session.check_imports()
    except InputError as error:
        return Reply(refusal=str(error).encode(errors="backslashreplace").decode())
    return replace(reply, healthy=session.healthy, lost_to_tracer=session.lost_to_tracer)
