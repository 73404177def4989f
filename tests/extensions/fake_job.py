"""A job's requests: all that the worker needs to serve a new job."""

import os
from dataclasses import dataclass

from qsabench.worker.protocol import Request
from qsabench.worker.session import Session


@dataclass(frozen=True)
class Shapes:
    inputs: list[tuple[int, ...]]


@dataclass(frozen=True)
class ListShapes(Request[Shapes]):
    case: int

    def serve(self, session: Session) -> Shapes:
        return Shapes([each.shape for each in session.setup(self.case).inputs.arrays])


@dataclass(frozen=True)
class Misbehave(Request[None]):
    crash: bool

    def serve(self, session: Session) -> None:
        if self.crash:
            os.abort()
        raise KeyError("a slip")
