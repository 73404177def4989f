"""A lazy array library and its adapter: all that it takes to add one, besides a line in `LIBRARIES`."""

import sys

import numpy as np

from qsabench.arrays.library import Library


class LazyArray:
    """Its values are computed when they are first needed."""

    def __init__(self, compute, shape, dtype):
        self._compute, self.shape, self.dtype, self.ndim = compute, shape, dtype, len(shape)
        self.nbytes = int(np.prod(shape)) * dtype.itemsize

    def force(self):
        values = self._compute()
        self._compute = lambda: values
        return values

    def apply(self, function):
        values = self.force()
        return LazyArray(lambda: function(values), self.shape, self.dtype)

    def __mul__(self, other):
        return array(self.force() * other.force())


def array(values):
    return LazyArray(lambda: values, values.shape, values.dtype)


def _force(outputs):
    for each in outputs if isinstance(outputs, list) else [outputs]:
        each.force()


class LazyArrays(Library):
    xp = sys.modules[__name__]
    array_type = LazyArray

    def submitter(self, example):
        return _force

    def waiter(self, example):
        return _force

    def read(self, lazy):
        return lazy.force()

    def like(self, lazy, values):
        return array(values.astype(lazy.dtype))

    def copy(self, lazy):
        return array(lazy.force().copy())

    def overwrite(self, lazy, values):
        lazy._compute = self.copy(values).force

    def poisoned_like(self, lazy):
        return array(np.full(lazy.shape, np.nan))
