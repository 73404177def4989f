"""Running a side on an input that it may refuse, never finish, or crash on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from qsabench.arrays import loaded
from qsabench.arrays.exchange import StoredLeaves
from qsabench.arrays.fingerprint import digest_of
from qsabench.checks.failure import Failed
from qsabench.checks.side import BoundSide, Disturbance
from qsabench.checks.time_limit import TimedOut, time_limit
from qsabench.checks.variations import Kind, Variation

# A run may take this many times the side's first one, and so many seconds more. One stall is no hang, so it
# gets a second try.
_FIRST_RUNS, _TRIES_S = 20, (1.0, 5.0)
# Other dtypes, strides or sizes may need new kernels, while a cache had those of the first run.
COMPILING_SECONDS = 30.0


class Refused(Exception):
    """A side raised on an input, or did not end in time."""


class Fatal(Refused):
    """A side ended an earlier worker on this input, by a crash or in a loop that could not be interrupted."""

    def __str__(self) -> str:
        return "It crashes or hangs."


@dataclass
class Attempts:
    """`fatal` has the names of the attempts that ended earlier workers, and `subjects` names each side.

    In a worker, `note` is told each attempt's name and its limit in seconds, and None when it is over.
    """

    fatal: frozenset[str] = frozenset()
    note: Callable[[str | None, float], None] | None = None
    subjects: dict[str, str] = field(default_factory=dict)
    _stopped: set[object] = field(default_factory=set)

    def run(self, side: BoundSide, variation: Variation, disturb: Disturbance | None = None) -> StoredLeaves:
        """What is compared of `side`, while the inputs are those of `variation`. Raises `Refused`.

        With `disturb`, they are a changed copy of those, such as one in wider floats.
        """
        name = digest_of([side.who, self.subjects.get(side.who), variation.drawn_again(0).key, not disturb])
        # Where one edge of an array has stopped a side, the others mostly would too.
        edges = (
            side.who,
            self.subjects.get(side.who),
            variation.operands if variation.kind is Kind.EDGE else variation,
        )
        if edges in self._stopped:
            raise Refused("It was not tried.")
        if name in self.fatal:
            self._stopped.add(edges)
            raise Fatal
        for least in (COMPILING_SECONDS,) if disturb or variation.layout else _TRIES_S:
            seconds = least + _FIRST_RUNS * side.first_run_seconds
            with suppress(TimedOut), self._attempt(name, seconds):
                return side.again(variation.seeds, disturb)
        self._stopped.add(edges)
        raise Refused(f"It did not end in {seconds:.0f} s.")

    @contextmanager
    def _attempt(self, name: str, seconds: float) -> Iterator[None]:
        if self.note:
            self.note(name, seconds)
        try:
            with ExitStack() as stack:
                for library in loaded():
                    stack.enter_context(library.compiling_nothing())
                # The user did not choose this input, so NumPy's warnings of an overflow would only puzzle.
                with time_limit(seconds), np.errstate(all="ignore"):
                    yield
        except Failed as failed:
            raise Refused(failed.failure.message) from None
        finally:
            # After a fault on the device, the name stays noted, and the worker is replaced.
            for library in loaded():
                library.check_device()
            if self.note:
                self.note(None, 0)
