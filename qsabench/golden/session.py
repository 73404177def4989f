"""A worker that hashes a trial's outputs in place of timing it."""

import hashlib
import json
from typing import Any

import mlx.core as mx
from pydantic import BaseModel

from qsabench.arrays import dtype_name, is_array
from qsabench.case.case import Candidate
from qsabench.golden.digest import exact_digest
from qsabench.golden.records import TrialOutputs
from qsabench.golden.source import without_home
from qsabench.golden.trials import Hashed
from qsabench.result.trial import Trial
from qsabench.runner.job import Job
from qsabench.runner.worker.session import Built, Session
from qsabench.runner.worker.target import seed_generators
from qsabench.timing.arms import Arm, Failure, Leaves
from qsabench.timing.clocks import WallClock

_NUMBERS = ("bool", "int", "uint", "float", "bfloat", "complex")


class _Summary(BaseModel):
    names: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    sha256: list[str]
    constants: str | None


class GoldenSession(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._controls: dict[int, str | None] = {}

    def hashes(self, case: int, trial: dict[str, Any]) -> Hashed:
        blank = Trial.model_validate(trial)
        # Built afresh, so that a trial's bits do not depend on which others were selected.
        self._built = None
        mx.clear_cache()
        try:
            built, candidate = self.set_up(case, blank.id)
            summary = self._repeatable("candidate", candidate, built)
            if summary is None:
                raise Failure("invalid", "The candidate gives other bits on a second call with equal inputs.")
            if case not in self._controls:
                control = self._repeatable("control", built.control, built)
                self._controls[case] = _text_digest(control.model_dump_json()) if control else None
        except Failure as failure:
            return Hashed(trial=failure.ending(blank))
        outputs = TrialOutputs(**dict(summary), control=self._controls[case], input_hash=built.inputs.hash)
        return Hashed(trial=blank.model_copy(update={"status": "ok"}), outputs=outputs)

    def _repeatable(self, who: str, entry: Candidate, built: Built) -> _Summary | None:
        """The outputs' hashes, unless a second call gives others."""
        seed_generators(self.job.settings.seed)
        arm = Arm(who, entry.fn, built.inputs, built.case.view, WallClock())
        first = _summary(who, arm.first)
        seed_generators(self.job.settings.seed)
        return first if first == _summary(who, arm.compared(arm.run())) else None


def _summary(who: str, leaves: Leaves) -> _Summary:
    arrays = {path: leaf for path, leaf in leaves.items() if is_array(leaf)}
    constants = {path: without_home(repr(leaf)) for path, leaf in leaves.items() if path not in arrays}
    for path, array in arrays.items():
        if not dtype_name(array).startswith(_NUMBERS):
            raise Failure("invalid", f"The {who}'s {path} has dtype {dtype_name(array)}. Return numbers.")
    return _Summary(
        names=[without_home(path) for path in arrays],
        shapes=[list(array.shape) for array in arrays.values()],
        dtypes=[dtype_name(array) for array in arrays.values()],
        sha256=[exact_digest(array) for array in arrays.values()],
        constants=_text_digest(json.dumps(constants)) if constants else None,
    )


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
