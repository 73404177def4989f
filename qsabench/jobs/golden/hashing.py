"""Having a worker hash a trial's outputs in place of timing it."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel

from qsabench import arrays
from qsabench.arrays import Array, dtype_name, is_array
from qsabench.arrays.chunks import pieces
from qsabench.arrays.walk import Leaves, Role
from qsabench.case.case import Candidate
from qsabench.checks.failure import Failed, fail
from qsabench.jobs.golden.records import TrialOutputs
from qsabench.jobs.golden.source import without_home
from qsabench.jobs.progress import Progress
from qsabench.result.trial import Trial
from qsabench.trial.setup import Setup
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch
from qsabench.worker.session import Session

# Tells a benchmark not to choose among its functions by timing them, which would leave the bits to chance.
UNTIMED = {"QSABENCH_GOLDEN": "1"}
_NUMBERS = ("bool", "int", "uint", "float", "bfloat", "complex")


def problem_of(trial: Trial) -> str:
    """Why a trial gave no hashes."""
    return "\n".join(filter(None, [f"{trial.status}: {trial.error}", trial.error_detail]))


class TrialHasher(WorkerClient):
    def __init__(self, job: Job, progress: Progress) -> None:
        # Records name no capture unless --capture did, and must mean the same inputs on every machine.
        job = job.model_copy(update={"gpu_capture": None})
        super().__init__(job, Launch(environment=UNTIMED, show_output=progress.say), measuring=False)
        self._by_case: dict[int, TrialOutputs] = {}

    @property
    def device(self) -> str:
        return f"{self.opened.environment.device_name} ({self.opened.environment.backend})"

    def hash(self, planned: Planned) -> TrialOutputs | Trial:
        """The hashes, or else the trial, whose status and error say why there are none."""
        case, trial = planned.case, planned.trial
        if trial.error:
            return trial
        try:
            self._by_case[case] = self.ask(hash_outputs, case, trial.id, self._by_case.get(case))
        except Failed as failed:
            # A changed input can stick to the module that holds it.
            if failed.failure.status != "skipped":
                self.stop()
            return failed.failure.ending(trial)
        return self._by_case[case]


class _Summary(BaseModel):
    names: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    sha256: list[str]
    constants: str | None


def hash_outputs(session: Session, case: int, identifier: str, known: TrialOutputs | None) -> TrialOutputs:
    """Hash a trial's outputs, and its control's unless they are `known` from another trial of the case."""
    # Built afresh, so that a trial's bits do not depend on which others were selected.
    session.build(case, fresh=True)
    for library in arrays.loaded():
        library.release_cache()
    setup, control, candidate = session.sides(case, identifier)
    summary = _repeatable("candidate", candidate, setup)
    if summary is None:
        raise fail("invalid", "The candidate gives other bits on a second call with equal inputs.")
    if known:
        digest = known.control
    else:
        found = _repeatable("control", control, setup)
        digest = _text_digest(found.model_dump_json()) if found else None
    return TrialOutputs(**dict(summary), control=digest, input_hash=setup.inputs.hash)


def _repeatable(who: str, entry: Candidate, setup: Setup) -> _Summary | None:
    """The outputs' hashes, unless a second call gives others."""
    side = setup.bind(who, entry)
    first = _summary(who, side.first)
    return first if first == _summary(who, side.again()) else None


def _summary(who: str, compared: Leaves) -> _Summary:
    leaves = dict(_as_recorded(compared))
    arrays = {path: leaf for path, leaf in leaves.items() if is_array(leaf)}
    constants = {path: without_home(repr(leaf)) for path, leaf in leaves.items() if path not in arrays}
    for path, array in arrays.items():
        if not dtype_name(array).startswith(_NUMBERS):
            raise fail("invalid", f"The {who}'s {path} has dtype {dtype_name(array)}. Return numbers.")
    return _Summary(
        names=[without_home(path) for path in arrays],
        shapes=[list(array.shape) for array in arrays.values()],
        dtypes=[dtype_name(array) for array in arrays.values()],
        sha256=[exact_digest(array) for array in arrays.values()],
        constants=_text_digest(json.dumps(constants)) if constants else None,
    )


def _as_recorded(compared: Leaves) -> Iterator[tuple[str, Any]]:
    """A record names each number of a state by itself, and holds no gradients of inputs."""
    for place, leaf in compared.items():
        if place.role is Role.STATE and place.numbers:
            for at, number in enumerate(place.numbers):
                yield f"{place}[{at}]" if leaf.ndim else str(place), np.asarray(number + 0)
        elif place.role is not Role.INPUT:
            yield str(place), leaf


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def exact_digest(array: Array, dtype: str | None = None) -> str:
    """SHA-256 of an array's elements, in row-major order and little-endian.

    Without a `dtype` to convert to, floats of under 32 bits widen exactly to float32, and others stay.
    """
    digest = hashlib.sha256()
    for _, (piece,) in pieces([array]):
        digest.update(np.ascontiguousarray(piece, dtype or piece.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
