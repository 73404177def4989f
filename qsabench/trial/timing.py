"""Sampling a checked pair by each of its clocks."""

import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.side import BoundSide
from qsabench.clocks.calls import Workload
from qsabench.clocks.ordering import ordering_warnings
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.machine import conditions
from qsabench.result.deciding import Seen, clocks_disagree, deciding_clock
from qsabench.result.derive import Judged, judged
from qsabench.result.trial import SIDES, Caution, ClockResult, KernelTime, Side
from qsabench.trial.plan import clocks_for, warmed_timer
from qsabench.trial.sampling import Sampler, sample_blocks
from qsabench.trial.setup import Setup

# The shares of the budget for the clocks that come before the device clock, which gets the rest. Wall time is
# then taken only for the record, in few blocks.
_SHARES = {"wall": 0.05, "queued": 0.35}
_WALL_BLOCKS = 8
_RUNS_FOR_KERNELS = 3
# A side that takes less than this many empty calls may do no work.
_NEAR_EMPTY = 1.5


@dataclass(frozen=True)
class Timing:
    """One clock's samples and verdict. `timer` took them, and has stopped."""

    timer: Timer
    samples: Sampler[Side]
    judged: Judged
    kernels: dict[Side, list[KernelTime]]
    warnings: list[Caution]

    def ms(self, side: Side) -> list[float]:
        return _rounded(self.samples.ms(side))

    def median_ms(self, side: Side) -> float:
        return statistics.median(self.ms(side))

    def seen(self) -> Seen:
        return Seen(self.judged.estimate, self.judged.verdict, [self.median_ms(side) for side in SIDES])

    def result(self) -> ClockResult:
        return ClockResult(
            verdict=self.judged.verdict,
            speedup=self.judged.estimate.speedup,
            speedup_ci=self.judged.estimate.interval,
            control_ms=self.median_ms("control"),
            candidate_ms=self.median_ms("candidate"),
        )


@dataclass(frozen=True)
class Timed:
    """What all of a trial's clocks found."""

    by_clock: dict[str, Timing]
    deciding: Timing
    speeds: Speeds

    @property
    def warnings(self) -> list[Caution]:
        verdicts = {name: each.judged.verdict for name, each in self.by_clock.items()}
        return [*self.deciding.warnings, *clocks_disagree(verdicts, self.deciding.timer.clock.name)]

    @property
    def seconds_to_decide(self) -> float | None:
        seconds = self.deciding.judged.seconds_to_decide
        return seconds / _SHARES["queued"] if seconds and len(self.by_clock) > 1 else seconds


def time_pair(pair: Pair, setup: Setup, identifier: str) -> Timed:
    """All of the clocks share the budget."""
    settings, sides = setup.settings, list(pair.sides.values())
    names = clocks_for(sides, setup)
    if settings.kernels and "device" not in names:
        raise fail("invalid", "--kernels needs the device clock, and both sides' outputs on an NVIDIA GPU.")
    timings, left = dict[str, Timing](), settings.budget
    if "device" in names and not settings.sustain:
        names = ["wall", *names]
    for name in names:
        is_last = name == names[-1]
        budget = max(left, 1e-9) if is_last else _SHARES[name] * settings.budget
        is_for_record = name == "wall" and not is_last and settings.blocks
        blocks = min(settings.blocks or 0, _WALL_BLOCKS) if is_for_record else settings.blocks
        own = replace(setup, settings=settings.model_copy(update={"budget": budget, "blocks": blocks}))
        with users_code("control or the candidate"), warmed_timer(name, sides, own) as timer:
            if timer:
                timings[name] = _timing(pair, own, timer, random.Random(f"{settings.seed}/{identifier}"))
                left -= min(timings[name].samples.seconds, budget)
    if settings.clock not in ("auto", *timings):
        raise unseen(settings.clock)
    seen = {name: each.seen() for name, each in timings.items()}
    # The guards reason about the host's time, which a tracer would have inflated.
    host = timings.get("queued") or next(iter(timings.values()))
    speeds = speeds_of(pair, host.timer, host.samples.readings)
    return Timed(timings, timings[deciding_clock(seen, settings.clock)], speeds)


def speeds_of(pair: Pair, timer: Timer, readings: Mapping[Side, Sequence[Reading]]) -> Speeds:
    best = {name: min(reading.wall_ms for reading in taken) for name, taken in readings.items()}
    near_empty = frozenset(
        name for name, side in pair.sides.items() if is_near_empty(side, timer, pair.wall, best[name])
    )
    return Speeds(best, near_empty)


def unseen(clock: str) -> Failed:
    return fail("invalid", f"One side does no work on the GPU, so --clock {clock} cannot time it.")


def _timing(pair: Pair, setup: Setup, timer: Timer, coin: random.Random) -> Timing:
    settings, works = setup.settings, {name: side.work for name, side in pair.sides.items()}
    samples = sample_blocks(timer, works, settings, coin)
    control, candidate = (_rounded(samples.ms(name)) for name in SIDES)
    warnings = conditions.warnings_for(conditions.current_state(), sustained=bool(settings.sustain))
    if timer.clock.name == "queued" and not timer.waits:
        quickest_ms = min(map(statistics.median, (control, candidate)))
        warnings += ordering_warnings(pair.control.example, setup.wall, quickest_ms)
    lists_kernels = settings.kernels and timer.clock.name == "device"
    kernels = {name: _kernels(side, timer) for name, side in pair.sides.items() if lists_kernels}
    found = judged(control, candidate, timer.tick_ms, samples.seconds, settings.threshold)
    return Timing(timer, samples, found, kernels, [*warnings, *found.warnings])


def _rounded(times: Sequence[float]) -> list[float]:
    """As they are stored, so that a file gives the same verdict."""
    return [float(f"{ms:.7g}") for ms in times]


def is_near_empty(side: BoundSide, timer: Timer, wall: Clock, best_ms: float) -> bool:
    """Whether `side` is about as quick as a call that only returns arrays which it has already computed."""
    if not timer.clock.counts_host:
        return False
    empty = Workload(lambda: side.example, (), side.example)
    alike = Timer(wall, timer.calls(side.work), timer.waits)
    return best_ms < _NEAR_EMPTY * min(reading.ms for reading in alike.sample_each([empty] * 5))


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
