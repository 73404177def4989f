"""The order of the samples, and when there are enough of them."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from qsabench.stats.estimate import Times, in_blocks
from qsabench.stats.stopping import next_look

T = TypeVar("T", bound=Hashable)

# Keeps a trial's line in the result under a megabyte.
MOST_BLOCKS = 5000


class Schedule(Protocol[T]):
    """Rounds of samples. Nothing is decided before round `next_look`, so those may be taken at once."""

    rounds: int
    next_look: int
    finished: bool

    def next_order(self) -> list[T]: ...
    def record(self, order: Sequence[T], times: Sequence[float]) -> None: ...


class Blocks(Generic[T]):
    """A round is ABBA, which cancels steady drift. By `coin` it is BAAB, which also cancels any rhythm.

    It ends after `most` blocks, or when `is_enough` says so of the two sides' [blocks, 2] times.
    """

    def __init__(
        self,
        sides: tuple[T, T],
        coin: random.Random | None,
        most: int = MOST_BLOCKS,
        is_enough: Callable[[Times, Times], bool] | None = None,
    ) -> None:
        self._coin, self._most, self._is_enough = coin, most, is_enough
        self.times: dict[T, list[float]] = {side: [] for side in sides}
        self.rounds, self.finished = 0, False
        self.next_look = min(next_look(0), most) if is_enough else most

    def next_order(self) -> list[T]:
        a, b = self.times
        return [b, a, a, b] if self._coin and self._coin.random() < 0.5 else [a, b, b, a]

    def record(self, order: Sequence[T], times: Sequence[float]) -> None:
        for side, time in zip(order, times, strict=True):
            self.times[side].append(time)
        self.rounds += 1
        if self.rounds >= self.next_look:
            first, second = map(in_blocks, self.times.values())
            self.finished = self.rounds >= self._most or bool(
                self._is_enough and self._is_enough(first, second)
            )
            self.next_look = min(next_look(self.rounds), self._most)


class Rounds(Generic[T]):
    """A round is one sample of the only side. It ends after `most`, or when `is_enough` says so of them."""

    def __init__(
        self, side: T, most: int, is_enough: Callable[[Sequence[float]], bool] | None = None
    ) -> None:
        self._side, self._most, self._is_enough, self._times = side, most, is_enough, list[float]()
        self.rounds, self.finished = 0, False
        self.next_look = min(next_look(0), most) if is_enough else most

    def next_order(self) -> list[T]:
        return [self._side]

    def record(self, order: Sequence[T], times: Sequence[float]) -> None:
        self._times += times
        self.rounds += 1
        if self.rounds >= self.next_look:
            self.finished = self.rounds >= self._most or bool(
                self._is_enough and self._is_enough(self._times)
            )
            self.next_look = min(next_look(self.rounds), self._most)
