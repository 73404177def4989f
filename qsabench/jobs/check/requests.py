"""What a search asks of its worker: the case's parameters, and the check of one build of the case."""

import inspect
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from qsabench.arrays import bytes_of, dtype_name, is_array, is_float, to_numpy
from qsabench.arrays.walk import Place, Role, arrays_in
from qsabench.base.errors import InputError
from qsabench.base.privacy import scrub
from qsabench.case.case import Candidate
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, Failure
from qsabench.checks.time_limit import TimedOut, time_limit
from qsabench.jobs.check.sizes import sizes_in
from qsabench.result.trial import GivenArray, Trial
from qsabench.trial.pipeline import PairCost, check_trial
from qsabench.trial.setup import Setup
from qsabench.worker.labels import plain
from qsabench.worker.session import Session

# A stated tolerance was chosen for the given build. Errors move with the sizes, such as a sum's length.
_SLACK = 4
# The error of fewer outputs than this moves further by chance.
_STEADY_OUTPUTS = 16
_SHARES = ("equal_fraction", "top1")
_MOST_ARRAYS = 16
_MOST_VALUES = 16

# `unusable`: the benchmark or the control cannot work there. `repeated`: the control has the same work.
BuildFinding = Literal["agrees", "differs", "broken", "refused", "unusable", "repeated"]


@dataclass(frozen=True)
class Build:
    """The parameters that differ from the case's own, and the seed."""

    params: dict[str, Any]
    seed: int


@dataclass(frozen=True)
class ControlWork:
    """What the control reads, holds and returns in a build, and the `seconds` to make and run it."""

    digest: str = ""
    shapes: str = ""
    nbytes: int = 0
    fewest_outputs: int = 0
    is_finite: bool = True
    seconds: float = 0.0
    arrays: tuple[GivenArray, ...] = ()
    varying: frozenset[Place] = frozenset()
    weight_bytes: int = 0


@dataclass(frozen=True)
class CheckedBuild:
    build: Build
    finding: BuildFinding
    trial: Trial
    work: ControlWork = ControlWork()
    cost: PairCost = field(default_factory=PairCost)


def check_given(session: Session, case: int, blank: Trial) -> tuple[CheckedBuild, dict[str, Any]]:
    """The whole check of the case as it is given. With it come the parameters that hold sizes."""
    session.build(case, fresh=True)
    trial, cost = check_trial(blank, *session.sides(case, blank.id), math.inf)
    session.after(trial)
    build, work = Build({}, session.job.settings.seed), ControlWork()
    if trial.status in ("ok", "mismatch"):
        # Twice, since inputs from a generator that nothing seeds are new in every build.
        with suppress(Failed):
            first, work = _fresh_work(session, case), _fresh_work(session, case)
            work = work if first.digest == work.digest else replace(work, digest="")
    params = {key: plain(value) for key, value in _arguments(session, case).items()}
    sized = {key: value for key, value in params.items() if sizes_in({key: value})}
    return CheckedBuild(build, _finding(trial), trial, work, cost), sized


def check_build(
    session: Session,
    case: int,
    blank: Trial,
    build: Build,
    beside: ControlWork,
    seconds: float,
    patience: float,
    alone: bool = False,
) -> CheckedBuild:
    """The check of another `build`, for `seconds`, if the control has other work there than in `beside`.

    The control has `patience` seconds for its first call. With `alone`, it takes the candidate's place too.
    """
    with _built_as(session, case, build):
        try:
            with time_limit(patience):
                work = _fresh_work(session, case)
        except (Failed, InputError, TimedOut):
            session.recover()
            return CheckedBuild(build, "unusable", blank)
        if beside.is_finite and not work.is_finite:
            return CheckedBuild(build, "unusable", blank, work)
        if work.digest == beside.digest if beside.digest else work.shapes == beside.shapes:
            return CheckedBuild(build, "repeated", blank, work)
        # An array that is constant only at this size, as the ids of one bin are, hides what it may hold.
        session.setup(case).inputs.pin(beside.varying - work.varying)
        work = replace(work, varying=work.varying | beside.varying)
        thinning = min(_STEADY_OUTPUTS, beside.fewest_outputs) / max(1, work.fewest_outputs)
        finding, trial, cost = _checked(session, case, blank, _SLACK * max(1, thinning), seconds, alone)
        return CheckedBuild(build, finding, session.after(trial), work, cost)


def _checked(
    session: Session, case: int, blank: Trial, slack: float, seconds: float, alone: bool
) -> tuple[BuildFinding, Trial, PairCost]:
    try:
        setup, control = session.setup(case), session.control(case)
        candidate = control if alone else session.sides(case, blank.id)[2]
    except Failed as failed:
        return "refused", failed.failure.ending(blank), PairCost()
    except InputError as error:
        # The search chose these sizes, so they are no mistake of the user's.
        return "refused", Failure("error", scrub(str(error))).ending(blank), PairCost()
    if tolerance := setup.tolerance(control, candidate):
        setup = replace(setup, case=replace(setup.case, tolerance=_loosened(tolerance, slack)))
    trial, cost = check_trial(blank, setup, control, candidate, seconds)
    if trial.status in ("ok", "mismatch"):
        return _finding(trial), trial, cost
    return _what_went_wrong(setup, candidate), trial, cost


def _loosened(tolerance: Tolerance, factor: float) -> Tolerance:
    """It allows `factor` times the error. What must be exact stays so."""
    limits: dict[str, Any] = {
        name: max(0, 1 - factor * (1 - limit)) if name in _SHARES else factor * limit
        for name, limit in tolerance.limits().items()
    }
    return replace(tolerance, **limits)


def _finding(trial: Trial) -> BuildFinding:
    findings: dict[str, BuildFinding] = {"ok": "agrees", "mismatch": "differs"}
    return findings.get(trial.status, "broken")


def _what_went_wrong(setup: Setup, candidate: Candidate) -> BuildFinding:
    """Only what one plain call shows is the candidate's doing. At a size of 1, outputs often show nothing."""
    try:
        setup.bind("candidate", candidate)
    except Failed as failed:
        return "broken" if failed.failure.status == "invalid" else "refused"
    return "unusable"


def _arguments(session: Session, case: int) -> dict[str, Any]:
    """What the benchmark function is called with, defaults included."""
    point = session.points[case]
    declared = inspect.signature(point.benchmark.function).parameters.values()
    defaults = {each.name: each.default for each in declared if isinstance(each.default, int | tuple | list)}
    return point.params | defaults | point.options | point.params


@contextmanager
def _built_as(session: Session, case: int, build: Build) -> Iterator[None]:
    """A block in which the case has other parameters and another seed. Its trials keep their ids."""
    job, point, own = session.job, session.points[case], _arguments(session, case)
    params = {key: _like(own[key], value) for key, value in build.params.items()}
    session.points[case] = replace(point, params=point.params | params)
    session.job = job.model_copy(update={"settings": job.settings.model_copy(update={"seed": build.seed})})
    try:
        yield
    finally:
        session.job, session.points[case] = job, point


def _like(own: Any, value: Any) -> Any:
    """`value` in the place of `own`. What is no size in a list, such as a dtype, stays as it was."""
    if not isinstance(value, list):
        return value
    items = [new if type(new) is int else old for old, new in zip(own, value, strict=True)]
    return items if isinstance(own, list) else tuple(items)


def _fresh_work(session: Session, case: int) -> ControlWork:
    """Build the case again, and run its control once."""
    start = time.monotonic()
    session.build(case, fresh=True)
    setup, control = session.setup(case), session.control(case)
    returned = setup.bind("control", control).first
    seconds = time.monotonic() - start
    inputs = {str(place): array for place, array in setup.inputs.given.items()}
    outputs = list(filter(is_array, returned.values()))
    arrays = [*inputs.values(), *outputs]
    return ControlWork(
        digest=setup.inputs.hash + returned.bits,
        shapes=str([list(array.shape) for array in arrays]),
        nbytes=bytes_of(arrays),
        fewest_outputs=min(math.prod(array.shape) for array in outputs),
        is_finite=all(np.isfinite(to_numpy(array)).all() for array in outputs if is_float(array)),
        seconds=seconds,
        arrays=tuple(_described(*each) for each in list(inputs.items())[:_MOST_ARRAYS]),
        varying=setup.inputs.varying(),
        weight_bytes=bytes_of(arrays_in(control.fn, Role.HELD)),
    )


def _described(name: str, array: Any) -> GivenArray:
    is_tiny = math.prod(array.shape) <= _MOST_VALUES
    values = plain(to_numpy(array).reshape(-1).tolist()) if is_tiny else None
    return GivenArray(name=scrub(name), shape=list(array.shape), dtype=dtype_name(array), values=values)
