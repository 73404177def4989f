"""Decoding at positions that are new to the process, as real generation does at every step.

Samples that all start where the prompt ends keep the context at the length that was asked for. But they hide
work that is done once for each position, such as compiling anew.
"""

import time
from collections.abc import Callable
from typing import Any

from qsabench.arrays import finish
from qsabench.base.collector import collector_paused
from qsabench.models.calls import arrays_in, separate_copy
from qsabench.models.load import LanguageModel
from qsabench.models.observed import counting_calls
from qsabench.models.phases import Decode, Decoding, fill
from qsabench.models.variant import Variant

# A side pays for new positions if so many steps are this much slower than their repeats, before two are not.
_SLOWER, _HITS, _MISSES = 1.1, 12, 2
# So many more have their calls of Python functions counted.
_TRACED = 4
_MOST_LOOKS = _HITS + _MISSES + _TRACED


class Positions:
    """Chooses where the timed samples of `phase` start. Once it `moves_on`, no two share a position."""

    def __init__(
        self, loaded: LanguageModel, phase: Decode, seconds: Callable[[], float] = time.perf_counter
    ) -> None:
        self._loaded, self._phase, self._seconds = loaded, phase, seconds
        self._start = phase.reach - phase.steps
        self._next = self._first = max(phase.reach, self._start + _MOST_LOOKS)
        self._caches: dict[Variant, tuple[list[Any], int]] = {}
        self.moves_on = False

    def look_at(self, variant: Variant) -> None:
        """Hold steps of `variant`, which has not decoded yet, against their repeats."""
        if not self._loaded.fits(self._first + self._phase.steps):
            return
        cache, hits, misses = self._step(variant, self._phase.filled(variant))[0], 0, 0
        while hits < _HITS and misses < _MISSES:
            (after, first), (_, again) = self._step(variant, cache), self._step(variant, cache)
            is_slower = first > _SLOWER * again
            cache, hits, misses = after, hits + is_slower, misses + (not is_slower)
        self.moves_on |= hits == _HITS or self._does_more_at_first(variant, cache)

    def timed_state(self, variant: Variant) -> Decoding:
        if not self.moves_on:
            return Decoding(separate_copy(self._phase.filled(variant)))
        # A model with a table of positions has to start over.
        if not self._loaded.fits(self._next + self._phase.steps):
            self._next, self._caches = self._first, {}
        cache, length = self._caches.get(variant) or (separate_copy(self._phase.filled(variant)), self._start)
        fill(variant, self._loaded.tokens(self._next, len(self._phase.prompt))[:, length:], cache)
        self._caches[variant] = cache, self._next
        self._next += self._phase.steps
        return Decoding(separate_copy(cache))

    def _does_more_at_first(self, variant: Variant, cache: list[Any]) -> bool:
        """Whether new positions run more Python, as in a trace, which no noise hides. It evaluates none."""
        token, counts = self._phase.inputs[0][:, :1], []
        for _ in range(2):
            own = separate_copy(cache)
            with collector_paused(), counting_calls() as calls:
                for _ in range(_TRACED):
                    variant(token, cache=own)
            counts.append(calls.total())
        return counts[0] > counts[1]

    def _step(self, variant: Variant, cache: list[Any]) -> tuple[list[Any], float]:
        """A copy of `cache` after one more token, and the seconds that this took."""
        finish(arrays_in(state := Decoding(separate_copy(cache))))
        start = self._seconds()
        finish([self._phase.step(variant, *self._phase.inputs, state)])
        return state.cache, self._seconds() - start
