"""Choosing a trial's clocks, and what a sample by each of them consists of."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from qsabench.arrays import library_of, on_gpu
from qsabench.arrays.reach import arrays_behind
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.side import BoundSide
from qsabench.clocks import clock_type
from qsabench.clocks.calls import copies_of
from qsabench.clocks.cold_cache import evictor
from qsabench.clocks.floor import floor_ms
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.machine.backend import active_backend
from qsabench.machine.one_core import on_one_core
from qsabench.trial.setup import Setup
from qsabench.trial.warm_up import SHORTEST_ON_METAL_S, SHORTEST_S, warm_up

# A sample should span this many ticks and, where it ends with one wait, this many floors.
_TICKS, _FLOORS = 1000, 10
_SHORTEST_HOST_MS = 0.1
# Repeats stop short of making the slower side's sample longer than this, unless the ticks need it.
_LONGEST_MS = 20.0
# Nor may they leave room for fewer than eight blocks.
_SAMPLES_A_BUDGET = 32
_MOST_REPEATS = 10_000
# A GPU works on one call while the host launches the next, which a queue of this many shows.
_QUEUE = 8
# Queued calls hold their outputs, so a sustained slot waits after this many.
_MOST_SUSTAINED = 32
# A sample's states are all built before it.
_MOST_STATE_BYTES = 2**28
# A side that takes this many times as long in a queue as with waits is not one that a loop would queue.
_HURT_BY_QUEUE = 1.5


@dataclass(frozen=True)
class SamplePlan:
    """A `Timer` in plain values, which two processes can agree on."""

    clock: str
    repeats: int = 1
    waits: bool = False


def clocks_for(sides: Sequence[BoundSide], setup: Setup) -> list[str]:
    """The clocks that can decide the verdict. Tracing slows the host, so the device clock comes last."""
    settings, all_on_gpu = setup.settings, all(on_gpu(side.example) for side in sides)
    if settings.clock != "auto":
        return [settings.clock]
    # Without a GPU, emptying the caches before each call is both exact and quick enough.
    if not any(side.work.is_asynchronous for side in sides) or (settings.cache == "cold" and not all_on_gpu):
        return ["wall"]
    return ["queued", "device"] if all_on_gpu and not clock_type("device").unavailable() else ["queued"]


@contextmanager
def warmed_timer(name: str, sides: Sequence[BoundSide], setup: Setup) -> Iterator[Timer | None]:
    """Warm `sides` up by the clock `name`, and give the timer for their samples.

    None if a side does no work that the clock can see.
    """
    settings, backend = setup.settings, active_backend()
    pinned = on_one_core() if settings.one_core and backend == "cpu" else nullcontext()
    with pinned, clock_type(name).running(setup.wall) as clock:
        works, one_run = [side.work for side in sides], Timer(clock, setup.case.steps, waits=True)
        shortest_s = SHORTEST_ON_METAL_S if backend == "metal" else SHORTEST_S
        single = warm_up(one_run, works, settings, shortest_s) or one_run.sample_each(works)
        is_seen = clock.counts_host or all(reading.ms > one_run.tick_ms for reading in single)
        yield make_timer(clock, _plan(clock, sides, single, setup), sides, setup) if is_seen else None


def make_timer(clock: Clock, plan: SamplePlan, sides: Sequence[BoundSide], setup: Setup) -> Timer:
    if setup.settings.cache != "cold":
        return Timer(clock, plan.repeats, plan.waits, sustain=setup.settings.sustain)
    evict = evictor([array for side in sides for array in side.example])
    rotation = copies_of(setup.inputs.values, setup.inputs.arrays, plan.repeats) if plan.repeats > 1 else ()
    return Timer(clock, plan.repeats, plan.waits, evict, rotation)


def plan_of(timer: Timer) -> SamplePlan:
    return SamplePlan(timer.clock.name, timer.repeats, timer.waits)


def repeats_for(clock: Clock, quickest_ms: float, slowest_ms: float, wait_ms: float, budget: float) -> int:
    """How many calls make a sample, from the time of each side's call. Both sides get the same number."""
    quickest = max(quickest_ms, clock.tick_ms / 10, 1e-5)
    wanted = max(_TICKS * clock.tick_ms, _FLOORS * wait_ms, _SHORTEST_HOST_MS * clock.counts_host)
    longest = min(max(_LONGEST_MS, 100 * clock.tick_ms), budget * 1e3 / _SAMPLES_A_BUDGET)
    return max(1, min(math.ceil(wanted / quickest), int(longest / max(slowest_ms, quickest)), _MOST_REPEATS))


def _plan(clock: Clock, sides: Sequence[BoundSide], single: list[Reading], setup: Setup) -> SamplePlan:
    settings, steps = setup.settings, setup.case.steps
    example = [array for side in sides for array in side.example]
    quickest, slowest = min(each.ms for each in single), max(each.wall_ms for each in single)
    most_runs = max(1, _MOST_STATE_BYTES // max(1, *(side.state_bytes for side in sides)))

    def in_whole_runs(repeats: int) -> int:
        return steps * math.ceil(repeats / steps)

    def fitting(wait_ms: float, at_least: int = 1) -> int:
        wanted_ms = max(wait_ms, at_least * quickest / _FLOORS)
        return min(
            in_whole_runs(repeats_for(clock, quickest, slowest, wanted_ms, settings.budget)),
            steps * most_runs,
        )

    waits, floor = clock.waits_for_each, 0.0
    queues = not waits and any(side.work.is_asynchronous for side in sides)
    if queues and clock.counts_host:
        floor = floor_ms(example, setup.wall)
    queue = _QUEUE if queues and clock.counts_host and on_gpu(example) else 1
    repeats = in_whole_runs(settings.repeats) if settings.repeats else fitting(floor, queue)
    if queues and repeats > 1:
        # A single call is mostly its wait, so only a short queue shows what one more call adds.
        depth = in_whole_runs(min(repeats, _QUEUE))
        queued, waited = (_best_times(Timer(clock, depth, each), sides, setup) for each in (False, True))
        waits = any(ours > _HURT_BY_QUEUE * theirs for ours, theirs in zip(queued, waited, strict=True))
        if not waits:
            quickest = max(min(queued) - floor / depth, min(queued) / 4)
            slowest = max(slowest - floor, max(queued))
        repeats = repeats if settings.repeats else fitting(0.0 if waits else floor, 1 if waits else queue)

    if settings.sustain and not settings.repeats:
        sustained = int(min(_LONGEST_MS, settings.sustain * 1e3 / 10) / max(slowest, 1e-3))
        repeats = in_whole_runs(max(1, min(sustained, _MOST_SUSTAINED, steps * most_runs)))
    if settings.cache == "cold" and not (queues and clock.counts_host and _can_rotate(sides, setup.inputs)):
        repeats = steps
    return SamplePlan(clock.name, repeats, waits)


def _best_times(timer: Timer, sides: Sequence[BoundSide], setup: Setup) -> list[float]:
    """Each side's best of three samples, or of fewer if they are long."""
    end, rounds = timer.clock.seconds() + setup.settings.budget / 30, list[list[Reading]]()
    while not rounds or (len(rounds) < 3 and timer.clock.seconds() < end):
        rounds.append(timer.sample_each([side.work for side in sides]))
    return [min(readings).ms for readings in zip(*rounds, strict=True)]


def _can_rotate(sides: Sequence[BoundSide], inputs: GuardedInputs) -> bool:
    """Only the inputs are copied. Much data of a side's own, such as packed weights, would stay warm."""
    if not all(library_of(array).can_duplicate(array) for array in inputs.arrays):
        return False
    given = {id(array): array.nbytes for array in inputs.arrays}
    own = [
        sum(each.nbytes for each in arrays_behind((side.fn, inputs.values)) if id(each) not in given)
        for side in sides
    ]
    return 10 * max(own) < sum(given.values())
