"""A job's requests: all that the worker needs to serve a new job."""

import os
from dataclasses import dataclass

from qsabench.worker.session import Session


@dataclass(frozen=True)
class Shapes:
    inputs: list[tuple[int, ...]]


def list_shapes(session: Session, case: int) -> Shapes:
    return Shapes([each.shape for each in session.setup(case).inputs.arrays])


def misbehave(session: Session, crash: bool) -> None:
    if crash:
        os.abort()
    raise KeyError("a slip")
