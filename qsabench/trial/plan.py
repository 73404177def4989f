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
from qsabench.trial.queueing import few_rounds, queued_ms
from qsabench.trial.setup import Setup
from qsabench.trial.warm_up import SHORTEST_ON_METAL_S, SHORTEST_S, warm_up

# A sample should span this many ticks and, where it ends with one wait, this many floors.
_TICKS, _FLOORS = 1000, 25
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
# A side's first calls after the other's find cold caches and sleeping threads. Between like sides that
# cancels. Sides so many times apart each get a sample of so many milliseconds, and can afford its noise.
_FAR_APART, _STILL_APART, _FAR_APART_MS = 2, 1.7, 5.0


@dataclass(frozen=True)
class SamplePlan:
    """A `Timer` in plain values, which two processes can agree on. `factors` are by side."""

    clock: str
    repeats: int = 1
    waits: bool = False
    factors: tuple[int, ...] = ()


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
    factors = {side.work: factor for side, factor in zip(sides, plan.factors, strict=False)}
    if setup.settings.cache != "cold":
        return Timer(clock, plan.repeats, plan.waits, factors, sustain=setup.settings.sustain)
    most = plan.repeats * max(plan.factors, default=1)
    evict = evictor([array for side in sides for array in side.example])
    rotation = copies_of(setup.inputs.values, setup.inputs.arrays, most) if most > setup.case.steps else ()
    return Timer(clock, plan.repeats, plan.waits, factors, evict, rotation)


def plan_of(timer: Timer) -> SamplePlan:
    return SamplePlan(timer.clock.name, timer.repeats, timer.waits, tuple(timer.factors.values()))


def repeats_for(clock: Clock, quickest_ms: float, slowest_ms: float, wait_ms: float, budget: float) -> int:
    """How many calls make a sample, from the time of each side's call."""
    quickest = max(quickest_ms, clock.tick_ms / 10, 1e-5)
    wanted = max(_TICKS * clock.tick_ms, _FLOORS * wait_ms, _SHORTEST_HOST_MS * clock.counts_host)
    longest = min(max(_LONGEST_MS, 100 * clock.tick_ms), budget * 1e3 / _SAMPLES_A_BUDGET)
    return max(1, min(math.ceil(wanted / quickest), int(longest / max(slowest_ms, quickest)), _MOST_REPEATS))


def _plan(clock: Clock, sides: Sequence[BoundSide], single: list[Reading], setup: Setup) -> SamplePlan:
    settings, steps = setup.settings, setup.case.steps
    example = [array for side in sides for array in side.example]
    queues = not clock.waits_for_each and any(side.work.is_asynchronous for side in sides)
    floor = floor_ms(example, setup.wall) if queues else 0.0
    # Each side's time for one more call: by the clock at best, and by the wall on average.
    costs = [(each.ms, each.wall_ms) for each in single]
    waits = clock.waits_for_each

    def fitting(costs: Sequence[tuple[float, float]], shortest_ms: float = 0.0) -> int:
        quickest, slowest = min(best for best, _ in costs), max(mean for _, mean in costs)
        wait_ms = shortest_ms / _FLOORS
        if queues and clock.counts_host and not waits:
            wait_ms = max(wait_ms, floor, _QUEUE * quickest / _FLOORS * bool(on_gpu(example)))
        runs = math.ceil(repeats_for(clock, quickest, slowest, wait_ms, settings.budget) / steps)
        return steps * min(runs, max(1, _MOST_STATE_BYTES // max(1, *(side.state_bytes for side in sides))))

    asked = steps * math.ceil((settings.repeats or 0) / steps)
    # A single call is mostly its wait, so only a short queue shows what one more call adds.
    for at, side in enumerate(sides if queues else ()):
        most = asked or fitting([costs[at], min(costs)], _FAR_APART_MS * clock.counts_host)
        depth = steps * math.ceil(min(most, _QUEUE) / steps)
        if depth == 1 or waits:
            continue
        wait_ms = floor * clock.counts_host
        if ms := queued_ms(side, Timer(clock, depth), wait_ms, settings.budget):
            costs[at] = max(ms - wait_ms / depth, ms / 4), max(costs[at][1] - floor, ms)
        else:
            costs, waits = [(each.ms, each.wall_ms) for each in single], True

    repeats = asked or fitting(costs)
    if settings.cache == "cold" and not (queues and clock.counts_host and _can_rotate(sides, setup.inputs)):
        return SamplePlan(clock.name, steps, waits)
    if settings.sustain and not asked:
        slot_ms = min(_LONGEST_MS, settings.sustain * 1e3 / 10)
        fit = int(slot_ms / max(1e-3, *(mean for _, mean in costs)))
        return SamplePlan(clock.name, steps * max(1, min(fit, _MOST_SUSTAINED) // steps), waits)
    alike = SamplePlan(clock.name, repeats, waits)
    if asked or not (queues and clock.counts_host) or max(costs)[0] < _FAR_APART * min(costs)[0]:
        return alike
    counts = [fitting([cost], _FAR_APART_MS) for cost in costs]
    apart = SamplePlan(clock.name, min(counts), waits, tuple(count // min(counts) for count in counts))
    if max(costs)[0] > _LONGEST_MS:
        return apart
    # Noise can make like sides look apart, and samples of unequal length would then be interrupted unequally.
    slow, quick = (sides[costs.index(pick(costs))].work for pick in (max, min))
    rounds = few_rounds(make_timer(clock, apart, sides, setup), [slow, quick], settings.budget)
    return apart if all(first > _STILL_APART * second for first, second in rounds) else alike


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
