"""Outputs that were plain numbers, whose one array hides the type of each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qsabench.arrays import Array, is_float
from qsabench.arrays.tree import Leaves, numbers_in
from qsabench.checks.precision import Precision, coarsest, precision_of


def own_precision(leaf: Array, inputs: Sequence[Array]) -> Precision:
    """A Python float is float64, whatever precision it was computed in, so it gets that of the `inputs`."""
    one_of_each_type = {type(number): number for number in numbers_in(leaf)}
    if is_float(leaf) and one_of_each_type.keys() & {float, complex}:
        return coarsest(inputs)
    return max(map(precision_of, [leaf, *map(np.asarray, one_of_each_type.values())]))


class IntegersApart:
    """In `(score, id)`, the id must be equal, and its size must buy the score no slack.

    An integer of the control's counts as one only where the candidate has a whole number too:
    `max(0, x)` is of either type.
    """

    def __init__(self, control: Mapping[str, Any], candidate: Mapping[str, Any]) -> None:
        self._places = {}
        for path, leaf in control.items():
            integers = np.array([isinstance(number, int | np.integer) for number in numbers_in(leaf)], bool)
            if integers.any() and leaf.dtype.kind == "f":
                with np.errstate(invalid="ignore"):
                    self._places[path] = integers & (np.asarray(candidate[path].tolist()) % 1 == 0)

    def __call__(self, leaves: Mapping[str, Any]) -> Leaves:
        """`leaves` with zeros in place of those integers, which become outputs of their own."""
        found = dict(leaves)
        for path, places in self._places.items():
            numbers = np.asarray(leaves[path].tolist())
            with np.errstate(invalid="ignore"):
                found[f"{path}'s integer part"] = np.where(places, numbers, 0).astype(np.int64)
            found[path] = np.where(places, 0.0, numbers)
        return found
