"""Giving arrays other values for a while."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from qsabench.arrays import Array, finish, library_of

# What read-only mappings, overlapping arrays and arrays without arithmetic raise.
CANNOT_WRITE = (ValueError, TypeError, RuntimeError, AttributeError, OverflowError)


def try_assign(array: Array, values: Array) -> bool:
    """Write `values` into `array`, if that can be done."""
    try:
        with library_of(array).working_on(array):
            library_of(array).overwrite(array, values)
        finish([array])
    except CANNOT_WRITE:
        return False
    return True


@contextmanager
def overwritten(changes: Sequence[tuple[Array, Array, Array]]) -> Iterator[set[int]]:
    """A block in which arrays hold new values: `changes` are (array, new values, its own values).

    Gives the ids of those that could be written.
    """
    try:
        yield {id(array) for array, new, _ in changes if try_assign(array, new)}
    finally:
        for array, _, own in changes:
            try_assign(array, own)


def with_arrays(values: tuple[Any, ...], arrays: Mapping[int, Array]) -> tuple[Any, ...]:
    """A copy of `values` in which each array is replaced by the one that `arrays` has for its id."""
    return copy.deepcopy(values, dict(arrays))
