"""One trial from start to end: check, warm up, sample, check again."""

import random
from typing import Any

from qsabench.case.case import Candidate, Case
from qsabench.result import trial as record
from qsabench.result.derive import with_statistics
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Caution, Side, Trial
from qsabench.timing import cached, conditions
from qsabench.timing.arms import Arm, Failure, changed_inputs, users_code
from qsabench.timing.clocks import Clock, WallClock
from qsabench.timing.inputs import Inputs
from qsabench.timing.memory import with_peak_memory
from qsabench.timing.numerics import Numerics, compare
from qsabench.timing.plan import empty_call_ms, warmed_timer
from qsabench.timing.poison import poison_free_buffers, poisoned, share_memory
from qsabench.timing.sampling import sample_blocks
from qsabench.timing.timer import Timer

# After the timing, the candidate is checked up to this many times, within this share of the budget.
_LATER_CHECKS = 8
_LATER_SHARE = 0.02
_NEAR_EMPTY = 1.5
_IMPLAUSIBLE_SPEEDUP = 20
_NOTABLE_SPEEDUP = 2
_UNVERIFIED_WARNING = Caution(
    code="cache_unchecked",
    message="The candidate was not seen to follow its inputs, so a cached answer cannot be ruled out. Pass "
    "the arrays that it reads in `inputs`.",
)
_NO_FINITE_WARNING = Caution(
    code="no_finite_output",
    message="Every output of both sides is NaN or infinite, so their agreement shows nothing. Look for "
    "overflow, or inputs outside the function's range.",
)
_NEAR_EMPTY_WARNING = Caution(
    code="near_empty",
    message="A time is close to that of an empty call, so it may measure overhead or a free view rather "
    "than work. Use larger inputs, and return arrays that have to be computed.",
)


def run_trial(
    blank: Trial,
    case: Case,
    control: Candidate,
    candidate: Candidate,
    inputs: Inputs,
    settings: Settings,
    wall: Clock | None = None,
) -> Trial:
    """Fill in `blank`, which holds the trial's names. A fault in the user's code becomes its status."""
    wall = wall or WallClock()
    rates = {name: getattr(case, name) for name in ("flops", "bytes")}
    fields: dict[str, Any] = {
        "implementation": candidate.implementation,
        "control_implementation": control.implementation,
        "input_hash": inputs.hash,
        "warnings": [
            Caution(code="implementation", message=text)
            for text in dict.fromkeys((control.warning, candidate.warning))
            if text
        ],
    }
    try:
        with users_code("trial"):
            for name, rate in rates.items():
                fields[name] = (
                    None if rate is None else float(rate(blank.variant) if callable(rate) else rate)
                )
            arms = checked_arms(case, control, candidate, inputs, wall, fields)
            _time(blank, case, arms, inputs, settings, wall, fields)
            trial = Trial.model_validate(blank.model_dump() | fields | {"status": "ok"})
    except Failure as failure:
        inputs.restore()
        return failure.ending(blank.model_copy(update=fields))
    return with_statistics(trial, settings.threshold)


def checked_arms(
    case: Case, control: Candidate, candidate: Candidate, inputs: Inputs, wall: Clock, fields: dict[str, Any]
) -> dict[Side, Arm]:
    """Both arms after their first calls, whose outputs agree. The numerics go into `fields`."""
    first = Arm("control", control.fn, inputs, case.view, wall)
    poison_free_buffers(first.raw_leaves.values())
    second = Arm("candidate", candidate.fn, inputs, case.view, wall)
    numerics = compare(first.first, second.first, case.tolerance)
    _keep(numerics, fields)
    if not numerics.any_finite:
        fields.setdefault("warnings", []).append(_NO_FINITE_WARNING)
    _check_shared_buffers(case, first, second, inputs, fields)
    return {"control": first, "candidate": second}


def _check_shared_buffers(
    case: Case, control: Arm, candidate: Arm, inputs: Inputs, fields: dict[str, Any]
) -> None:
    """Where both sides return one buffer, what the candidate leaves unwritten is the control's answer."""
    shared = [
        leaf
        for path, leaf in control.raw_leaves.items()
        if share_memory(leaf, candidate.raw_leaves.get(path))
        and not any(share_memory(leaf, array) for array in inputs.arrays)
    ]

    def rewritten_by(arm: Arm) -> Numerics:
        with poisoned(shared):
            return compare(control.first, arm.compared(arm.run()), case.tolerance)

    try:
        # What the control does not write either is a constant that both return.
        if not shared or rewritten_by(control).problem:
            return
    except Failure:
        return
    if (found := rewritten_by(candidate)).problem:
        _keep(found, fields, "Part of the buffer that both sides return is written only by the control: ")


def _keep(numerics: Numerics, fields: dict[str, Any], lead: str = "") -> None:
    fields |= {
        name: getattr(numerics, name) for name in ("max_abs", "relative_rmse", "equal_fraction", "worst")
    }
    if numerics.problem:
        raise Failure("mismatch", lead + numerics.problem)


def _time(
    blank: Trial,
    case: Case,
    arms: dict[Side, Arm],
    inputs: Inputs,
    settings: Settings,
    wall: Clock,
    fields: dict[str, Any],
) -> None:
    calls = {side: arm.call for side, arm in arms.items()}
    with users_code("control or the candidate"), warmed_timer(arms, settings, wall) as timer:
        samples = sample_blocks(timer, calls, settings, random.Random(f"{settings.seed}/{blank.id}"))
        fields["warnings"] += conditions.warnings_for(
            conditions.current_state(), sustained=bool(settings.sustain)
        )
    fields |= {"clock": timer.clock.name, "tick_ms": timer.tick_ms, "repeats": timer.repeats}
    fields |= {"order": samples.order, "sampling_seconds": samples.seconds}
    best = {side: min(reading.wall_ms for reading in samples.readings[side]) for side in SIDES}
    peaks = check_afterwards(case, arms, inputs, settings, wall, timer, best, fields)
    for side, arm in arms.items():
        walls = [_rounded(reading.wall_ms) for reading in samples.readings[side]]
        fields[side] = record.Arm(
            samples_ms=[_rounded(ms) for ms in samples.ms(side)],
            wall_samples_ms=walls if timer.clock.name == "device" else None,
            first_call_ms=_rounded(arm.first_call_ms),
            peak_memory_bytes=peaks[side],
        )


def check_afterwards(
    case: Case,
    arms: dict[Side, Arm],
    inputs: Inputs,
    settings: Settings,
    wall: Clock,
    timer: Timer,
    best_wall_ms: dict[Side, float],
    fields: dict[str, Any],
) -> dict[Side, int | None]:
    """The guards that follow the timing. Returns each arm's peak memory."""
    if inputs.are_changed():
        raise changed_inputs("control or the candidate")
    peaks = _check_later(case, arms, settings, wall, fields)
    control, candidate = arms["control"], arms["candidate"]
    speedup = best_wall_ms["control"] / best_wall_ms["candidate"]
    follows = cached.check_not_cached(control, candidate, inputs, case.tolerance, wall, speedup)
    empty = {
        side: timer.clock.name == "wall"
        and best_wall_ms[side] < _NEAR_EMPTY * empty_call_ms(arms[side], wall, timer.repeats)
        for side in SIDES
    }
    if any(empty.values()):
        fields.setdefault("warnings", []).append(_NEAR_EMPTY_WARNING)
    if not follows and not empty["control"] and (empty["candidate"] or speedup > _IMPLAUSIBLE_SPEEDUP):
        cached.check_computes(control, candidate, case.tolerance)
    if not follows and speedup > _NOTABLE_SPEEDUP:
        fields.setdefault("warnings", []).append(_UNVERIFIED_WARNING)
    return peaks


def _check_later(
    case: Case, arms: dict[Side, Arm], settings: Settings, wall: Clock, fields: dict[str, Any]
) -> dict[Side, int | None]:
    """Compare the outputs again, now that state has built up, and take each arm's peak memory."""
    control, candidate = arms["control"], arms["candidate"]
    control_peak = with_peak_memory(control.run, control.raw_leaves.values())[1]
    end = wall.seconds() + _LATER_SHARE * settings.budget
    for _ in range(_LATER_CHECKS):
        poison_free_buffers(control.raw_leaves.values())
        outputs, peak = with_peak_memory(candidate.run, candidate.raw_leaves.values())
        later = compare(control.first, candidate.compared(outputs), case.tolerance)
        if later.problem:
            _keep(later, fields, "Right at first, but wrong after the timing: ")
        del outputs
        if wall.seconds() > end:
            break
    return {"control": control_peak, "candidate": peak}


def _rounded(ms: float) -> float:
    return float(f"{ms:.7g}")
