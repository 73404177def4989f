"""The one sampling loop. A trial, a gate and a race differ only in their schedule and in who is timed."""

import gc
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic

from qsabench.base.collector import collector_paused
from qsabench.clocks.calls import Workload
from qsabench.clocks.timer import Timer
from qsabench.clocks.wall import Clock, Reading
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Side
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, in_blocks
from qsabench.stats.schedule import Blocks, Schedule, T
from qsabench.stats.stopping import is_enough, is_plain_enough, shows_stalls

# Sampling that is over sooner than this is never cut short.
_WORTH_SAVING_S = 0.1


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

    def insist_on(self, rounds: int) -> None:
        """Take so many in all, whatever the budget."""
        self._fewest_rounds = rounds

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
    readings = _ReadingAhead(lambda order: timer.sample_each([works[side] for side in order]))
    sampler = Sampler[Side](blocks, readings.take, timer.clock, budget, fewest)
    if settings.blocks or settings.sustain or not _ends_early(sampler, blocks, readings, timer, budget):
        sampler.run()
    sampler.order = readings.in_true_order(len(sampler.order))
    return sampler


class _ReadingAhead:
    """Samples of one side that were taken early stand for its next ones."""

    def __init__(self, take: Callable[[Sequence[Side]], Sequence[Reading]]) -> None:
        self._take, self._order = take, list[Side]()
        self._ahead: dict[Side, deque[Reading]] = {side: deque() for side in SIDES}

    def read_ahead(self, side: Side, count: int) -> list[float]:
        self._order += [side] * count
        self._ahead[side] += self._take([side] * count)
        return [reading.ms for reading in self._ahead[side]]

    def take(self, order: Sequence[Side]) -> Sequence[Reading]:
        held = [self._ahead[side].popleft() if self._ahead[side] else None for side in order]
        missing = [side for side, reading in zip(order, held, strict=True) if reading is None]
        self._order += missing
        fresh = iter(self._take(missing))
        return [reading or next(fresh) for reading in held]

    def in_true_order(self, count: int) -> list[Side]:
        """The sides of the `count` samples that were used."""
        seen, order = Counter[Side](), []
        for side in self._order:
            seen[side] += 1
            if seen[side] <= count // 2:
                order.append(side)
        return order


def _ends_early(
    sampler: Sampler[Side], blocks: Blocks[Side], readings: _ReadingAhead, timer: Timer, budget: float
) -> bool:
    """Sample towards the first look, and say whether a plain gap makes the rest needless.

    Only a rare stall of the quicker side could close such a gap. So that side still gets all of its samples,
    which cost little, and they count if one of them stalls.
    """
    first_look = blocks.next_look
    sampler.run(pause_after=_WORTH_SAVING_S)
    while not sampler.is_done and blocks.rounds <= first_look // 2:
        if is_plain_enough(
            in_blocks(sampler.ms("control")), in_blocks(sampler.ms("candidate")), timer.tick_ms
        ):
            quick, start = min(SIDES, key=lambda side: sampler.ms(side)[0]), timer.clock.seconds()
            left = min(first_look, int(budget * blocks.rounds / sampler.seconds)) - blocks.rounds
            with collector_paused():
                further = readings.read_ahead(quick, 2 * max(1, left))
            sampler.seconds += timer.clock.seconds() - start
            if not shows_stalls(sampler.ms(quick), further):
                return True
            sampler.insist_on(blocks.rounds + max(1, left))
            return False
        sampler.run(pause_after=0)
    return False
