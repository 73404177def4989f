"""Outputs that were plain numbers, whose one array hides the type of each."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from qsabench.arrays import Array, is_float
from qsabench.arrays.walk import Leaves, Place
from qsabench.checks.precision import Precision, coarsest, precision_of


def own_precision(place: Place, leaf: Array, inputs: Sequence[Array]) -> Precision:
    """A Python float is float64, whatever precision it was computed in, so it gets that of the `inputs`."""
    one_of_each_type = {type(number): number for number in place.numbers}
    if is_float(leaf) and one_of_each_type.keys() & {float, complex}:
        return coarsest(inputs)
    return max(map(precision_of, [leaf, *map(np.asarray, one_of_each_type.values())]))


class IntegersApart:
    """Sets the integers among floats apart: in `(score, id)`, the id's size must buy the score no slack.

    An integer of the control's counts as one only where the candidate has a whole number too:
    `max(0, x)` is of either type.
    """

    def __init__(self, control: Leaves, candidate: Leaves) -> None:
        self._integers = {}
        for place in control:
            integers = np.array([isinstance(number, int | np.integer) for number in place.numbers], bool)
            if integers.any() and control[place].dtype.kind == "f":
                with np.errstate(invalid="ignore"):
                    self._integers[place] = integers & (np.asarray(candidate[place].tolist()) % 1 == 0)

    def __call__(self, leaves: Leaves) -> Leaves:
        """`leaves` with zeros in place of those integers, which become outputs of their own."""
        changed: dict[Place, Any] = {}
        for place, integers in self._integers.items():
            numbers, part = np.asarray(leaves[place].tolist()), f"{place.path}'s integer part"
            with np.errstate(invalid="ignore"):
                changed[replace(place, path=part, numbers=())] = np.where(integers, numbers, 0).astype(
                    np.int64
                )
            changed[place] = np.where(integers, 0.0, numbers)
        return ChainMap(changed, cast(Any, leaves)) if changed else leaves
