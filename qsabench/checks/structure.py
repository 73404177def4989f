"""Whether two functions' outputs have the same places, shapes and dtypes."""

from typing import Any

from qsabench.arrays import dtype_name, is_array
from qsabench.arrays.walk import Leaves, Place
from qsabench.result.warnings import listed


def other_structure(control: Leaves, candidate: Leaves, any_precision: bool = False) -> str | None:
    """How the structures differ, if they do."""
    if control.keys() != candidate.keys():
        if missing := [place for place in control if place.is_gradient and place not in candidate]:
            return f"{missing[0]} is not computed, although the control computes it."
        return f"The outputs are {listed(map(str, candidate))} in place of {listed(map(str, control))}."
    for place, expected in control.items():
        if kind_of(found := candidate[place], any_precision) != kind_of(expected, any_precision):
            return f"{place} is {kind_of(found):.200} in place of {kind_of(expected):.200}."
    return None


def alike(control: Leaves, candidate: Leaves) -> list[Place]:
    """The places that have one dtype and shape on both sides."""
    return [at for at in control if at in candidate and kind_of(control[at]) == kind_of(candidate[at])]


def kind_of(leaf: Any, any_precision: bool = False) -> str:
    """An array's dtype and shape, or a constant's text."""
    if not is_array(leaf):
        return repr(leaf)
    return f"{'complex' in dtype_name(leaf) if any_precision else dtype_name(leaf)} {list(leaf.shape)}"
