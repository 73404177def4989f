"""Sampling a checked pair by each of its clocks, and choosing the clock that gives the verdict."""

import random
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from qsabench.checks.failure import Failed, fail
from qsabench.checks.pair import Pair
from qsabench.checks.side import BoundSide
from qsabench.clocks.ordering import ordering_warnings
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Reading
from qsabench.machine import conditions
from qsabench.result.derive import (
    clocks_disagree,
    deciding_clock,
    is_host_bound,
    stored_estimate,
    with_statistics,
)
from qsabench.result.trial import SIDES, Arm, ClockResult, KernelTime, Side, Trial
from qsabench.trial.plan import clocks_for, warmed_timer
from qsabench.trial.sampling import sample_blocks
from qsabench.trial.setup import Setup

# The shares of the budget for the clocks that come before the device clock, which gets the rest. Wall time is
# then taken only for the record, in few blocks.
_SHARES = {"wall": 0.05, "queued": 0.35}
_WALL_BLOCKS = 8
_RUNS_FOR_KERNELS = 3


@dataclass(frozen=True)
class Timing:
    """`trial` has one clock's samples and verdict. `timer` took them, and has stopped."""

    trial: Trial
    timer: Timer
    readings: dict[Side, list[Reading]]


def time_by_each_clock(trial: Trial, pair: Pair, setup: Setup) -> dict[str, Timing]:
    """All of the clocks share the budget."""
    settings, sides = setup.settings, list(pair.sides.values())
    names = clocks_for(sides, setup)
    if settings.kernels and "device" not in names:
        raise fail("invalid", "--kernels needs the device clock, and both sides' outputs on an NVIDIA GPU.")
    timings, left = {}, settings.budget
    if "device" in names and not settings.sustain:
        names = ["wall", *names]
    for name in names:
        is_last = name == names[-1]
        changes: dict[str, Any] = {"budget": max(left, 1e-9) if is_last else _SHARES[name] * settings.budget}
        if name == "wall" and not is_last and settings.blocks:
            changes["blocks"] = min(settings.blocks, _WALL_BLOCKS)
        own = replace(setup, settings=settings.model_copy(update=changes))
        with warmed_timer(name, sides, own) as timer:
            if timer:
                timings[name] = _timing(trial, pair, own, timer)
                left -= min(timings[name].trial.sampling_seconds or 0, own.settings.budget)
    if settings.clock not in ("auto", *timings):
        raise unseen(settings.clock)
    return timings


def decided(timings: dict[str, Timing], setup: Setup) -> Trial:
    """The trial by the clock that decides, with what the others found."""
    trials = {name: timing.trial for name, timing in timings.items()}
    name = setup.settings.clock if setup.settings.clock != "auto" else _auto_choice(trials)
    trial, update = trials[name], dict[str, object]()
    for side in SIDES:
        arms = {clock: getattr(each, side) for clock, each in trials.items()}
        more = {"kernels": arms["device"].kernels} if "device" in arms else {}
        if "wall" in arms and name != "wall":
            more |= {"wall_median_ms": arms["wall"].median_ms, "wall_samples_ms": arms["wall"].samples_ms}
        update[side] = arms[name].model_copy(update=more)
    update |= {
        f"{clock}_speedup": each.speedup
        for clock, each in trials.items()
        if f"{clock}_speedup" in Trial.model_fields
    }
    update["by_clock"] = {clock: ClockResult.of(each) for clock, each in trials.items()}
    update["sampling_seconds"] = sum(each.sampling_seconds or 0 for each in trials.values())
    if trial.seconds_to_decide and len(trials) > 1:
        update["seconds_to_decide"] = trial.seconds_to_decide / _SHARES["queued"]
    return trial.model_copy(update=update).warned(
        clocks_disagree({clock: each.verdict for clock, each in trials.items()}, name)
    )


def unseen(clock: str) -> Failed:
    return fail("invalid", f"One side does no work on the GPU, so --clock {clock} cannot time it.")


def _auto_choice(trials: dict[str, Trial]) -> str:
    if "device" not in trials:
        return "queued" if "queued" in trials else "wall"
    device, queued = (stored_estimate(trials[name]) for name in ("device", "queued"))
    assert device and queued
    times = ([trials[name].median_ms(side) or 0 for name in ("queued", "device")] for side in SIDES)
    host_bound = any(is_host_bound(*each) for each in times)
    return deciding_clock(device, trials["device"].verdict, queued, trials["queued"].verdict, host_bound)


def _timing(trial: Trial, pair: Pair, setup: Setup, timer: Timer) -> Timing:
    settings, works = setup.settings, {name: side.work for name, side in pair.sides.items()}
    samples = sample_blocks(timer, works, settings, random.Random(f"{settings.seed}/{trial.id}"))
    warnings = conditions.warnings_for(conditions.current_state(), sustained=bool(settings.sustain))
    if timer.clock.name == "queued" and not timer.waits:
        quickest_ms = min(statistics.median(samples.ms(name)) for name in SIDES)
        warnings += ordering_warnings(pair.sides["control"].example, setup.wall, quickest_ms)
    arms: dict[str, Arm] = {
        name: Arm(
            samples_ms=[float(f"{ms:.7g}") for ms in samples.ms(name)],
            repeats=timer.calls(side.work),
            kernels=_kernels(side, timer) if settings.kernels and timer.clock.name == "device" else None,
        )
        for name, side in pair.sides.items()
    }
    how = {
        "clock": timer.clock.name,
        "tick_ms": timer.tick_ms,
        "repeats": timer.repeats,
        "waits": timer.waits,
    }
    taken = {"status": "ok", "order": samples.order, "sampling_seconds": samples.seconds}
    timed = trial.warned(warnings).model_copy(update={**how, **taken, **arms})
    return Timing(with_statistics(timed, settings.threshold), timer, samples.readings)


def _kernels(side: BoundSide, timer: Timer) -> list[KernelTime]:
    """For one call, the longest first."""
    calls, times = _RUNS_FOR_KERNELS * side.work.steps, defaultdict(list)
    for _ in range(_RUNS_FOR_KERNELS):
        call = side.work.ready(side.work.steps, timer.waits)
        if timer.evict:
            timer.evict()
        for name, ms in timer.clock.kernels(call, side.work.steps):
            times[name].append(ms)
    side.work.release()
    found = [KernelTime(name=name, count=len(ms) / calls, ms=sum(ms) / calls) for name, ms in times.items()]
    return sorted(found, key=lambda kernel: -kernel.ms)
