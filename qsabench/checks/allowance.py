"""The time for a series of checks, which one slow check does not use up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Three steps fit, however long each takes.
_LARGEST_SHARE = 0.33


class Allowance:
    """A step may be slow only once, as when it compiles. So none is charged more than a share."""

    def __init__(self, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self.left = seconds

    def has_room(self, expected_s: float) -> bool:
        return expected_s < self._seconds and self._charge(expected_s) <= self.left

    @contextmanager
    def step(self, granted_s: float = 0.0) -> Iterator[None]:
        """A step that was told to go on for `granted_s` pays for that much in full."""
        start = self._now()
        yield
        taken = self._now() - start
        self.left -= max(self._charge(taken), min(taken, granted_s))

    def _charge(self, seconds: float) -> float:
        return min(seconds, _LARGEST_SHARE * self._seconds)
