"""Another model as a candidate, which may be of another library and lay its arrays out otherwise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qsabench.arrays import is_float, to_mlx
from qsabench.checks.failure import fail
from qsabench.models.calls import floats_in, map_arrays
from qsabench.models.layouts import AxisMove, layouts, nearest_layout, relative_error
from qsabench.models.libraries import array_like
from qsabench.models.load import ModuleWithInputs
from qsabench.models.variant import Variant, stock

# Two arrays hold the same values if they differ by less than 16 bits would make them.
_SAME = 2**-7
# The first of an array's layouts: as it is, and with the channels moved either way.
_GUESSES = range(3)

# Which array of one model gives an array of the other, and in what layout.
_Source = tuple[int, AxisMove] | None


def in_the_place_of(ours: ModuleWithInputs, theirs: ModuleWithInputs) -> Variant:
    """The model `theirs`, such that it takes the inputs of `ours`, and gives outputs of the same form.

    Where the shapes allow several layouts, as [1, 4, 4, 4] does, the nearest outputs decide.
    """
    variant, own_inputs = stock(theirs), (theirs.inputs, theirs.keywords)
    example = ours.model(*ours.inputs, **ours.keywords)

    def adapted(inputs: tuple[_Source, ...]) -> tuple[float, Variant]:
        def run(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            args, kwargs = _filled(own_inputs, inputs, (args, kwargs))
            return call(*args, **kwargs)

        returned = run(variant, ours.inputs, ours.keywords)
        if not all(outputs := _sources(returned, example)):
            raise fail(
                "mismatch",
                f"The other model's outputs have the shapes {_shapes(returned)}, in place of "
                f"{_shapes(example)}. Its inputs have {_shapes(own_inputs)}, for "
                f"{_shapes((ours.inputs, ours.keywords))}.",
            )
        pairs = zip(floats_in(example), floats_in(_filled(example, outputs, returned)), strict=True)
        error = sum(relative_error(*pair) for pair in pairs)
        return error, replace(variant, adapter=lambda *call: _filled(example, outputs, run(*call)))

    ways = dict.fromkeys(_sources((ours.inputs, ours.keywords), own_inputs, guess) for guess in _GUESSES)
    return min(map(adapted, ways), key=lambda each: each[0])[1]


def _sources(given: Any, wanted: Any, guess: int | None = None) -> tuple[_Source, ...]:
    """For each array in `wanted`, the one in `given` with its values, or else the next one that fits it.

    Inputs may have been drawn by two generators. If their values are not the same, `guess` picks a layout.
    """
    unused, found = dict(enumerate(map(to_mlx, _arrays(given)))), list[_Source]()
    for array in map(to_mlx, _arrays(wanted)):
        alike = {at: each for at, each in unused.items() if is_float(each) == is_float(array)}
        fitting = [(at, near) for at, each in alike.items() if (near := nearest_layout(each, array))]
        if not fitting:
            found.append(None)
            continue
        at, (layout, error) = next((each for each in fitting if each[1][1] < _SAME), fitting[0])
        if guess is not None and error >= _SAME:
            layout = _guessed(unused[at].shape, array.shape, guess)
        found.append((at, layout))
        del unused[at]
    return tuple(found)


def _guessed(given: tuple[int, ...], wanted: tuple[int, ...], guess: int) -> AxisMove:
    """If all axes after the batch are equally long, the channels may be first on either side."""
    is_open = given == wanted and len(given) > 2 and len(set(given[1:])) == 1 and given[1] > 1
    ways = layouts(given, wanted)
    return ways[guess if is_open else 0]


def _shapes(value: Any) -> list[list[int]]:
    return [list(array.shape) for array in _arrays(value)]


def _filled(form: Any, sources: tuple[_Source, ...], values: Any) -> Any:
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
