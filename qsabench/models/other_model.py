"""Another model as a candidate, which may be of another library and lay its arrays out otherwise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qsabench.arrays import is_float, to_mlx
from qsabench.checks.failure import fail
from qsabench.models.calls import map_arrays
from qsabench.models.layouts import AxisMove, layouts, nearest_layout
from qsabench.models.libraries import array_like
from qsabench.models.load import ModuleWithInputs
from qsabench.models.variant import Variant, stock

# Two arrays hold the same values if they differ by less than 16 bits would make them.
_SAME = 2**-7

# Which array of one model gives an array of the other, and in what layout.
_Source = tuple[int, AxisMove] | None


def in_the_place_of(ours: ModuleWithInputs, theirs: ModuleWithInputs) -> Variant:
    """The model `theirs`, such that it takes the inputs of `ours`, and gives outputs of the same form."""
    variant, own_inputs = stock(theirs), (theirs.inputs, theirs.keywords)
    inputs = _sources((ours.inputs, ours.keywords), own_inputs)

    def run(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = _filled(own_inputs, inputs, (args, kwargs))
        return call(*args, **kwargs)

    example, returned = ours.model(*ours.inputs, **ours.keywords), run(variant, ours.inputs, ours.keywords)
    if not all(outputs := _sources(returned, example, by_values=True)):
        found, wanted = ([list(array.shape) for array in _arrays(each)] for each in (returned, example))
        raise fail("mismatch", f"The other model's outputs have the shapes {found}, in place of {wanted}.")
    return replace(variant, adapter=lambda *call: _filled(example, outputs, run(*call)))


def _sources(given: Any, wanted: Any, by_values: bool = False) -> list[_Source]:
    """For each array in `wanted`, the one in `given` with its values, or else the next one that fits it.

    Inputs may have been drawn by two generators, so their values count only if they are the same.
    """
    unused, found = dict(enumerate(map(to_mlx, _arrays(given)))), list[_Source]()
    for array in map(to_mlx, _arrays(wanted)):
        alike = {at: each for at, each in unused.items() if is_float(each) == is_float(array)}
        fitting = [(at, near) for at, each in alike.items() if (near := nearest_layout(each, array))]
        if not fitting:
            found.append(None)
            continue
        at, (layout, _) = next((each for each in fitting if each[1][1] < _SAME), fitting[0])
        if not by_values and dict(fitting)[at][1] >= _SAME:
            layout = layouts(unused[at].shape, array.shape)[0]
        found.append((at, layout))
        del unused[at]
    return found


def _filled(form: Any, sources: list[_Source], values: Any) -> Any:
    """`form`, with the arrays of `values` in the place of those that have a source."""
    arrays, remaining = _arrays(values), iter(sources)

    def converted(own: Any) -> Any:
        source = next(remaining)
        return array_like(own, source[1].of(to_mlx(arrays[source[0]]))) if source else own

    return map_arrays(converted, form)


def _arrays(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    map_arrays(note, value)
    return found
