"""Warming up two arms and sampling them in counterbalanced blocks."""

import gc
import math
import random
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Side
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, in_blocks
from qsabench.stats.schedule import block_order
from qsabench.stats.stopping import is_enough, next_look
from qsabench.timing.calls import Call
from qsabench.timing.clocks import Clock, Reading
from qsabench.timing.timer import Timer

Calls = Mapping[Side, Call]

_FEWEST_BLOCKS = 3
# Keeps a trial's line in the result under a megabyte.
_MOST_BLOCKS = 5000
_FIRST_WARM_LOOK = 9
_SHORTEST_WARM_UP_S = 0.02
_SETTLED = 0.98


@dataclass
class Samples:
    order: list[Side] = field(default_factory=list)
    readings: dict[Side, list[Reading]] = field(default_factory=lambda: {side: [] for side in SIDES})
    seconds: float = 0.0

    def ms(self, side: Side) -> list[float]:
        return [reading.ms for reading in self.readings[side]]


def warm_up(clock: Clock, calls: Calls, settings: Settings) -> dict[Side, Reading]:
    """Call both arms in turn until neither is getting faster. Returns each one's quickest call."""
    readings: dict[Side, list[Reading]] = {side: [] for side in calls}
    start, rounds, look = clock.seconds(), 0, _FIRST_WARM_LOOK
    while rounds != settings.warmup:
        for side, reading in zip(calls, clock.time_each(list(calls.values()), 1), strict=True):
            readings[side].append(reading)
        rounds += 1
        if settings.warmup is None:
            elapsed = clock.seconds() - start
            if elapsed > settings.budget / 3:
                break
            if rounds >= look:
                if elapsed >= _SHORTEST_WARM_UP_S and all(map(_is_settled, readings.values())):
                    break
                look = rounds * 3 // 2
    return {side: min(taken) for side, taken in readings.items() if taken}


def sample_blocks(timer: Timer, calls: Calls, settings: Settings, coin: random.Random) -> Samples:
    """Sample until the interval is narrow enough, the budget is spent, or `settings.blocks` is reached."""
    samples = Samples()
    fewest = FEWEST_TRUSTED_BLOCKS if settings.sustain else _FEWEST_BLOCKS
    mirror = coin if settings.order == "mirrored" else None
    blocks, look = 0, settings.blocks or next_look(0)
    with collector_paused():
        while blocks < (settings.blocks or _MOST_BLOCKS):
            left = math.inf if settings.blocks else settings.budget - samples.seconds
            batch = int(min(timer.batch_seconds, left) * blocks / samples.seconds) if samples.seconds else 1
            batch = max(1, min(batch, look - blocks))
            order = [side for _ in range(batch) for side in block_order(SIDES, mirror)]
            start = timer.clock.seconds()
            readings = timer.sample_each([calls[side] for side in order])
            samples.seconds += timer.clock.seconds() - start
            for side, reading in zip(order, readings, strict=True):
                samples.readings[side].append(reading)
            samples.order += order
            blocks += batch
            # Between blocks, and only young objects: outputs in reference cycles must not pile up.
            gc.collect(0)
            if settings.blocks:
                continue
            if blocks >= fewest and samples.seconds * (blocks + 1) / blocks > settings.budget:
                break
            if blocks >= look:
                control, candidate = (in_blocks(samples.ms(side)) for side in SIDES)
                if is_enough(control, candidate, timer.tick_ms, settings.threshold):
                    break
                look = next_look(blocks)
    return samples


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_settled(readings: list[Reading]) -> bool:
    third = len(readings) // 3
    middle, last = ([reading.ms for reading in part] for part in (readings[third:-third], readings[-third:]))
    return statistics.median(last) >= _SETTLED * statistics.median(middle)
