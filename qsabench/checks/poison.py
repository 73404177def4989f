"""Making sure that output which a kernel never writes cannot look right."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from qsabench.arrays import Array, by_library, finish, is_float, library_of, snapshot
from qsabench.checks.failure import Failed
from qsabench.checks.inputs import GuardedInputs, changing, try_assign
from qsabench.checks.side import BoundSide

_COPIES = 3
_LARGE_BYTES = 2**28


def poison_free_buffers(like: Iterable[Any]) -> None:
    """Fill the buffers that the allocators will hand out next for arrays `like` these.

    A freed buffer often holds the control's correct answer, which a candidate that skips a tile would
    inherit.
    """
    for library, arrays in by_library(like).items():
        library.release_cache()
        copies = [array for array in arrays for _ in range(1 if array.nbytes > _LARGE_BYTES else _COPIES)]
        finish([library.poisoned_like(array) for array in copies])


def poison_scratch(side: BoundSide, inputs: GuardedInputs) -> None:
    """Run `side` on other values, so that any buffer which it shares with the next side holds wrong ones.

    That reaches buffers which are never returned, in native code too. Only libraries whose kernels write in
    place have them.
    """
    floats = [array for array in inputs.arrays if is_float(array) and library_of(array).writes_in_place]
    if floats:
        inputs.scale(floats)
        # It may refuse such values.
        with suppress(Failed):
            side.run()
        inputs.restore(floats)


@contextmanager
def leaving_no_answers(side: BoundSide, inputs: GuardedInputs) -> Iterator[None]:
    """Poison the scratch of `side` after the block. One that was refused may have left right values too."""
    try:
        yield
    except Failed as failed:
        if failed.failure.status in ("mismatch", "invalid"):
            poison_scratch(side, inputs)
        raise
    poison_scratch(side, inputs)


@contextmanager
def poisoned(arrays: Sequence[Array]) -> Iterator[None]:
    """Make every element of `arrays` wrong, in place, until the block ends."""
    saved = [snapshot(array) for array in arrays]
    try:
        for array, values in zip(arrays, saved, strict=True):
            # Some dtypes have no arithmetic.
            with changing(array):
                try_assign(array, values * math.nan if is_float(array) else ~values)
        finish(arrays)
        yield
    finally:
        for array, values in zip(arrays, saved, strict=True):
            try_assign(array, values)
