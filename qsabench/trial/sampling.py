"""The one sampling loop. A trial, a gate and a race differ only in their schedule and in who is timed."""

import gc
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Generic

from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Side
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS
from qsabench.stats.schedule import Blocks, Schedule, T
from qsabench.stats.stopping import is_enough


class Sampler(Generic[T]):
    """Takes the rounds of `schedule` until it has finished, or the next one would not fit in the `budget`.

    `take` gives a reading for each side that it is asked for, in that order. `clock` keeps the budget.
    """

    def __init__(
        self,
        schedule: Schedule[T],
        take: Callable[[Sequence[T]], Sequence[Reading]],
        clock: Clock,
        budget: float = math.inf,
        fewest_rounds: int = 1,
    ) -> None:
        self._schedule, self._take, self._clock = schedule, take, clock
        self._budget, self._fewest_rounds = budget, fewest_rounds
        self.order: list[T] = []
        self.readings: dict[T, list[Reading]] = defaultdict(list)
        self.seconds = 0.0

    @property
    def is_done(self) -> bool:
        rounds = self._schedule.rounds
        spent = rounds >= self._fewest_rounds and self.seconds * (rounds + 1) / rounds > self._budget
        return self._schedule.finished or spent

    def run(self, pause_after: float = math.inf) -> None:
        """With `pause_after`, return after about so many seconds. A later call carries on."""
        pause_at = self.seconds + pause_after
        with collector_paused():
            while not self.is_done and self.seconds <= pause_at:
                self._take_rounds([self._schedule.next_order() for _ in range(self._batch())])
                # Between rounds, and only young objects: outputs in reference cycles must not pile up.
                gc.collect(0)

    def ms(self, side: T) -> list[float]:
        return [reading.ms for reading in self.readings[side]]

    def _batch(self) -> int:
        """How many rounds to take at once."""
        rounds, seconds = self._schedule.rounds, min(self._clock.batch_seconds, self._budget - self.seconds)
        fitting = int(seconds * rounds / self.seconds) if self.seconds else 1
        return max(1, min(fitting, self._schedule.next_look - rounds))

    def _take_rounds(self, orders: list[list[T]]) -> None:
        sides, start = [side for order in orders for side in order], self._clock.seconds()
        readings = self._take(sides)
        self.seconds += self._clock.seconds() - start
        self.order += sides
        for side, reading in zip(sides, readings, strict=True):
            self.readings[side].append(reading)
        remaining = iter(readings)
        for order in orders:
            self._schedule.record(order, [next(remaining).ms for _ in order])


def sample_blocks(
    timer: Timer, works: Mapping[Side, Workload], settings: Settings, coin: random.Random
) -> Sampler[Side]:
    """Sample until the interval is narrow enough, the budget is spent, or `settings.blocks` is reached."""
    mirror = coin if settings.order == "mirrored" else None
    if settings.blocks:
        blocks, budget = Blocks(SIDES, mirror, settings.blocks), math.inf
    else:
        is_narrow = partial(is_enough, tick=timer.tick_ms, threshold=settings.threshold)
        blocks, budget = Blocks(SIDES, mirror, is_enough=is_narrow), settings.budget
    fewest = FEWEST_TRUSTED_BLOCKS if settings.sustain else 1
    sampler = Sampler[Side](
        blocks, lambda order: timer.sample_each([works[side] for side in order]), timer.clock, budget, fewest
    )
    sampler.run()
    return sampler


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
