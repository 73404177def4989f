"""The steps of a trial: `check`, warm up and sample, `check_again`. A gate samples between them itself."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from qsabench.arrays import by_library
from qsabench.arrays.fingerprint import fingerprint
from qsabench.base.privacy import scrub
from qsabench.case.case import Candidate
from qsabench.checks import guards
from qsabench.checks.failure import Failed, Failure, own_code, users_code
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import Numerics
from qsabench.checks.pair import Pair, Speeds, require_match
from qsabench.checks.poison import leaving_no_answers, poison_free_buffers, poison_scratch
from qsabench.checks.projection import projections
from qsabench.checks.side import BoundSide
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.result.settings import Settings
from qsabench.result.trial import Arm, Caution, Side, Trial
from qsabench.result.warnings import Implementation
from qsabench.trial.setup import Setup
from qsabench.trial.timing import decided, time_by_each_clock

# A side that takes less than this many empty calls may do no work.
_NEAR_EMPTY = 1.5
_MOST_STORED_PARTS = 256


def run_trial(blank: Trial, setup: Setup, control: Candidate, candidate: Candidate) -> Trial:
    """Fill in `blank`, which holds the trial's names. A fault in the user's code becomes its status."""
    trial = described(blank, setup, control, candidate)
    if len(trial.input_parts) > _MOST_STORED_PARTS:
        trial = trial.model_copy(update={"input_parts": {}})
    try:
        with users_code("trial"):
            trial = _with_rates(trial, setup)
        with own_code(), paired(setup, setup.judge(control, candidate), candidate) as pair:
            trial = pair.numerics.added_to(trial)
            trial = trial.warned(check(pair))
            with users_code("control or the candidate"):
                timings = time_by_each_clock(trial, pair, setup)
            done = decided(timings, setup)
            # The guards reason about the host's time, which a tracer would have inflated.
            host = timings.get("queued") or next(iter(timings.values()))
            done = done.warned(check_again(pair, host.timer, host.readings, setup.settings))
            arms: dict[str, Arm] = {
                name: _arm(getattr(done, name), side, given.weight_bytes, done, pair)
                for (name, side), given in zip(pair.sides.items(), (control, candidate), strict=True)
            }
    except Failed as failed:
        setup.inputs.restore()
        return _explained(failed.failure, candidate).ending(trial)
    return pair.numerics.added_to(done.model_copy(update=arms))


def described(blank: Trial, setup: Setup, control: Candidate, candidate: Candidate) -> Trial:
    """`blank` with what is known before anything runs."""
    remarks = filter(None, dict.fromkeys((control.warning, candidate.warning)))
    labels = {"implementation": candidate.implementation, "control_implementation": control.implementation}
    inputs = {"input_hash": setup.inputs.hash, "input_parts": setup.inputs.parts, "steps": setup.case.steps}
    same = bool(candidate.same_as_control) or (
        candidate.fn is control.fn and candidate.state is control.state
    )
    limits = tolerance.limits() if (tolerance := setup.tolerance(control, candidate)) else None
    trial = blank.model_copy(update={**labels, **inputs, "same_as_control": same, "limits": limits})
    return trial.warned([Implementation(remark=text) for text in remarks])


@contextmanager
def paired(setup: Setup, judge: Judge, candidate: Candidate) -> Iterator[Pair]:
    """The candidate's turn. Raises `Failed` unless its first outputs agree with the control's."""
    poison_scratch(judge.control, setup.inputs)
    poison_free_buffers(judge.control.outputs.values())
    second = setup.bind("candidate", candidate)
    with leaving_no_answers(second, setup.inputs):
        if not judge.can_compare_state(second.first):
            if second.kind_of_state is judge.control.kind_of_state:
                _require_match(judge, judge.compare_unlike_states(judge.control, second.first))
            judge, second = judge.without_state, second.without_state()
        _require_match(judge, numerics := judge.against_control(second.first))
        yield Pair(judge.control, second, setup.inputs, judge, numerics, setup.wall)


def check(pair: Pair) -> list[Caution]:
    """Run the guards that come before the timing."""
    return [warning for guard in guards.BEFORE_TIMING for warning in guard(pair)]


def check_again(
    pair: Pair, timer: Timer, readings: Mapping[Side, Sequence[Reading]], settings: Settings
) -> list[Caution]:
    """Run the guards that come after the timing."""
    best = {name: min(reading.wall_ms for reading in taken) for name, taken in readings.items()}
    near_empty = frozenset(
        name
        for name, side in pair.sides.items()
        if timer.clock.counts_host and best[name] < _NEAR_EMPTY * _empty_call_ms(side, timer, pair.wall)
    )
    speeds = Speeds(best, near_empty, settings.budget, settings.blocks)
    return [warning for guard in guards.AFTER_TIMING for warning in guard(pair, speeds)]


def _require_match(judge: Judge, numerics: Numerics) -> None:
    if numerics.problem:
        judge.check_control_repeats()
    require_match(numerics)


def _explained(failure: Failure, candidate: Candidate) -> Failure:
    if failure.status != "mismatch" or not candidate.explain:
        return failure
    try:
        with users_code("search for the cause"):
            more = candidate.explain()
    except Failed as failed:
        more = str(failed)
    return replace(failure, message=f"{failure.message} {scrub(more)}") if more else failure


def _empty_call_ms(side: BoundSide, timer: Timer, wall: Clock) -> float:
    """The time of a call that only returns arrays which `side` has already computed."""
    empty = Workload(lambda: side.example, (), side.example)
    alike = Timer(wall, timer.calls(side.work), timer.waits)
    return statistics.median(reading.ms for reading in alike.sample_each([empty] * 5))


def _with_rates(trial: Trial, setup: Setup) -> Trial:
    case = setup.case
    count, unit = case.items or (None, None)
    amounts = {
        name: float(rate(trial.variant) if callable(rate) else rate)
        for name, rate in {"flops": case.flops, "bytes": case.bytes, "items": count}.items()
        if rate is not None
    }
    return Trial.model_validate(trial.model_dump() | amounts | {"item_unit": unit})


def _arm(timed: Arm, side: BoundSide, weight_bytes: int | None, trial: Trial, pair: Pair) -> Arm:
    library, example = next(iter(by_library(side.example).items()))
    # The rates then stand to each other about as the speedup says.
    ms = timed.median_ms if trial.estimator == "median" else timed.mean_ms
    peak = library.peak_memory(side.run, example)
    facts = {
        "first_call_ms": float(f"{side.first_call_ms:.7g}"),
        "output_hash": fingerprint(side.first),
        "projections": projections(side.first, pair.judge.tolerance, pair.inputs.arrays),
        "peak_memory_bytes": None if peak is None else peak + (weight_bytes or 0),
        "weight_bytes": weight_bytes,
        "items_per_s": 1e3 * trial.items / ms if trial.items and ms else None,
    }
    return timed.model_copy(update=facts)
