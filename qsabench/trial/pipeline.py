"""A trial as its steps: check, time, check again, and write the record."""

from dataclasses import dataclass, replace

from qsabench.base.privacy import scrub
from qsabench.case.case import Candidate
from qsabench.checks.changes import Rank
from qsabench.checks.failure import Failed, Failure, own_code, users_code
from qsabench.result.trial import Trial
from qsabench.trial.checking import check, check_again, inputs_kept
from qsabench.trial.gradients import check_gradients
from qsabench.trial.record import Recorder
from qsabench.trial.setup import Setup
from qsabench.trial.timing import time_pair

# Without a timing, this many rechecks show a candidate that computes only now and then.
_RECHECKS = 8


@dataclass(frozen=True)
class PairCost:
    """The `seconds` of a warm run of both sides, and the most memory that each adds, or 0 if unknown."""

    seconds: float = 0.0
    peak_bytes: tuple[int, ...] = (0, 0)


def run_trial(blank: Trial, setup: Setup, control: Candidate, candidate: Candidate) -> Trial:
    """Fill in `blank`, which holds the trial's names. A fault in the user's code becomes its status."""
    recorder = Recorder(blank, setup, control, candidate)
    try:
        with inputs_kept(setup, control.fn, candidate.fn), own_code():
            pair = check(setup, setup.judge(control, candidate), candidate)
            timed = time_pair(pair, setup, blank.id)
            check_again(pair, setup, timed.speeds)
            return recorder.passed(pair, timed)
    except Failed as failed:
        return recorder.failed(_explained(failed.failure, candidate))


def check_trial(
    blank: Trial, setup: Setup, control: Candidate, candidate: Candidate, seconds: float
) -> tuple[Trial, PairCost]:
    """Check without timing, on as many inputs as fit in `seconds`. Any difference is a mismatch."""
    recorder, end = Recorder(blank, setup, control, candidate), setup.wall.seconds() + seconds
    try:
        with inputs_kept(setup, control.fn, candidate.fn), own_code():
            pair = check(setup, setup.judge(control, candidate), candidate, is_strict=True)
            pair.survey.recheck(_RECHECKS, seconds / 10)
            pair.survey.try_others(end - setup.wall.seconds(), Rank.WIDER)
            if setup.wall.seconds() < end:
                check_gradients(pair, setup, only_asked=False)
            sides = pair.sides.values()
            peaks = tuple(side.peak_bytes() or 0 for side in sides)
            return recorder.passed(pair), PairCost(sum(side.quickest_run_seconds for side in sides), peaks)
    except Failed as failed:
        return recorder.failed(_explained(failed.failure, candidate)), PairCost()


def _explained(failure: Failure, candidate: Candidate) -> Failure:
    if failure.status != "mismatch" or not candidate.explain:
        return failure
    try:
        with users_code("search for the cause"):
            more = candidate.explain()
    except Failed as failed:
        more = str(failed)
    return replace(failure, message=f"{failure.message} {scrub(more)}") if more else failure
