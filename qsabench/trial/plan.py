"""Choosing a trial's clocks, and what a sample by each of them consists of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from qsabench.arrays import bytes_of, library_of, on_gpu
from qsabench.arrays.walk import Role, arrays_in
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
from qsabench.trial.sizing import APART_MS, LONGEST_MS, QUEUE, Cost, Sizing
from qsabench.trial.warm_up import SHORTEST_ON_METAL_S, SHORTEST_S, warm_up

# Queued calls hold their outputs, so a sustained slot waits after this many.
_MOST_SUSTAINED = 32
# Sides are far apart from the first factor on, if a look at their own samples confirms the second.
_FAR_APART, _STILL_APART = 2, 1.7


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
        single = warm_up(one_run, works, settings, shortest_s)
        if not single and clock.counts_host and all(side.is_slow for side in sides):
            single = [Reading(ms := 1e3 * side.quickest_run_seconds / setup.case.steps, ms) for side in sides]
        single = single or one_run.sample_each(works)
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


def _plan(clock: Clock, sides: Sequence[BoundSide], single: list[Reading], setup: Setup) -> SamplePlan:
    settings, steps = setup.settings, setup.case.steps
    example = [array for side in sides for array in side.example]
    queues = not clock.waits_for_each and any(side.work.is_asynchronous for side in sides)
    by_host = queues and clock.counts_host
    # Libraries differ tenfold in what their wait costs, so each side has its own floor.
    floors = [floor_ms(side.example, setup.wall) if queues else 0.0 for side in sides]
    waited = Sizing(clock, settings.budget, steps, max(side.state_bytes for side in sides))
    sizing = (
        replace(waited, floor_ms=max(floors), fills_gpu_queue=bool(on_gpu(example))) if by_host else waited
    )
    costs, asked = [Cost(*each) for each in single], sizing.whole(settings.repeats or 0)
    queued = _queued_costs(sides, costs, sizing, asked, floors) if queues else costs
    waits = clock.waits_for_each or queued is None
    sizing, costs = (waited, costs) if queued is None else (sizing.burying(costs, queued), queued)

    if settings.cache == "cold" and not (by_host and _can_rotate(sides, setup.inputs)):
        return SamplePlan(clock.name, steps, waits)
    if settings.sustain and not asked:
        slot_ms = min(LONGEST_MS, settings.sustain * 1e3 / 10)
        fit = int(slot_ms / max(1e-3, *(cost.mean for cost in costs)))
        return SamplePlan(clock.name, steps * max(1, min(fit, _MOST_SUSTAINED) // steps), waits)
    alike = SamplePlan(clock.name, asked or sizing.calls(costs), waits)
    if asked or not by_host or max(costs).best < _FAR_APART * min(costs).best:
        return alike
    counts = sizing.calls_apart(costs)
    apart = SamplePlan(clock.name, min(counts), waits, tuple(count // min(counts) for count in counts))
    if max(costs).best > LONGEST_MS:
        return apart
    # Noise can make like sides look apart, and samples of unequal length would then be interrupted unequally.
    slow, quick = (sides[costs.index(pick(costs))].work for pick in (max, min))
    rounds = few_rounds(make_timer(clock, apart, sides, setup), [slow, quick], settings.budget)
    return apart if all(first > _STILL_APART * second for first, second in rounds) else alike


def _queued_costs(
    sides: Sequence[BoundSide], single: list[Cost], sizing: Sizing, asked: int, floors: list[float]
) -> list[Cost] | None:
    """A single call is mostly its wait, so only a short queue shows what one more adds.

    None if a queue hurts a side, so that each call has to be waited for.
    """
    clock, costs = sizing.clock, list(single)
    for at, (side, floor) in enumerate(zip(sides, floors, strict=True)):
        most = asked or sizing.calls([costs[at], min(costs)], APART_MS * clock.counts_host)
        if (depth := sizing.whole(min(most, QUEUE))) > 1:
            wait_ms = floor * clock.counts_host
            if not (ms := queued_ms(side, Timer(clock, depth), wait_ms, sizing.budget)):
                return None
            if sizing.fills_gpu_queue:
                # A single call pays the whole wait, and each of the queue's calls a share of it.
                wait_ms = floor = max(floor, (costs[at].best - ms) * depth / (depth - 1))
            costs[at] = Cost(max(ms - wait_ms / depth, ms / 4), max(costs[at].mean - floor, ms))
    return costs


def _can_rotate(sides: Sequence[BoundSide], inputs: GuardedInputs) -> bool:
    """Only the inputs are copied. Much data of a side's own, such as packed weights, would stay warm."""
    # Autograd knows a tensor by its identity.
    if any(library_of(array).asks_for_gradient(array) for array in inputs.arrays):
        return False
    given = {id(array): array.nbytes for array in inputs.arrays}
    own = [
        bytes_of(each for each in arrays_in((side.fn, inputs.values), Role.HELD) if id(each) not in given)
        for side in sides
    ]
    return 10 * max(own) < sum(given.values())
