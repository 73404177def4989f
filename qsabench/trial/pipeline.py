"""The steps of a trial: `check`, warm up and sample, `check_again`. A gate samples between them itself."""

import random
from collections.abc import Mapping, Sequence

from qsabench.arrays import by_library
from qsabench.arrays.fingerprint import fingerprint
from qsabench.case.case import Candidate
from qsabench.checks import guards
from qsabench.checks.failure import Failed, own_code, users_code
from qsabench.checks.judge import Judge
from qsabench.checks.pair import Pair, Speeds, require_match
from qsabench.checks.poison import poison_free_buffers
from qsabench.checks.side import BoundSide
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.machine import conditions
from qsabench.result.derive import with_statistics
from qsabench.result.settings import Settings
from qsabench.result.trial import Arm, Caution, Side, Trial
from qsabench.trial.sampling import sample_blocks
from qsabench.trial.setup import Setup
from qsabench.trial.warm_up import empty_call_ms, warmed_timer

# A side that takes less than this many empty calls may do no work.
_NEAR_EMPTY = 1.5


def run_trial(blank: Trial, setup: Setup, control: Candidate, candidate: Candidate) -> Trial:
    """Fill in `blank`, which holds the trial's names. A fault in the user's code becomes its status."""
    trial, settings = described(blank, setup, control, candidate), setup.settings
    try:
        with users_code("trial"):
            trial = _with_rates(trial, setup)
        with own_code():
            pair = first_calls(setup, setup.judge(control), candidate)
            trial = pair.numerics.added_to(trial)
            trial = trial.warned(check(pair))

            calls = {name: side.call for name, side in pair.sides.items()}
            coin = random.Random(f"{settings.seed}/{blank.id}")
            with (
                users_code("control or the candidate"),
                warmed_timer(pair.sides.values(), settings, setup.wall) as timer,
            ):
                samples = sample_blocks(timer, calls, settings, coin)
                state = conditions.current_state()
            trial = trial.warned(conditions.warnings_for(state, sustained=bool(settings.sustain)))

            trial = trial.warned(check_again(pair, timer, samples.readings, settings))
            arms: dict[str, Arm] = {
                name: _arm(side, timer, samples.readings[name]) for name, side in pair.sides.items()
            }
    except Failed as failed:
        setup.inputs.restore()
        return failed.failure.ending(trial)
    timing = {"clock": timer.clock.name, "tick_ms": timer.tick_ms, "repeats": timer.repeats}
    sampling = {"order": samples.order, "sampling_seconds": samples.seconds}
    done = trial.model_copy(update={"status": "ok", **timing, **sampling, **arms})
    return with_statistics(pair.numerics.added_to(done), settings.threshold)


def described(blank: Trial, setup: Setup, control: Candidate, candidate: Candidate) -> Trial:
    """`blank` with what is known before anything runs."""
    remarks = filter(None, dict.fromkeys((control.warning, candidate.warning)))
    labels = {"implementation": candidate.implementation, "control_implementation": control.implementation}
    trial = blank.model_copy(
        update={**labels, "input_hash": setup.inputs.hash, "input_parts": setup.inputs.parts}
    )
    return trial.warned([Caution(code="implementation", message=text) for text in remarks])


def first_calls(setup: Setup, judge: Judge, candidate: Candidate) -> Pair:
    """Call the candidate once. Raises `Failed` unless its outputs agree with the control's."""
    poison_free_buffers(judge.control.outputs.values())
    second = setup.bind("candidate", candidate)
    numerics = judge.against_control(second.first)
    require_match(numerics)
    return Pair(judge.control, second, setup.inputs, judge, numerics, setup.wall)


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
        if timer.clock.counts_host
        and best[name] < _NEAR_EMPTY * empty_call_ms(side, pair.wall, timer.repeats)
    )
    speeds = Speeds(best, near_empty, settings.budget, settings.blocks)
    return [warning for guard in guards.AFTER_TIMING for warning in guard(pair, speeds)]


def _with_rates(trial: Trial, setup: Setup) -> Trial:
    rates = {"flops": setup.case.flops, "bytes": setup.case.bytes}
    amounts = {
        name: float(rate(trial.variant) if callable(rate) else rate)
        for name, rate in rates.items()
        if rate is not None
    }
    return Trial.model_validate(trial.model_dump() | amounts)


def _arm(side: BoundSide, timer: Timer, readings: Sequence[Reading]) -> Arm:
    library, outputs = next(iter(by_library(side.at_work).items()))
    return Arm(
        samples_ms=[_rounded(reading.ms) for reading in readings],
        wall_samples_ms=None if timer.clock.counts_host else [_rounded(each.wall_ms) for each in readings],
        first_call_ms=_rounded(side.first_call_ms),
        output_hash=fingerprint(side.first),
        peak_memory_bytes=library.peak_memory(side.run, outputs),
    )


def _rounded(ms: float) -> float:
    return float(f"{ms:.7g}")
